"""Splitting reductions of very many terms to few results, such as the sum of a whole tensor.

The results alone would not keep threads busy. So the terms are cut into parts, which are reduced in
parallel and then combined. Shorter runs of additions also lose fewer digits.
"""

from __future__ import annotations

import math

from kilnc.base import dims
from kilnc.compiler import costs
from kilnc.compiler.schedule import steps
from kilnc.compiler.schedule.nest import Loop, Stage
from kilnc.compiler.schedule.sketches.accesses import order_reduce_loops
from kilnc.compiler.schedule.sketches.builder import ScheduleBuilder, SpecialCase
from kilnc.compiler.schedule.sketches.units import is_decoder


def split_long_reductions(builder: ScheduleBuilder) -> bool:
    """Returns whether any was split."""
    reductions = [stage for stage in builder.nest.stages if stage.reduction]
    # Several reductions of each row do better to share a tile.
    stages = [stage for stage in reductions if len(reductions) == 1 or _results(stage) == 1]
    return sum(_split(builder, stage) for stage in stages if _may_split(builder, stage)) > 0


def _results(stage: Stage) -> dims.Dim:
    return dims.product(axis.extent for axis in stage.axes)


def _may_split(builder: ScheduleBuilder, stage: Stage) -> bool:
    """Not with a constant operand: only a single reader may choose a constant's layout."""
    reads = {load.source.name for load in stage.value.loads}
    is_free = stage.reduction is not None and not stage.reduction.strict
    has_decoder = any(is_decoder(builder.nest, other) for other in builder.nest.stages)
    return is_free and reads.isdisjoint(builder.definition.constants) and not has_decoder


def _split(builder: ScheduleBuilder, stage: Stage) -> bool:
    """Splits the outermost loop that is long enough. Each dynamic one gets a special case."""
    results, terms = _results(stage), dims.product(axis.extent for axis in stage.reduce_axes)
    pays = (
        dims.at_least(costs.MAX_SPLIT_RESULTS, results)
        & dims.at_least(terms, costs.MIN_SPLIT_TERMS)
        & dims.at_least(results * terms, costs.MIN_SPLIT_WORK)
    )
    sizes = {symbol.name: costs.MIN_SPLIT_TERMS for symbol in dims.symbols([terms])}
    sizes |= {symbol.name: costs.REDUCTION_PARTS for symbol in dims.symbols([results])}
    for loop in () if pays.never else order_reduce_loops(builder, stage):
        case = SpecialCase(pays & _is_long(builder, stage, loop), sizes)
        if case.when.always or (builder.case and builder.case.when == case.when):
            if is_split := builder.decide(f"{stage.name}.split", True):
                name = builder.fresh_name(f"{stage.name}.parts")
                builder.do(steps.SplitReduction(stage.name, loop.name, _parts(loop), name))
            return is_split
        if not case.when.never and all(case.when != known.when for known in builder.special_cases):
            builder.special_cases.append(case)
    return False


def _parts(loop: Loop) -> int:
    """A number that leaves a small remainder, since the remainder runs on one thread."""
    extent, parts = loop.axis.extent, costs.REDUCTION_PARTS
    return extent // math.ceil(extent / parts) if isinstance(extent, int) else parts


def _is_long(builder: ScheduleBuilder, stage: Stage, loop: Loop) -> dims.Condition:
    """Whether there are enough parts, and each covers a good stretch of memory."""
    extent, parts = loop.axis.extent, costs.REDUCTION_PARTS
    strides = (builder.nest.stride(load, loop.axis) for load in stage.value.loads)
    stride = next((one for one in strides if one and not dims.varies(one)), 1)
    has_parts = dims.at_least(extent, parts // 4 if isinstance(extent, int) else parts * 8)
    return has_parts & dims.at_least(extent * stride, parts * costs.MIN_PART_ELEMENTS)
