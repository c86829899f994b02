"""The timer behind every measurement: benchmarks, profiles, partitioning, tuning and compression.

A shared machine's speed drifts by more than most programs differ. So contestants are interleaved
in rounds, and are compared by the ratio of their times within each round.
"""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from kilnc.base.progress import Progress

Key = TypeVar("Key")
Sample = TypeVar("Sample")

ROUNDS = 7
_ROUND_SECONDS = 0.2
_MIN_CALLS = 3
_PAUSE_SECONDS = 0.1  # For the previous contestant's threads to stop spinning.


def time_once(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def pause(effort: float = 1) -> None:
    time.sleep(_PAUSE_SECONDS * effort)


def sample(
    measure: Callable[[], Sample], seconds: float, min_count: int = 1, timeout: float = math.inf
) -> list[Sample]:
    """Measures for `seconds`, and at least `min_count` times unless `timeout` passes first."""
    start, samples = time.perf_counter(), [measure()]
    while (spent := time.perf_counter() - start) < seconds or (
        len(samples) < min_count and spent < timeout
    ):
        samples.append(measure())
    return samples


def time_calls(call: Callable[[], object], effort: float = 1) -> float:
    """The median seconds per call, after a warm-up call. `effort` scales the time spent."""
    call()
    return statistics.median(sample(partial(time_once, call), _ROUND_SECONDS * effort, _MIN_CALLS))


def interleave(measures: Mapping[Key, Callable[[], Sample]]) -> Iterator[dict[Key, Sample]]:
    """Endless rounds of one sample from each. The order is reversed in every second round."""
    for order in itertools.cycle([list(measures), list(measures)[::-1]]):
        yield {key: measures[key]() for key in order}


@dataclass(frozen=True)
class Timings:
    rounds: Mapping[str, list[float]]  # Each contestant's median seconds per call, round by round.

    def seconds(self, name: str) -> float:
        return statistics.median(self.rounds[name])

    def speedup(self, name: str, over: str) -> float:
        """The median of the ratios within each round, which drift cancels out of."""
        pairs = zip(self.rounds[over], self.rounds[name], strict=True)
        return statistics.median(theirs / ours for theirs, ours in pairs)


def benchmark(
    contestants: Mapping[str, Callable[[], object]],
    rounds: int = ROUNDS,
    progress: Progress = lambda *_: None,
    effort: float = 1,
) -> Timings:
    """Times calls that may belong to different runtimes, in interleaved rounds."""

    def measure(call: Callable[[], object]) -> float:
        pause(effort if len(contestants) > 1 else 0)
        return time_calls(call, effort)

    interleaved = interleave({name: partial(measure, call) for name, call in contestants.items()})
    results = []
    for done in range(rounds):
        progress("Timing", done, rounds)
        results.append(next(interleaved))
    return Timings({name: [result[name] for result in results] for name in contestants})
