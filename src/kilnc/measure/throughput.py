"""Throughput and latency under load: each of several callers makes one call after another."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from kilnc.base.progress import Progress
from kilnc.measure.timer import ROUNDS, Timings, interleave, pause, time_once
from kilnc.runtime.models.model import Feeds

_ROUND_SECONDS = 1.0
_MIN_CALLS = 4  # Of each caller in a round.


@dataclass(frozen=True)
class Loads:
    timings: Timings  # Of the seconds from one answer to the next.
    latencies: Mapping[str, list[float]]

    def calls_per_second(self, name: str) -> float:
        return 1 / self.timings.seconds(name)

    def latency(self, name: str, percentile: float) -> float:
        return float(np.percentile(self.latencies[name], percentile))


def load_test(
    servers: Mapping[str, Callable[[Feeds], object]],
    samples: Sequence[Feeds],
    callers: int,
    rounds: int = ROUNDS,
    progress: Progress = lambda *_: None,
) -> Loads:
    """In a round, every server gets the same calls: each sample equally often, in seeded order."""
    random = np.random.default_rng(0)

    def play(serve: Callable[[Feeds], object]) -> tuple[float, list[float]]:
        pending = iter(order)  # The callers share it, so that all stay busy to the end.

        def call_in_turn(_: int) -> list[float]:
            return [time_once(partial(serve, samples[at])) for at in pending]

        pause()
        start = time.perf_counter()
        latencies = list(chain.from_iterable(threads.map(call_in_turn, range(callers))))
        return (time.perf_counter() - start) / len(order), latencies

    def shuffled(calls: float) -> list[int]:
        passes = int(np.ceil(max(calls, _MIN_CALLS * callers) / len(samples)))
        return random.permutation(np.tile(np.arange(len(samples)), passes)).tolist()  # type: ignore[no-any-return]

    with ThreadPoolExecutor(callers, "kilnc-caller") as threads:
        order = shuffled(0)
        results = interleave({name: partial(play, serve) for name, serve in servers.items()})
        typical = statistics.median(seconds for seconds, _ in next(results).values())  # A warm-up.
        played = []
        for done in range(rounds):
            progress("Timing", done, rounds)
            order = shuffled(_ROUND_SECONDS / typical)
            played.append(next(results))
    return Loads(
        Timings({name: [result[name][0] for result in played] for name in servers}),
        {name: [x for result in played for x in result[name][1]] for name in servers},
    )
