"""Launching a standalone kernel on raw addresses, which the caller has already checked."""

from __future__ import annotations

import ctypes

from kilnc.base.errors import InputError
from kilnc.runtime import abi
from kilnc.runtime.arena import Workspace
from kilnc.runtime.arguments.inputs import out_of_range
from kilnc.runtime.native.loader import Library, function_at
from kilnc.runtime.native.thread_pool import ThreadPool, start_pool

_MAX_KEPT_BYTES = 1 << 28  # Larger scratch memory is freed after the call.
_THREADS, _FAULT = int(abi.Call.THREADS), int(abi.Call.FAULT)  # Enum lookups are slow.

# By pool, and shared by all its kernels, so that a library keeps only one scratch block.
_idle: dict[ThreadPool, list[Workspace]] = {}


class Launcher:
    def __init__(
        self,
        code: bytes,
        symbol: str,
        runtime_code: bytes,
        threads: int,
        version: int = abi.VERSION,
    ) -> None:
        self._pool, self._threads = start_pool(runtime_code, version), threads
        self._idle = _idle.setdefault(self._pool, [])
        self._library = Library([code], symbol)
        self._function = function_at(self._library.address, None, ctypes.c_int64, ctypes.c_char_p)

    def launch(self, arguments: bytes, scratch_bytes: int, threads: int = 0) -> None:
        """`arguments` are the words that `abi` describes. `threads` overrides the default."""
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace(self._pool, self._threads, tensors=0, sizes=0, blocks=1)
        call = workspace.call
        call[_THREADS] = threads or self._threads
        if scratch_bytes > workspace.blocks[1]:
            block = ctypes.addressof(workspace.blocks)
            call[abi.Call.SCRATCH] = self._pool.reserve(block, min(scratch_bytes, 1 << 62))
            if not call[abi.Call.SCRATCH]:
                raise InputError(f"Not enough memory for a kernel's {scratch_bytes} scratch bytes.")
        self._function(workspace.address, arguments)
        fault = call[_FAULT] and workspace.take_fault()
        if scratch_bytes <= _MAX_KEPT_BYTES:
            self._idle.append(workspace)
        if fault:
            raise out_of_range(*fault)
