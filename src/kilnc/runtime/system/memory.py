"""Aligned and guarded allocations, and memory-mapped files."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
from pathlib import Path
from typing import Any

import numpy as np

from kilnc.base.dtypes import Array
from kilnc.runtime import abi
from kilnc.runtime.system.cgroups import available_bytes

_MAX_UNCHECKED_BYTES = 1 << 28


def fits_in_memory(size: int) -> bool:
    """Linux overcommits: it may grant an allocation, and then kill the process for using it."""
    return size <= _MAX_UNCHECKED_BYTES or size <= available_bytes()


def release_free_memory() -> None:
    """glibc keeps freed blocks of up to 32 MB for the next allocation, unless it is asked."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def aligned_bytes(size: int) -> Array:
    if not fits_in_memory(size):
        raise MemoryError
    block = np.empty(size + abi.ALIGNMENT, np.uint8)
    start = -abi.address_of(block) % abi.ALIGNMENT
    return block[start : start + size]


def zero_pages(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An array of zeros, which takes memory only where it is written."""
    count = math.prod(shape)
    mapping = mmap.mmap(-1, count * dtype.itemsize or 1, mmap.MAP_PRIVATE)
    return np.frombuffer(mapping, dtype, count).reshape(shape)


def map_guarded(size: int) -> tuple[mmap.mmap, int]:
    """A mapping of at least `size` bytes, and the address of the guard page that follows them."""
    length = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    mapping = mmap.mmap(-1, length + mmap.PAGESIZE, mmap.MAP_PRIVATE)
    guard = ctypes.addressof(abi.first_byte(mapping)) + length
    ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(mmap.PAGESIZE), 0)
    return mapping, guard


def map_file(path: Path) -> mmap.mmap | None:
    """A read-only mapping, or None if the file is empty and so cannot be mapped."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else None


def evict(mapping: mmap.mmap, start: int, end: int) -> None:
    """Drops a mapped file's pages from resident memory. They are read again on demand."""
    if start % mmap.PAGESIZE == 0:
        mapping.madvise(mmap.MADV_DONTNEED, start, end - start)
