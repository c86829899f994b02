"""A model compiled with some winners, and its kernels' times in place."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from kilnc.api.job import Job
from kilnc.dtypes import Array
from kilnc.kernels import Kernel
from kilnc.kernels.records import kernel_key
from kilnc.pipeline import Compilation
from kilnc.runtime import NativeModel
from kilnc.runtime.manifest import LaunchStep
from kilnc.runtime.model import Feeds
from kilnc.tuning.results import take_turns


@dataclass(eq=False)
class Build:
    job: Job
    compilation: Compilation
    model: NativeModel
    seconds: float  # That compiling took.
    _profile: dict[str, float] = field(default_factory=dict)

    @staticmethod
    def of(job: Job) -> Build:
        start, compilation = time.monotonic(), job.run()
        model = NativeModel(compilation.artifact, job.target.threads)
        return Build(job, compilation, model, time.monotonic() - start)

    @cached_property
    def _keys(self) -> list[str]:
        return [kernel_key(one.definition) for one in self.compilation.program.kernels.values()]

    @cached_property
    def kernels(self) -> dict[str, Kernel]:
        return dict(zip(self._keys, self.compilation.program.kernels.values(), strict=True))

    @cached_property
    def launches(self) -> dict[int, tuple[str, LaunchStep]]:
        """By position among the driver's steps, the kernel's key and the step."""
        steps = enumerate(self.model.variant["steps"])
        return {at: (self._keys[x["kernel"]], x) for at, x in steps if x["kind"] == "launch"}

    def serves(self, winners: Mapping[str, str]) -> bool:
        """Whether compiling with these would give the same."""
        own, keys = (
            self.job.winners.by_key,
            [*map(kernel_key, self.compilation.places), *self._keys],
        )
        return all(own.get(key) == winners.get(key) for key in keys)

    def run(self, points: Sequence[Feeds]) -> None:
        for feeds in points:
            self.model.run(feeds)

    def step_times(self, points: Sequence[Feeds]) -> Array:
        return np.asarray(np.sum([self.model.time_steps(feeds)[0] for feeds in points], 0))

    def parts(self, places: Mapping[str, Sequence[str]] | None = None) -> dict[str, list[int]]:
        """The steps of each kernel, or of each place's nodes."""
        launches = self.launches.items()
        if places is None:
            return {key: [at for at, (own, _) in launches if own == key] for key in self.kernels}
        return {
            place: [at for at, (_, step) in launches if not set(nodes).isdisjoint(step["nodes"])]
            for place, nodes in places.items()
        }

    def profile(self, points: Sequence[Feeds]) -> dict[str, float]:
        """Each kernel's seconds."""
        if not self._profile:
            times = np.median(_runs([self], points, 0.1)[0], 0)
            self._profile = {key: float(times[steps].sum()) for key, steps in self.parts().items()}
        return self._profile


def _runs(builds: list[Build], points: Sequence[Feeds], seconds: float) -> list[Array]:
    """For each, the steps' times in equally many runs."""
    runs: dict[Build, list[Array]] = {build: [] for build in builds}

    def run_each() -> float:
        for build in builds:
            runs[build].append(build.step_times(points))
        return math.inf  # One is a whole turn.

    take_turns([run_each], seconds)
    return [np.array(own) for own in runs.values()]


def compare(
    new: Build,
    old: Build,
    points: Sequence[Feeds],
    seconds: float,
    places: Mapping[str, Sequence[str]] | None = None,
) -> dict[str, float]:
    """For each part that both have, the median of its new time over its old."""
    ours, theirs = _runs([new, old], points, seconds)
    before = old.parts(places)
    return {
        key: float(np.median(ours[:, steps].sum(1) / (theirs[:, before[key]].sum(1) + 1e-12)))
        for key, steps in new.parts(places).items()
        if steps and before.get(key)
    }
