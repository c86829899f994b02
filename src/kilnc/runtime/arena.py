"""The arena, which holds a call's intermediate buffers, and the `abi.Call` that points to it."""

from __future__ import annotations

import ctypes
import math
import weakref
from typing import Any

import numpy as np

from kilnc.base.dtypes import Array
from kilnc.runtime import abi
from kilnc.runtime.cancellation import Poll
from kilnc.runtime.native.thread_pool import ThreadPool, available_processors

LARGE_BYTES = 1 << 25  # From here on, malloc maps new pages each time, which the system must zero.
_MIN_TAKEN_BYTES = 1 << 20  # Below this, a copy is cheaper than a new block for the next call.


def words(count: int) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * count)()


class _Allocation:
    """Owns some blocks, each an address and a capacity."""

    def __init__(self, pool: ThreadPool, count: int) -> None:
        self.blocks = words(2 * count)
        # At exit, a daemon thread may still be in a call that uses them.
        weakref.finalize(self, _release, pool, self.blocks).atexit = False


class Workspace:
    """Reused from call to call, but never by two at once. The driver grows its arena's blocks."""

    def __init__(self, pool: ThreadPool, threads: int, tensors: int, sizes: int, blocks: int):
        self._pool = pool
        self.call = words(len(abi.Call))
        self.address = ctypes.addressof(self.call)
        self._arena, self._spares = _Allocation(pool, blocks), dict[int, _Allocation]()
        self.tensors, self.sizes, self.blocks = words(tensors), words(sizes), self._arena.blocks
        self._dropped: dict[int, Array] = {}
        self.poll = Poll()
        self.call[abi.Call.RUNTIME] = pool.table
        self.call[abi.Call.THREADS] = threads
        self.call[abi.Call.PROCESSORS] = available_processors()
        self.call[abi.Call.TENSORS] = ctypes.addressof(self.tensors)
        self.call[abi.Call.SIZES] = ctypes.addressof(self.sizes)
        self.call[abi.Call.BLOCKS] = ctypes.addressof(self.blocks)

    def take_cancellation(self) -> BaseException:
        """What stopped the call."""
        spent, self.poll = self.poll, Poll()
        return spent.raised.pop()

    def largest_bytes(self) -> int:
        """Of the blocks and the arrays that it holds."""
        allocations = self._arena, *list(self._spares.values())
        capacities = (size for one in allocations for size in one.blocks[1::2])
        return max([0, *capacities, *(array.size for array in list(self._dropped.values()))])

    def release(self) -> None:
        """Frees its memory now, though a traceback may still refer to it."""
        _release(self._pool, self.blocks)
        self._spares, self._dropped = {}, {}

    def large_array(self, number: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """For an output. It takes the memory of the last one, if the caller has dropped that."""
        size, memory = math.prod(shape) * dtype.itemsize, self._dropped.pop(number, None)
        self.call[abi.Call.DEMAND] = max(self.call[abi.Call.DEMAND], size)
        if memory is None or not size <= memory.size <= 2 * size:
            memory = np.empty(size, np.uint8)
        lent = (ctypes.c_char * size).from_buffer(memory.data)
        weakref.finalize(lent, _keep_dropped, weakref.ref(self), number, memory).atexit = False
        return np.frombuffer(memoryview(lent), dtype).reshape(shape)

    def take_array(self, block: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """The array at the start of a block. A large one takes the block's memory, with no copy."""
        address, capacity = self.blocks[2 * block : 2 * block + 2]
        size = math.prod(shape) * dtype.itemsize
        if size < max(_MIN_TAKEN_BYTES, capacity // 2):
            ctypes.memmove(abi.address_of(array := np.empty(shape, dtype)), address, size)
            return array
        # The arena gets in exchange what an earlier result has left: new pages would need zeroing.
        taken = self._spares.pop(block, None) or _Allocation(self._pool, 1)
        self.blocks[2 * block : 2 * block + 2] = [*taken.blocks]
        taken.blocks[:] = [address, capacity]
        memory = (ctypes.c_char * size).from_address(address)
        weakref.finalize(memory, _keep_spare, weakref.ref(self), block, taken).atexit = False
        return np.frombuffer(memoryview(memory), dtype).reshape(shape)

    def take_fault(self) -> abi.Fault | None:
        """Returns the fault that a kernel recorded, if any, and clears it."""
        faulted, self.call[abi.Call.FAULT] = self.call[abi.Call.FAULT], 0
        index, extent = self.call[abi.Call.FAULT_INDEX], self.call[abi.Call.FAULT_EXTENT]
        return (index, extent) if faulted else None


def _keep_spare(owner: weakref.ref[Workspace], block: int, allocation: _Allocation) -> None:
    if workspace := owner():
        workspace._spares[block] = allocation


def _keep_dropped(owner: weakref.ref[Workspace], number: int, memory: Array) -> None:
    if workspace := owner():
        workspace._dropped[number] = memory


def _release(pool: ThreadPool, blocks: ctypes.Array[ctypes.c_int64]) -> None:
    for word in range(0, len(blocks), 2):
        pool.release(ctypes.addressof(blocks) + 8 * word)
