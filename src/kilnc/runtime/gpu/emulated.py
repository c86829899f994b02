"""A GPU emulated on one CPU core, to check a GPU schedule's results on a machine without one."""

from __future__ import annotations

import ctypes
import struct
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from kilnc.base.errors import DeviceError
from kilnc.base.locks import fork_safe
from kilnc.base.target import GPUS
from kilnc.runtime import abi
from kilnc.runtime.gpu.device import Device, Launch, Memory
from kilnc.runtime.native.loader import Library, function_at
from kilnc.runtime.native.memory import fits_in_memory, map_guarded

_ALIGNMENT = 16
_ENTRY = ctypes.c_int64, ctypes.c_char_p, *[ctypes.c_int64] * 3
_FAILURES = {
    abi.Emulated.DIVERGED: "a block's threads do not all reach the same barrier or shuffle",
    abi.Emulated.MISALIGNED: "a memory access is misaligned",
    abi.Emulated.OUT_OF_BOUNDS: "an access to shared memory is out of bounds",
}

_lock = fork_safe(threading.Lock())  # Emulated code keeps a launch's state in globals.


class EmulatedDevice(Device):
    name = "an emulated GPU"

    def __init__(self) -> None:
        target, gpu = next((one, one.gpu) for one in GPUS if one.gpu and one.gpu.is_emulated)
        if missing := target.missing_features():
            raise DeviceError(f"This CPU cannot emulate a GPU: it lacks {', '.join(missing)}.")
        self.capability, self.shared_bytes = gpu.capability, gpu.shared_bytes
        size = abi.EMULATED_SHARED_BYTES + gpu.max_threads * abi.EMULATED_THREAD_BYTES
        self._block = _guarded(size)

    def allocate(self, size: int) -> Memory:
        """The memory is filled with NaN, and an access past its end hits a guard page."""
        if not fits_in_memory(size):
            raise DeviceError(f"The GPU has too little memory. {size} more bytes were needed.")
        self.fill(memory := _guarded(size), 0xFF)
        return memory

    def load(self, code: bytes, names: Sequence[str]) -> list[Any]:
        library = Library([code], *names) if names else None
        return [(function_at(library.symbols[name], *_ENTRY), library) for name in names if library]

    def copy(self, destination: int, source: int, size: int) -> None:
        ctypes.memmove(destination, source, size)

    def fill(self, memory: Memory, byte: int) -> None:
        ctypes.memset(memory.address, byte, memory.size)

    def launch(self, launches: Sequence[Launch]) -> None:
        for launch in launches:
            entry, words = launch.function[0], struct.pack(f"{len(launch.words)}q", *launch.words)
            with _lock:
                status = entry(words, launch.blocks, launch.shared_bytes, self._block.address)
            if status != abi.Emulated.DONE:
                raise DeviceError(f"A launch on the GPU has failed: {_FAILURES[status]}.")

    def record(self, launches: Sequence[Launch]) -> Callable[[], None]:
        return partial(self.launch, list(launches))

    def time(self, parts: Sequence[Sequence[Launch]]) -> list[float]:
        times = [time.perf_counter()]
        for part in parts:
            self.launch(part)
            times.append(time.perf_counter())
        return list(np.diff(times))

    def finish(self) -> None:
        pass


def _guarded(size: int) -> Memory:
    mapping, end = map_guarded(size)
    return Memory((end - size) // _ALIGNMENT * _ALIGNMENT, size, mapping)
