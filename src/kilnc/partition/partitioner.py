"""From a model to regions on backends. `partition` has the steps in order."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache, partial

from kilnc.base.errors import KilnWarning, UnsupportedError
from kilnc.base.progress import Progress
from kilnc.compiler.job import Job
from kilnc.compiler.kernel import compiling
from kilnc.measure.feeds import made_up_arrays
from kilnc.partition.builder import ModelBuilder, manifest_of
from kilnc.partition.candidate_table import CandidateTable, Plan, plan_key, total
from kilnc.partition.candidates import BackendSupport, match_patterns, segments
from kilnc.partition.dataflow import DataflowGraph
from kilnc.partition.estimators import Cost, Estimator, Invalid, Unknown, call_estimator
from kilnc.partition.measurement import NoReference, RegionMeasurer
from kilnc.partition.node_sets import bisect_recursively, members
from kilnc.partition.typed_graph import TypedGraph
from kilnc.runtime import Model, NativeModel
from kilnc.runtime.backends import NATIVE, TRUSTED, Backend, Settings, find_backend
from kilnc.runtime.gpu import device_for
from kilnc.runtime.models.loading import load_native
from kilnc.runtime.models.model import Feeds
from kilnc.runtime.models.partitioned import FeedChecker

_MAX_ESTIMATED, _MAX_MEASURED = 4096, 48  # Unions of matches, for each backend.
_SEGMENTS = 4
_NOISE = 1.1  # The ratio between two measurements that are not interleaved.
_MAX_SLOWDOWN = 2  # A backend that is slower alone than this times the plan is no finalist.
_MIN_GAIN = 1.03  # What a plan of several regions, or a later backend, must win by.


@dataclass(frozen=True)
class Request:
    backends: Sequence[Backend]  # In order of preference.
    estimator: Estimator | None = None
    measures: bool = False  # With neither, each node goes to the first backend that can run it.
    feeds: Feeds | None = None


def partition(job: Job, request: Request, overridden: frozenset[str], progress: Progress) -> Model:
    if job.padding is not None:
        raise UnsupportedError("Only native code skips padding. Leave out `padding` or `backends`.")
    if job.last_position is not None:
        raise UnsupportedError("Only native code has `last_position`. Leave it out, or `backends`.")
    if request.measures and job.target.gpu:
        device_for(job.target)  # Raises if there is none, lest the CPU's backends win by default.
    allowed = {backend.name: backend for backend in request.backends}
    # kilnc's own results are the reference, even where it is not an allowed backend.
    involved = {NATIVE: find_backend(NATIVE), **allowed} if request.measures else allowed
    graph, all_supports = _analyze(job, list(involved.values()), overridden)
    supports = [all_supports[name] for name in allowed]
    targets = ",".join(level.target.name for level in job.levels)
    precision = "bf16" if job.bfloat16 else "f32"
    settings = Settings(job.threads, precision, targets, job.winners.by_key, job.target.threads)

    def compile_whole() -> NativeModel:
        return load_native(job.run({}, overridden, progress, False).artifact, settings.threads)

    builder_for = partial(ModelBuilder, settings=settings, compile_whole=compile_whole)
    if request.measures:
        trusted = sorted(all_supports.values(), key=lambda x: (*TRUSTED, x.name).index(x.name))
        reference, feeds = _estimated_table(graph, trusted), _feeds(graph.typed, request.feeds)
        try:
            with closing(RegionMeasurer(reference, feeds, settings, progress)) as measurer:
                return _fastest(builder_for(_measured_table(graph, supports, measurer)), measurer)
        except NoReference as error:
            # If no plan loads either, that is the real fault, and this raises it.
            builder_for(_estimated_table(graph, supports)).cheapest_plan()
            message = "Nothing is measured: the model does not run on these inputs. Pass `feeds`."
            warnings.warn(f"{message} {error}", KilnWarning, stacklevel=5)
    builder = builder_for(_estimated_table(graph, supports, request.estimator))
    return builder.build(builder.cheapest_plan())


def _analyze(
    job: Job, backends: list[Backend], overridden: frozenset[str]
) -> tuple[DataflowGraph, dict[str, BackendSupport]]:
    with compiling():
        typed = TypedGraph(job, backends, overridden)
    chains = {backend.name: match_patterns(backend, typed) for backend in backends}
    matched = {backend: set(itertools.chain(*matches)) for backend, matches in chains.items()}
    graph = DataflowGraph(typed, lambda node: frozenset(x for x in matched if node in matched[x]))
    return graph, {x.name: BackendSupport(x, graph, chains[x.name]) for x in backends}


def _feeds(typed: TypedGraph, given: Feeds | None) -> Feeds:
    checker = FeedChecker(manifest_of(typed))
    return checker.check(made_up_arrays(checker.specs, {}) if given is None else given)


def _estimated_table(
    graph: DataflowGraph, supports: Sequence[BackendSupport], estimator: Estimator | None = None
) -> CandidateTable:
    """Many candidates. With no estimator all costs are unknown, and preference decides."""
    subgraph = lru_cache(maxsize=1)(graph.subgraph)

    def estimate(nodes: int, backend: str) -> Cost:
        if estimator is None:
            return Unknown()
        # An estimator may go by names, so its answers are not shared between alike regions.
        describe = partial(table.describe, nodes, backend)
        return call_estimator(estimator, subgraph(nodes).model(), backend, describe)

    table = CandidateTable(graph, supports, estimate)
    table.add(bisect_recursively(segments(graph, supports)))
    for support in supports:
        limit = 0 if support.is_unconstrained and estimator is None else _MAX_ESTIMATED
        table.add([*support.longest_runs(), *support.unions(limit)], support.name)
    return table


def _measured_table(
    graph: DataflowGraph, supports: Sequence[BackendSupport], measurer: RegionMeasurer
) -> CandidateTable:
    """A measurement takes a compile, so there are few candidates, and they are large."""
    shared, regions = segments(graph, supports, _SEGMENTS), {}
    for support in supports:
        # Only the longest runs: short ones cannot pay for their boundaries.
        regions[support.name] = sorted(support.longest_runs(), key=int.bit_count)[-_MAX_MEASURED:]
        if not support.is_unconstrained:
            regions[support.name] += support.unions(_MAX_MEASURED)
            shared += [1 << at for at in members(support.nodes)]
    for nodes in itertools.chain(shared, *regions.values()):
        measurer.traced.update(*graph.boundary(nodes))
    table = CandidateTable(graph, supports, measurer.estimate, _NOISE)
    for backend, sets in regions.items():
        table.add(sets, backend)
    table.add(shared)
    return table


def _fastest(builder: ModelBuilder, measurer: RegionMeasurer) -> Model:
    """Regions' costs do not quite add up, so the cheapest plan must also win a benchmark."""
    while True:
        plans = _finalists(builder.table)
        if seconds := measurer.time_plans(plans, builder.build):
            winner = next(x for x in seconds if seconds[x] <= min(seconds.values()) * _MIN_GAIN)
            times = ", ".join(f"{name} {time * 1e3:.3g} ms" for name, time in seconds.items())
            if builder.load(plans[winner]):
                return builder.build(plans[winner], f"Timed whole: {times}.")
        elif len(cheapest := builder.table.cheapest_plan()) > 1:
            return builder.build(builder.cheapest_plan())  # Each region was correct by itself.
        else:
            builder.table.reject(cheapest[0], "The whole model's results are wrong.")


def _finalists(table: CandidateTable) -> dict[str, Plan]:
    """The simplest first. The plain split ignores times, in case noise misled the cheapest."""

    def validity(nodes: int, backend: str) -> Cost:
        cost = table.costs.get((nodes, backend), Invalid("The region was not measured."))
        return cost if isinstance(cost, Invalid) else Unknown()

    plain, cheapest = CandidateTable(table.graph, table.supports, validity), table.cheapest_plan()
    plain.add([nodes for nodes, _ in table.costs])
    plans: dict[str, Plan] = {}
    for support in table.supports:
        alone = table.whole_model_on(support.name)
        if alone and total(alone).seconds <= _MAX_SLOWDOWN * total(cheapest).seconds:
            plans[f"{support.name} alone"] = alone
    for name, plan in ("the plain split", plain.cheapest_plan()), ("the cheapest split", cheapest):
        if len(plan) > 1 and plan_key(plan) not in map(plan_key, plans.values()):
            plans[name] = plan
    return plans
