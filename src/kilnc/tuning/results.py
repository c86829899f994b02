"""What tuning gives back, and the race that decides it."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from kilnc.tuning.bench import turn

Built = TypeVar("Built")

_FEWEST_ROUNDS = 5
_TURN_SECONDS = 0.005


@dataclass(frozen=True)
class KernelGain:
    operators: list[str]
    shape: list[str]  # Of its result.
    launches: int
    trials: int
    before: float  # Seconds in one call of the model, over all its launches.
    after: float


@dataclass(frozen=True)
class Tuned(Generic[Built]):
    model: Built  # The fastest in the closing race, which may be the untuned one.
    speedup: float  # Of that, over the untuned one.
    found_speedup: float  # Of the best that the search found, whether or not that was kept.
    kernels: list[KernelGain]
    trials: dict[str, int]  # How many ended in each way.


def take_turns(contestants: Sequence[Callable[[], float]], seconds: float) -> list[list[float]]:
    """Each one's time in each round. They share one pool of threads, so need no pause between."""
    times: list[list[float]] = [[] for _ in contestants]
    with turn(alone=True):
        deadline = time.monotonic() + seconds
        while len(times[0]) < _FEWEST_ROUNDS or time.monotonic() < deadline:
            for own, call in list(zip(times, contestants, strict=True))[:: (-1) ** len(times[0])]:
                calls = [call()]
                while sum(calls) < _TURN_SECONDS:
                    calls.append(call())
                own.append(statistics.median(calls))
    return times


def timed(call: Callable[[], object]) -> Callable[[], float]:
    def seconds() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return seconds


def speedup(times: Sequence[float], over: Sequence[float]) -> float:
    return statistics.median(theirs / ours for ours, theirs in zip(times, over, strict=True))


def is_faster(times: Sequence[float], than: Sequence[float]) -> bool:
    """Whether it won more rounds than chance would account for, by two standard deviations."""
    wins = sum(ours < theirs for ours, theirs in zip(times, than, strict=True))
    return wins >= len(times) / 2 + math.sqrt(len(times))
