"""A variant for when a dynamic last axis turns out to be short, as with a list of points.

Lanes along such an axis would be mostly idle, and each row would be a task. So the variant's lanes
run down the rows.
"""

from __future__ import annotations

from kilnc import te
from kilnc.base import dims
from kilnc.compiler import costs
from kilnc.compiler.schedule.sketches.accesses import are_contiguous, in_storage_order, index_uses
from kilnc.compiler.schedule.sketches.builder import ScheduleBuilder, SpecialCase
from kilnc.compiler.schedule.sketches.units import Unit


def ask_for_short_rows(builder: ScheduleBuilder) -> None:
    """Not for a contraction, which has the most code."""
    definition = builder.definition
    if any(stage.factors for stage in builder.nest.stages):
        return
    reduces = any(stage.reduction for stage in builder.nest.stages)
    if not reduces and _rows_merge(builder):
        return
    for tensor in definition.arguments[::-1][: None if reduces else 1]:
        order = definition.layouts[tensor.name].tag.order
        *rows, last = [tensor.shape[axis] for axis in order if tensor.shape[axis] != 1] or [1]
        match dims.symbols([last]):
            case [short] if rows and (may_be_short(short) or _selects_columns(builder)):
                sizes = {x.name: 4 * costs.MANY_ROWS for x in dims.symbols(rows)}
                when = dims.at_least(costs.SHORT_ROW, short.dim)
                when &= dims.at_least(dims.product(rows), costs.MANY_ROWS)
                if not when.never:
                    case = SpecialCase(when, sizes | {short.name: costs.SHORT_ROW}, short)
                    builder.special_cases.append(case)
                return


def _rows_merge(builder: ScheduleBuilder) -> bool:
    """Whether the last two axes are walked as one, which is long however short a row is."""
    if len(builder.nest.stages) != 1 or len((stage := builder.nest.stages[0]).loops) < 2:
        return False
    loops = in_storage_order(builder, stage, stage.loops)
    offsets = Unit(stage).offsets(builder.nest) + index_uses(stage)
    return are_contiguous(loops[-2].axis, loops[-1].axis, offsets)


def may_be_short(size: dims.Symbol) -> bool:
    """An input's own dimension, unless `at` or its role says that it is long."""
    return size.name.isidentifier() and size.typical <= costs.MANY_ROWS


def _selects_columns(builder: ScheduleBuilder) -> bool:
    """Whether the kernel gathers along a last axis that may be short, as Compress does."""
    return any(
        te.checks_indices(te.index_value(load.indices[-1]))
        and dims.limits(load.source.shape[-1])[0] <= costs.SHORT_ROW
        for stage in builder.nest.stages[-1:]
        for load in stage.value.loads
        if len(load.indices) > 1
    )


def is_short(builder: ScheduleBuilder, extent: dims.Dim) -> bool:
    """In that variant, whether an axis is too short for lanes."""
    if builder.case is None or builder.case.short is None:
        return False
    return extent in range(costs.SHORT_ROW) or dims.symbols([extent]) == [builder.case.short]
