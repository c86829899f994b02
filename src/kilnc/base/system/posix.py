"""What Linux and macOS have in common."""

from __future__ import annotations

import ctypes
import mmap
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from kilnc.base.dtypes import Array
from kilnc.base.system.interface import Access, System

_PROTECTION = {Access.NONE: 0, Access.READ: 1, Access.EXECUTE: 5}
_NICENESS = 10
_POLL_SECONDS = 0.05


class Posix(System):
    @cached_property
    def libc(self) -> Any:
        """All that the interpreter is linked with."""
        return ctypes.CDLL(None, use_errno=True)

    def address_of(self, function: str) -> int | None:
        return ctypes.cast(getattr(self.libc, function, None), ctypes.c_void_p).value  # type: ignore[arg-type]

    def zero_pages(self, size: int, huge: bool = False) -> Array:
        try:
            mapping = mmap.mmap(-1, size or 1, mmap.MAP_PRIVATE)
        except (OSError, OverflowError):
            raise MemoryError from None
        if huge:
            self._advise_huge_pages(mapping)
        return np.frombuffer(mapping, np.uint8, size)

    def _advise_huge_pages(self, mapping: mmap.mmap) -> None:
        pass

    def protect(self, address: int, size: int, access: Access) -> None:
        if self.libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), _PROTECTION[access]):
            raise OSError(number := ctypes.get_errno(), os.strerror(number))

    def map_file(self, path: Path) -> mmap.mmap | None:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else None

    def evict(self, mapping: mmap.mmap, start: int, end: int) -> None:
        if start % mmap.PAGESIZE == 0:
            mapping.madvise(mmap.MADV_DONTNEED, start, end - start)

    def replace(self, new: Path, path: Path) -> None:
        new.replace(path)

    def remove(self, path: Path) -> None:
        path.unlink(missing_ok=True)

    def changed_at(self, path: Path) -> float:
        return max(path.stat().st_ctime, path.lstat().st_ctime)

    def at_fork(self, **hooks: Callable[[], object]) -> None:
        os.register_at_fork(**hooks)

    def spawn(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        return subprocess.Popen(command, start_new_session=True, **options)

    def kill_group(self, leader: int) -> None:
        with suppress(OSError):
            os.killpg(leader, signal.SIGKILL)

    def wait_for_parent(self, parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)

    def lower_priority(self) -> None:
        os.nice(_NICENESS)

    def become(self, command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
        os.execve(command[0], list(command), environment)

    def describe_exit(self, status: int) -> str:
        return (status < 0 and signal.strsignal(-status)) or f"Exit status {status}"
