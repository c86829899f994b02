"""Aligned, untouched and guarded allocations."""

from __future__ import annotations

import math
import mmap
from typing import Any

import numpy as np

from kilnc.base.dtypes import Array
from kilnc.base.system import host
from kilnc.base.system.interface import HUGE_PAGE, Access
from kilnc.runtime import abi

_MAX_UNCHECKED_BYTES = 1 << 28


def fits_in_memory(size: int) -> bool:
    """A system that overcommits may grant an allocation, and then kill the process for using it."""
    return size <= _MAX_UNCHECKED_BYTES or size <= host.available_bytes()


def aligned_bytes(size: int) -> Array:
    if not fits_in_memory(size):
        raise MemoryError
    return _aligned(np.empty(size + abi.ALIGNMENT, np.uint8), abi.ALIGNMENT)


def huge_pages(size: int) -> Array:
    """Zero bytes, in huge pages where the system has them."""
    return _aligned(host.zero_pages(size + HUGE_PAGE, size >= HUGE_PAGE), HUGE_PAGE)


def _aligned(padded: Array, alignment: int) -> Array:
    start = -abi.address_of(padded) % alignment
    return padded[start : start - alignment]


def zero_pages(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An array of zeros, which takes memory only where it is written."""
    return host.zero_pages(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


def map_guarded(size: int) -> tuple[Array, int]:
    """At least `size` bytes, and the address of the guard page that follows them."""
    length = size + -size % mmap.PAGESIZE
    pages = host.zero_pages(length + mmap.PAGESIZE)
    host.protect(guard := abi.address_of(pages) + length, mmap.PAGESIZE, Access.NONE)
    return pages, guard
