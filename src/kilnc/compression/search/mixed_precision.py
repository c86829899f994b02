"""Keeping sensitive nodes in float: those that stand out, or the fewest that meet a budget."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence

from kilnc.compression.graph.network import Network
from kilnc.compression.pipeline import Pipeline, as_source
from kilnc.compression.quantize.gains import cycles_saved
from kilnc.compression.quantize.qdq import quantize_model
from kilnc.compression.search.sensitivity import quantization_errors
from kilnc.compression.storage.plans import QuantizerPlan

_GOOD_ERROR = 0.05  # Of the outputs.
_CHECKED_BATCHES = 256
_OUTLIER = 2  # A layer's error for each cycle that it saves, over that of all the layers left.


def sensitive_nodes(pipeline: Pipeline, network: Network, plan: QuantizerPlan) -> list[str]:
    """The layers that cost far more accuracy than they gain, until the error is small enough."""
    automatic = [name for name in pipeline.qconfigs(network).automatic if name in plan.nodes]
    if not (automatic[1:] and pipeline.samples):
        return []
    model = pipeline.compile(as_source(quantize_model(network, plan)))
    *_, in_float = pipeline.original, *pipeline.models.values()  # Pruning's error does not count.
    found = pipeline.reference(in_float, pipeline.samples.at_most(_CHECKED_BATCHES)).compare(model)
    if found.error <= _GOOD_ERROR:
        return []
    errors = quantization_errors(network, plan, pipeline.samples, pipeline.progress)
    pipeline.report["sensitivities"] = errors
    savings = {name: max(cycles_saved(network, name, pipeline.targets), 1) for name in automatic}
    squares = {name: errors[name] ** 2 for name in automatic}
    left = sorted(automatic, key=lambda name: squares[name] / savings[name])
    enough = sum(squares.values()) * (_GOOD_ERROR / found.error) ** 2
    while (total := sum(squares[name] for name in left)) > enough:
        worst, average = left[-1], total / sum(savings[name] for name in left)
        if squares[worst] / savings[worst] <= _OUTLIER * average:
            break
        left.pop()
    qconfigs = pipeline.qconfigs(network, in_float=set(automatic) - set(left))
    quantized = {use.node for use, qconfig in qconfigs.by_use.items() if qconfig.encoding}
    return [name for name in plan.nodes if name not in quantized]


def choose_float_nodes(
    pipeline: Pipeline, network: Network, plan: QuantizerPlan, max_drop: float
) -> list[str]:
    """The fewest nodes to keep in float to meet `max_drop`, or else the set that came closest."""
    drops: dict[frozenset[str], float] = {}

    def meets_budget(kept: Sequence[str]) -> bool:
        assert pipeline.scorer is not None
        if (key := frozenset(kept)) not in drops:
            source = as_source(quantize_model(network, plan.without(key)))
            drops[key] = pipeline.scorer.drop(pipeline.compile(source))
        return drops[key] <= max_drop

    already_missed = pipeline.stages and list(pipeline.stages.values())[-1]["drop"] > max_drop
    if already_missed or meets_budget([]):
        return []
    errors = quantization_errors(network, plan, pipeline.any_samples, pipeline.progress)
    pipeline.report["sensitivities"] = errors
    if (kept := fewest_in_float(list(errors), meets_budget)) is not None:
        return kept
    closest = min(drops, key=lambda key: (drops[key], len(key)))
    return [name for name in plan.nodes if name in closest]


def fewest_in_float(
    order: Sequence[str], suffices: Callable[[Sequence[str]], bool]
) -> list[str] | None:
    """Finds the shortest prefix of `order` that `suffices`, and drops any needless node from it.

    Returns None if only all of `order` would do.
    """
    failed, limit = 0, len(order) - 1
    while failed < limit and not suffices(order[: (enough := min(max(2 * failed, 1), limit))]):
        failed = enough
    if failed >= limit:
        return None
    count = bisect.bisect_left(range(enough), True, failed + 1, key=lambda n: suffices(order[:n]))
    kept = list(order[:count])
    for name in reversed(kept[:-1]):
        if suffices(others := [other for other in kept if other != name]):
            kept = others
    return kept
