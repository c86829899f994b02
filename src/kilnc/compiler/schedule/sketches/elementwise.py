"""Elementwise kernels and plain reductions: vectorized along the contiguous axis, in tasks."""

from __future__ import annotations

import math

from kilnc import te
from kilnc.base import dims
from kilnc.base.dims import Dim, Variable
from kilnc.base.target import CACHE_LINE, WORD
from kilnc.compiler import costs
from kilnc.compiler.schedule import steps
from kilnc.compiler.schedule.nest import Loop, Stage
from kilnc.compiler.schedule.sketches.accesses import (
    distance,
    in_storage_order,
    merge_contiguous,
    order_reduce_loops,
)
from kilnc.compiler.schedule.sketches.builder import ScheduleBuilder, loop_of
from kilnc.compiler.schedule.sketches.column_reductions import (
    is_column_reduction,
    sketch_column_reduction,
)
from kilnc.compiler.schedule.sketches.short_rows import is_short
from kilnc.compiler.schedule.sketches.units import Unit
from kilnc.ir.loops.ir import MAX_INTERLEAVED

_USUAL_ALIGNMENT = 16  # All that malloc, and so NumPy, promises.


def sketch_elementwise(builder: ScheduleBuilder, unit: Unit) -> None:
    """Matches any unit. Its reduction, if it has one, runs inside the loops of the epilogue."""
    stage, sums = unit.result, unit.sums
    loops = in_storage_order(builder, stage, unit.own_loops())
    loops.sort(key=lambda loop: builder.pinned(loop.axis.extent) != 1)
    builder.reorder(stage, loops)
    if unit.is_root and builder.nest.is_output(stage):
        loops = merge_contiguous(builder, unit, loops)
    short = [loops.pop()] if len(loops) > 1 and is_short(builder, loops[-1].axis.extent) else []
    offsets = unit.offsets(builder.nest)
    extents = {loop: unit.extent(builder, loop.axis) for loop in loops}
    work = 1 + te.cost(stage.value)
    work += te.cost(sums.value) * builder.volume(sums.reduce_axes) if sums else 0

    work *= builder.volume(loop.axis for loop in short)
    summed = order_reduce_loops(builder, sums) if sums else []
    kept = loops[-1].axis if loops else None
    across = bool(sums and summed) and _lanes_reduce(builder, unit, kept, summed[-1], offsets)
    if (
        summed
        and loops
        and not (across or short)
        and is_column_reduction(builder, unit, loops[-1], summed[-1])
    ):
        sketch_column_reduction(builder, unit, loops, summed)
        return
    lanes = rows = None
    if across and loops and unit.is_root and (count := _rows_together(builder, unit, summed[-1])):
        loops.sort(key=lambda loop: -distance(builder, offsets, loop.axis))
        builder.reorder(stage, loops)
        extent = extents[loops[-1]]
        loops[-1], rows = builder.split(stage, loops[-1], count, "rows")
        extents[loops[-1]], work = math.ceil(extent / count), work * min(count, extent)
    if loops and not across:
        axis, extent = loops[-1].axis, extents[loops[-1]]
        if _is_window(summed) and dims.symbols([axis.extent]):
            width = builder.target.lanes  # A remainder would run each tap for all its vectors.
        else:
            width = _vector_width(builder, stage, sums, extent, axis)
        loops[-1], lanes = builder.split(stage, loops[-1], width, "tile")
        extents[loops[-1]], work = math.ceil(extent / width), work * min(width, extent)
    tasks, serial = _tasks(builder, stage, loops, extents, work) if unit.is_root else ([], loops)
    serial += short
    builder.reorder(stage, [*tasks, *serial, *filter(None, (lanes, rows))])
    builder.parallelize(stage, tasks)
    if lanes:
        builder.vectorize(stage, lanes)
        is_long = len(loops) == 1 or dims.limits(lanes.axis.extent)[0] >= costs.LONG_ROW
        stream_if_large(builder, stage, is_long)
    if sums is not None:
        around = unit.outer + tasks + serial
        builder.compute_at(sums, around[-1] if around else stage.site)
        _nest_reduction(builder, unit, sums, summed, lanes or rows, across)


def _is_window(summed: list[Loop]) -> bool:
    return len(summed) > 1 and summed[-1].axis.extent in range(2, costs.SHORT_ROW)


def _rows_together(builder: ScheduleBuilder, unit: Unit, summed: Loop) -> int:
    """How many rows to reduce at once, or 0. One long row alone would not keep memory busy."""
    is_long = builder.estimate(summed.axis.extent) >= costs.LONG_ROW
    best = costs.ROWS_STREAMED_TOGETHER * is_long
    return builder.expand(f"{unit.result.name}.rows", (0, 4, 8), lambda count: count != best)


def stream_if_large(builder: ScheduleBuilder, stage: Stage, in_long_runs: bool) -> None:
    """Uses non-temporal stores for a result that no cache would keep for its reader."""
    limit = builder.target.max_cached_bytes
    size = dims.product(stage.tensor.shape) * stage.tensor.dtype.bytes
    may_be_large = builder.nest.is_output(stage) and dims.limits(size)[1] >= limit
    if may_be_large and builder.may_expand(f"{stage.name}.stream", stage.site is None):
        piece = _USUAL_ALIGNMENT if in_long_runs else CACHE_LINE
        builder.do(steps.Stream(stage.name, limit, piece))


def _element_cost(
    builder: ScheduleBuilder, offsets: list[Dim], axis: Variable, extent: int
) -> float:
    """Vector loads per element, if these accesses are vectorized along `axis`."""
    lanes = builder.target.lanes
    strides = [dims.stride(builder.pinned(offset), axis) for offset in offsets]
    near = [stride for stride in strides if stride in range(2, MAX_INTERLEAVED + 1)]
    gathers = sum(stride not in (0, 1, *near) for stride in strides)
    loads = 1 + costs.DEINTERLEAVE_COST * len(near) + gathers * costs.GATHER_COST * lanes
    return loads / min(extent, lanes)


def _lanes_reduce(
    builder: ScheduleBuilder, unit: Unit, kept: Variable | None, summed: Loop, offsets: list[Dim]
) -> bool:
    """Whether the lanes should run along the reduction rather than along a kept axis."""
    assert unit.sums is not None and unit.sums.reduction is not None
    if unit.sums.reduction.strict or (kept and is_short(builder, summed.axis.extent)):
        return False
    if kept and is_short(builder, kept.extent):
        return True
    terms = builder.volume(unit.sums.reduce_axes)

    def cost(across: bool) -> float:
        if across:
            each = _element_cost(
                builder, offsets, summed.axis, builder.estimate(summed.axis.extent)
            )
            return terms * each + costs.HORIZONTAL_REDUCTION_COST
        if kept is None:
            return terms * costs.SCALAR_TERM_COST
        return terms * _element_cost(builder, offsets, kept, unit.extent(builder, kept))

    return builder.choose(f"{unit.sums.name}.rfactor", (False, True), cost)


def _vector_width(
    builder: ScheduleBuilder,
    stage: Stage,
    sums: Stage | None,
    extent: int,
    axis: Variable | None = None,
) -> int:
    """Several registers at once hide latency; long bodies have enough of their own to overlap."""
    lanes = builder.target.lanes
    varying = te.cost(stage.value, axis)
    scalar = te.cost(stage.value) - varying  # Such as a sample's position, for all its channels.
    body = varying + (te.cost(sums.value) if sums else 0)

    def cost(registers: int) -> float:
        rounds = math.ceil(extent / (registers * lanes))
        overhead = costs.REDUCTION_LOOP_OVERHEAD if sums else costs.LOOP_OVERHEAD
        overhead += scalar * te.checks_indices(stage.value)  # Which keeps it in the loop.
        pressure = registers * body / costs.REGISTER_PRESSURE_BODY
        remainder = costs.REMAINDER_COST * (extent % (registers * lanes) > 0)
        return rounds * overhead / extent * lanes + pressure + remainder

    choose = builder.choose if sums else builder.expand  # One sum alone waits on its latency.
    return lanes * choose(f"{stage.name}.registers", (1, 2, 4), cost)


def _tasks(
    builder: ScheduleBuilder, stage: Stage, loops: list[Loop], extents: dict[Loop, int], work: int
) -> tuple[list[Loop], list[Loop]]:
    """Parallel loops and the serial ones inside, given the `work` of one innermost iteration."""
    fixed = all(isinstance(axis.extent, int) for axis in stage.axes)
    total = work * math.prod(extents[loop] for loop in loops)
    if not loops or (fixed and total < costs.MIN_PARALLEL_WORK):
        return [], loops
    sizes = [costs.TASK_WORK * 4**power // 4 for power in range(4)]
    most = builder.choose(f"{stage.name}.task", sizes, lambda size: size != costs.TASK_WORK)
    depth, most = len(loops), most * max(WORD // builder.target.lane_bytes, 1) ** 2
    while depth > 1 and work * extents[loops[depth - 1]] <= most:
        if not isinstance(loops[depth - 1].axis.extent, int):
            break  # It may be far longer than is typical.
        depth -= 1
        work *= extents[loops[depth]]
    if work * 2 > most:
        return loops[:depth], loops[depth:]
    task, rest = builder.split(stage, loops[depth - 1], most // work, "task")
    return [*loops[: depth - 1], task], [rest, *loops[depth:]]


def _nest_reduction(
    builder: ScheduleBuilder,
    unit: Unit,
    sums: Stage,
    summed: list[Loop],
    inner: Loop | None,
    across: bool,
) -> None:
    """`inner` is the result's innermost loop: its lanes, or rows if lanes run `across` terms."""
    tile = [loop_of(sums, unit.sums_axis(inner.axis))] if inner else []
    kept = [loop for loop in sums.kept_loops if loop not in tile]
    if across:
        width = _vector_width(builder, sums, sums, builder.estimate(summed[-1].axis.extent))
        width = min(width, 2 * builder.target.lanes) if inner else width
        outer, lanes = builder.split(sums, summed[-1], width, "tile")
        builder.reorder(sums, [*kept, *summed[:-1], outer, *tile, lanes])
        for row in tile:
            builder.unroll(sums, row)
        builder.vectorize(sums, lanes)
    elif tile:
        builder.reorder(sums, [*kept, *summed, *tile])
        builder.vectorize(sums, *tile)
        if _is_window(summed) and builder.may_expand(f"{sums.name}.unroll_window", True):
            is_square = summed[-2].axis.extent == summed[-1].axis.extent
            for loop in summed[-1 - is_square :]:
                builder.unroll(sums, loop)
