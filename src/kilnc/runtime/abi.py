"""The contract between generated code, the thread pool and the Python that calls them.

    entry   int32 (Call *)                      0, `CANCELLED`, or the step that failed, from 1
    kernel  void  (Call *, word *arguments)     buffer pointers, then dynamic dimensions
    task    void  (Call *, word *arguments, int64 begin, int64 end, int64 thread)

A `Call` and the runtime's table are arrays of 64-bit words. Stored artifacts contain code that
relies on their meaning, so a change needs a new `VERSION`, with the old one still honoured.
Version 2 only adds words to both, so its pool also serves the code of version 1.
Version 3 has the same words, but its code runs on any system: see `base/system/interface.py`.
"""

from collections.abc import Callable
from ctypes import addressof, c_char
from enum import IntEnum
from typing import Any

from kilnc.base.dtypes import Array

VERSION = 3
TABLE_REVISION = 3
ENTRY_SYMBOL = "kilnc_run"
TABLE_SYMBOL = "kilnc_runtime_v1"
ALIGNMENT = 64  # Of every buffer that kilnc allocates.
MAX_THREADS = 256
TASKS_PER_WORKER = 4  # Fewer tasks than that are divided into parts, where a loop allows it.
CANCELLED = -1

Fault = tuple[int, int]  # An out-of-range index, and the size of the axis that it indexes.


class Call(IntEnum):
    """The state of one call. Concurrent calls each have their own."""

    RUNTIME = 0  # The table of functions below.
    THREADS = 1
    WEIGHTS = 2
    TENSORS = 3  # Pointers to the inputs, then to the outputs.
    SIZES = 4  # The dynamic dimensions. The driver writes back those that depend on data.
    BLOCKS = 5  # An (address, capacity) pair for each block of the arena.
    SCRATCH = 6  # For the running kernel: a shared part, then a part for each thread.
    CLOCKS = 7  # Null, or zeros that become the nanosecond at which each step ended.
    FAULT = 8  # Nonzero once a kernel has read an out-of-range index from data.
    FAULT_INDEX = 9  # That index.
    FAULT_EXTENT = 10  # The size of the axis that it indexes.
    # Since version 2.
    PROCESSORS = 11  # How many the calls in progress share, unless `THREADS` is more.
    SLOT = 12  # The pool's own. Zero between calls.
    PARTS = 13  # How many parts each task of the running parallel loop is divided into.
    POLL = 14  # Null, or an int64 () that a long call asks now and then whether to stop.
    POLL_AT = 15  # When it next asks.
    DEMAND = 16  # The driver raises this to the size of each block that it reserves.


class Runtime(IntEnum):
    """The table of functions that the thread pool's object code exports."""

    REVISION = 0  # Entries may be added.
    PARALLEL_FOR = 1  # void (Call *, task, word *arguments, int64 count)
    RESERVE = 2  # void *(word *block, int64 bytes): grows the block; null if memory ran out
    RELEASE = 3  # void (word *block)
    NOW = 4  # int64 (): nanoseconds
    FORGET_THREADS = 5  # void (): for a forked child, which inherits no workers
    REST = 6  # void (): workers stop spinning, and sleep. Since revision 2.
    # Since revision 3, which is that of version 2.
    LAUNCH = 7  # void (Call *, task, word *arguments, count, useful threads, most parts of a task)
    ENTER = 8  # void (Call *): a call begins to share the processors
    LEAVE = 9  # void (Call *)
    IS_CANCELLED = 10  # int64 (Call *): asks `POLL`, if that is due
    PIN = 11  # void (worker, processor): for a worker that has yet to start


# An emulated launch is  int64 (word *arguments, int64 blocks, int64 shared bytes, byte *memory).
# `memory` holds the block's shared memory, and then each thread's stack.
EMULATED_SHARED_BYTES = 256 << 10
EMULATED_THREAD_BYTES = (64 << 10) + 192  # The threads' stacks fall into different cache sets.


class Emulated(IntEnum):
    """How an emulated launch ends."""

    DONE = 0
    DIVERGED = 1
    MISALIGNED = 2
    OUT_OF_BOUNDS = 3


# Raises unless the array is contiguous, writable, not empty, and of a type that NumPy exports.
first_byte: Callable[[Any], c_char] = c_char.from_buffer


def address_of(array: Array) -> int:
    try:
        return addressof(first_byte(array))  # A third of the time that the line below takes.
    except (TypeError, ValueError):
        return array.ctypes.data
