"""The pool's memory, in 64-bit words. What different threads write is on different cache lines."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from kilnc.base.system.interface import MONITOR_WORDS
from kilnc.compiler.codegen.builder import Builder, Operand, Value
from kilnc.runtime import abi

Functions = dict[Callable[[Builder], None], tuple[str, list[str]]]  # With their LLVM types.

SLOTS = 64  # Calls that may have workers at once: the bits of a word.


class Pool(IntEnum):
    SLOTS_TAKEN = 0  # A bit for each.
    SOLO_CALLS = 1  # How many calls in progress have no slot.
    CROWD = 2  # Zero, or how many calls have lately been in progress at once.
    CROWD_UNTIL = 3  # The time at which that is forgotten.
    STARTED = 16  # How many workers exist. They are numbered from 1.
    STARTING = 17  # A lock.
    RESTING = 18
    WORDS = 32


class Worker(IntEnum):
    WATCHED = 0  # The `Member` that it has last been made, as `slot * MAX_THREADS + member`.
    ASLEEP = 1
    PROCESSOR = 2  # One more than the processor to pin it to, or zero.
    START = 3  # The function that its thread runs,
    NUMBER = 4  # and the word after it, from which that learns who it is.
    MONITOR = 16
    WORDS = 16 + MONITOR_WORDS


class Job(IntEnum):
    """The parallel loop that a slot's call is in."""

    TASK = 0
    CALL = 1
    ARGUMENTS = 2
    COUNT = 3
    GRAIN = 4  # Tasks in a unit. It is 1 unless a range could not count them.
    UNITS = 5
    WORDS = 16


class Member(IntEnum):
    """One thread's part in a job. Member 0 is the caller."""

    RANGE = 0
    UNFINISHED = 8  # Its range's units that are not yet done, plus such children.
    WORDS = 16


_JOBS = Pool.WORDS + abi.MAX_THREADS * Worker.WORDS
_MEMBERS = _JOBS + SLOTS * Job.WORDS
WORDS = _MEMBERS + SLOTS * abi.MAX_THREADS * Member.WORDS


def pool(builder: Builder, word: Pool) -> Value:
    return builder.symbol("pool").word(word)


def read(builder: Builder, word: Pool) -> Value:
    return builder.load(pool(builder, word), order="monotonic")


def calls_in_progress(builder: Builder) -> Value:
    return read(builder, Pool.SLOTS_TAKEN).intrinsic("ctpop") + read(builder, Pool.SOLO_CALLS)


def worker(number: Value, word: Worker) -> Value:
    return number.builder.symbol("pool").word(number * Worker.WORDS + (Pool.WORDS + word))


def job(slot: Value, word: Job) -> Value:
    return slot.builder.symbol("pool").word(slot * Job.WORDS + (_JOBS + word))


def member_number(slot: Value, index: Operand) -> Value:
    return slot * abi.MAX_THREADS + index


def member(number: Value, word: Member) -> Value:
    return number.builder.symbol("pool").word(number * Member.WORDS + (_MEMBERS + word))


UNIT_BITS = 23
CLOSED = 1 << 2 * UNIT_BITS  # Of a range that has been posted, and not yet opened.
_TEAM_SHIFT, _SIZE_BITS = 2 * UNIT_BITS + 1, 9


@dataclass(frozen=True)
class Range:
    """One atomic word: `base:8 size:9 closed:1 end:23 next:23`.

    The first two are its job's *team*. Worker `base + i` is member `i`, for `0 < i < size`.
    """

    word: Value

    @staticmethod
    def of_team(base: Value, size: Value) -> Range:
        return Range(((base << _SIZE_BITS) | size) << _TEAM_SHIFT)

    @property
    def team(self) -> Range:
        return Range(self.word & -1 << _TEAM_SHIFT)

    @property
    def base(self) -> Value:
        return self.word >> _TEAM_SHIFT + _SIZE_BITS

    @property
    def size(self) -> Value:
        return (self.word >> _TEAM_SHIFT) & (1 << _SIZE_BITS) - 1

    @property
    def is_closed(self) -> Value:
        return (self.word & CLOSED) > 0

    @property
    def next(self) -> Value:
        return self.word & (1 << UNIT_BITS) - 1

    @property
    def end(self) -> Value:
        return (self.word >> UNIT_BITS) & (1 << UNIT_BITS) - 1

    def has_work_for(self, worker: Value) -> Value:
        is_member = (self.base < worker) & (worker < self.base + self.size)
        return is_member & (self.is_closed | (self.next < self.end))
