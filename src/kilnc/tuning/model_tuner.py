"""`kilnc.tune`: tuning a whole model. `_ModelTuner.run` has the steps in order.

Kernels are searched in isolation, but may lose their gain among the other kernels. So the finalists
are timed again inside the model, and the result must then beat the model as it was before.
"""

from __future__ import annotations

import json
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from kilnc.base import dims
from kilnc.base.dtypes import Array
from kilnc.base.errors import KilnWarning, TuningError, UnsupportedError
from kilnc.base.progress import Progress
from kilnc.compiler.job import Job
from kilnc.compiler.onnx import ModelSource, NeedsValues, optional_inputs
from kilnc.compiler.onnx.inputs import Shapes
from kilnc.compiler.records import UNTUNED, RecordsPath, Winner, Winners, kernel_key
from kilnc.measure.accuracy import TOLERANCES, relative_error
from kilnc.measure.feeds import made_up_feeds
from kilnc.measure.peers import is_quantized, precision_of
from kilnc.partition.selection import BackendSelection
from kilnc.partition.specialization import SpecializingModel, needs_values_message
from kilnc.runtime import Model, NativeModel
from kilnc.runtime.backends import NATIVE
from kilnc.runtime.models.model import Feeds
from kilnc.runtime.native.thread_pool import thread_count
from kilnc.tuning.cost_model.boosted_trees import CostModel
from kilnc.tuning.measurement.model_timer import Build, compare, is_faster, ratios, time_builds
from kilnc.tuning.results import KernelGain, Tuned
from kilnc.tuning.search.evolution import Search
from kilnc.tuning.session import MAX_FINALISTS, WINNING_RATIO, Options, Session, open_session
from kilnc.tuning.task import TuningTask

_WINNING_CHOICE_RATIO = 0.95  # Stricter than for a kernel: its steps are attributed only roughly.
_GRAPH_CHOICE_SHARE, _TOURNAMENT_SHARE, _BENCHMARK_SHARE = 0.2, 0.12, 0.05  # Of the budget.


def tune(
    model: ModelSource,
    budget: float = 60,
    shapes: Shapes | None = None,
    target: str = "host",
    precision: str = "f32",
    threads: int | None = None,
    records: RecordsPath = None,
    *,
    at: Sequence[Shapes] | None = None,
    feeds: Sequence[Feeds] | Feeds | None = None,
    values: Mapping[str, Any] | None = None,
    padding: str | None = None,
    cluster: str | None = None,
    cost_model: CostModel | None = None,
    from_chooser: bool = True,
    seed: int = 0,
    progress: Progress = lambda *_: None,
) -> Tuned[Model]:
    """Search for faster kernels, and record them for later compiles.

    Args:
        model, shapes, target, precision, threads, values, padding: As for `compile`.
        budget: Seconds in all.
        records: The database. By default the user's own.
        at: The input shapes to tune at, for dimensions that stay dynamic. By default a batch of 1
            and a length of 128.
        feeds: Inputs to tune at and to check the result on, in place of made-up ones.
        cluster: The address of a Dask scheduler, whose workers are to build and measure.
        cost_model: In place of `BoostedTrees`.
        from_chooser: If false, the search starts from random schedules instead of the untuned.

    Raises:
        KilnError: The model, the records, the cluster or an option is wrong.
    """
    options = Options(budget, records, cluster, cost_model, from_chooser, seed, progress)
    threads = thread_count(threads)  # Schedules for more could not be measured here.
    # Without `at`, so that a later compile with no hint comes to the same kernels.
    job = Job.of(model, shapes, target, precision, threads, UNTUNED, values=values, padding=padding)
    if job.alternatives:
        raise TuningError(f"Cannot tune for several targets at once: {target!r}. Tune each alone.")
    options.report("Compiling")
    try:
        untuned = Build.of(job)
    except NeedsValues as needed:
        raise UnsupportedError(f"Cannot tune. {needs_values_message(needed.names)}") from None
    shaped = [at] if isinstance(at, Mapping) else at or []
    inputs = [feeds] if isinstance(feeds, Mapping) else list(feeds or [])
    inputs += [made_up_feeds(untuned.model, x) for x in shaped or ([] if inputs else [{}])]
    with open_session(options, job.target) as session:
        result = _ModelTuner(session, untuned, inputs).run()
    if optional_inputs(job.source.proto):
        build = partial(BackendSelection.of([NATIVE]).build, job)
        return replace(result, model=SpecializingModel(job, build, result.model, []))
    return result


class _ModelTuner:
    def __init__(self, session: Session, untuned: Build, feeds: list[Feeds]) -> None:
        self.session, self.untuned, self.feeds = session, untuned, feeds
        self.options = session.options
        self.recorded = session.records.read(Winner, **session.machine)
        self.relatives = {winner.kernel: winner.relative for winner in self.recorded}
        self.compile_seconds = untuned.compile_seconds / 2  # Most kernels will be in the cache.

    def run(self) -> Tuned[Model]:
        budget, from_chooser = self.options.budget, self.options.from_chooser
        incumbent = self.build({winner.kernel: winner.schedule for winner in self.recorded})
        base = self.tune_graph_choices(incumbent) if from_chooser else self.untuned
        searches = self.start_searches(base)
        # The seconds to reserve for the steps after the search.
        benchmark = budget * _BENCHMARK_SHARE + self.timing_seconds(rounds=5, contestants=3)
        one_round = self.compile_seconds + self.timing_seconds(rounds=10, contestants=2)
        tournament = max(budget * _TOURNAMENT_SHARE, one_round) * from_chooser
        self.session.run(searches, reserve=benchmark + tournament + self.compile_seconds)
        if from_chooser:
            rounds = min(int(tournament / one_round), MAX_FINALISTS)
            winners = self.tournament(base, searches, rounds, reserve=benchmark)
        else:
            winners = {x.task.key: x.ranking[0].schedule for x in searches if x.ranking}
            self.relatives |= {search.task.key: search.best for search in searches}
        tuned = self.build(winners, incumbent, base)
        return self.keep_fastest(incumbent, tuned, searches, benchmark)

    def build(self, winners: Mapping[str, str], *reusable: Build) -> Build:
        for build in (*reusable, self.untuned):
            if build.matches(winners):
                return build
        build = Build.of(replace(self.untuned.job, winners=Winners(dict(winners))))
        self.compile_seconds = build.compile_seconds
        return build

    def timing_seconds(self, rounds: int, contestants: int) -> float:
        return rounds * contestants * sum(self.untuned.profile(self.feeds).values())

    def tune_graph_choices(self, start: Build) -> Build:
        """One build tries an option at every graph choice that has it. Each keeps its fastest."""
        choices, winners = start.compilation.choices.by_name, dict(start.job.winners.by_key)
        per_option = self.compile_seconds * 2 + self.timing_seconds(rounds=10, contestants=2)
        reserve = self.options.seconds_left - self.options.budget * _GRAPH_CHOICE_SHARE
        best = dict.fromkeys(choices, _WINNING_CHOICE_RATIO)
        for option in dict.fromkeys(x for choice in choices.values() for x in choice.options):
            changed = {key: x for key, x in choices.items() if option in {*x.options} - {x.chosen}}
            if not changed or self.options.seconds_left - per_option < reserve:
                continue
            self.options.report("Comparing graph choices")
            overrides = dict.fromkeys(map(kernel_key, changed), json.dumps(option))
            build = self.build({**start.job.winners.by_key, **overrides}, start)
            for name, ratio in compare(build, start, self.feeds, 0.3, changed).items():
                if ratio < best[name]:
                    best[name] = self.relatives[kernel_key(name)] = ratio
                    winners[kernel_key(name)] = json.dumps(option)
        return self.build(winners, start)

    def start_searches(self, base: Build) -> list[Search]:
        sizes = [base.model.time_steps(inputs)[1] for inputs in self.feeds]
        weight_bytes = len(base.model.artifact.sections[base.model.variant["weights"]])
        profile, operations, searches = base.profile(self.feeds), Counter[str](), []
        for key, step in base.launches.values():
            operations[key] += sum(dims.evaluate(dims.decode(step["operations"]), x) for x in sizes)
        # A call leaves each loop's counter past its last iteration.
        restarted = {counter.name: 0 for counter in base.compilation.program.counters}
        sizes = [values | restarted for values in sizes]
        for key, kernel in base.kernels.items():
            if kernel.definition.loops or profile[key] < 1e-9:
                continue  # It has no schedule, or lies in a branch that these inputs do not take.
            call = next(call for call in base.compilation.calls if call.kernel is kernel)
            pairs = list(zip(kernel.definition.sizes, call.sizes, strict=True))
            own = [{x.name: dims.evaluate(size, values) for x, size in pairs} for values in sizes]
            task, seconds = TuningTask.of(kernel, own, weight_bytes), profile[key]
            searches.append(self.session.start_search(task, seconds, operations[key] / seconds))
        return searches

    def tournament(
        self, base: Build, searches: list[Search], rounds: int, reserve: float
    ) -> dict[str, str]:
        """Round n times every kernel's nth fastest candidate in the model. Returns the winners."""
        winners, best = dict(base.job.winners.by_key), dict[str, float]()
        for rank in range(rounds):
            self.options.report("Timing the finalists in the model")
            entrants = {
                search.task.key: candidate.schedule
                for search in searches
                for candidate in search.ranking[rank : rank + 1]
                if search.measured[candidate].relative < WINNING_RATIO
            }
            left = self.options.seconds_left - reserve - self.compile_seconds
            if not entrants or (rank and left < 2 * self.compile_seconds):
                break
            build = self.build({**base.job.winners.by_key, **entrants}, base)
            seconds = min(left / (rounds - rank) - build.compile_seconds, 3)
            for key, ratio in compare(build, base, self.feeds, seconds).items():
                if key in entrants and ratio < best.get(key, WINNING_RATIO):
                    best[key], winners[key], self.relatives[key] = ratio, entrants[key], ratio
        return winners

    def keep_fastest(
        self, incumbent: Build, tuned: Build, searches: list[Search], seconds: float
    ) -> Tuned[Model]:
        """Benchmarks the untuned, previously tuned and newly tuned builds, and updates records."""
        self.options.report("Benchmarking")
        session, untuned = self.session, self.untuned
        builds = list(dict.fromkeys([untuned, incumbent, tuned]))
        seconds = min(seconds, self.options.seconds_left) * (len(builds) > 1)
        step_times = time_builds(builds, self.feeds, seconds)
        times = {build: steps.sum(1) for build, steps in step_times.items()}
        kept = incumbent if is_faster(times[incumbent], times[untuned]) else untuned
        if kept is not incumbent and is_faster(times[untuned], times[incumbent]):
            session.records.remove_winners(incumbent.keys, **session.machine)
        if is_faster(times[tuned], times[kept]) and self.is_correct(tuned.model):
            kept, winners = tuned, tuned.job.winners.by_key
            used = {key: winners[key] for key in tuned.keys if key in winners}
            session.record_winners(used, self.relatives)
        speedup, found = (float(np.median(times[untuned] / times[x])) for x in (kept, tuned))
        gains = self.gains(kept, searches, step_times)
        return Tuned(kept.model, speedup, found, gains, dict(session.statuses))

    def is_correct(self, model: NativeModel) -> bool:
        tolerance = TOLERANCES["int8" if is_quantized(model) else precision_of(model)]
        for inputs in self.feeds:
            actual, expected = (list(x.run(inputs).values()) for x in (model, self.untuned.model))
            if not (error := relative_error(actual, expected)) <= tolerance:
                message = f"The tuned model is discarded: its results are off by {error:.1e}."
                warnings.warn(message, KilnWarning, stacklevel=2)
                return False
        return True

    def gains(
        self, kept: Build, searches: list[Search], times: Mapping[Build, Array]
    ) -> list[KernelGain]:
        """A kernel that only a graph choice created has no earlier time, and shows no gain."""
        trials = Counter({search.task.key: len(search.measured) for search in searches})
        changes, rows = ratios(kept, self.untuned, times), []
        for key, positions in kept.parts().items():
            step = kept.launches[positions[0]][1]
            operators = kept.model.variant["kernels"][step["kernel"]]["operators"]
            shape = [str(dims.decode(size)) for size in step["shape"]]
            before = after = float(np.median(times[kept][:, positions].sum(1)))
            if key in kept.job.winners.by_key and key in changes:
                before /= float(np.median(changes[key]))
            rows.append(KernelGain(operators, shape, len(positions), trials[key], before, after))
        return sorted(rows, key=lambda row: -row.before)
