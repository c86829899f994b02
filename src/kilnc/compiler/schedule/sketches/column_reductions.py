"""Reductions down wide columns: a few rows at a time, across a strip whose totals stay in cache.

    parallel for strip:
      for group of rows:  for tile of the strip:  for row:  vector for column

A group has as many rows as the hardware prefetcher follows streams.
"""

from __future__ import annotations

import math

from kilnc.base import dims
from kilnc.compiler import costs
from kilnc.compiler.schedule.nest import Loop
from kilnc.compiler.schedule.sketches.builder import ScheduleBuilder, loop_of
from kilnc.compiler.schedule.sketches.units import Unit


def is_column_reduction(builder: ScheduleBuilder, unit: Unit, column: Loop, row: Loop) -> bool:
    """Whether going down a few columns at a time would touch scattered cache lines."""
    assert unit.sums is not None
    nest, axis = builder.nest, unit.sums_axis(column.axis)
    streamed = [
        load for load in unit.sums.value.loads if builder.pinned(nest.stride(load, axis) or 0) == 1
    ]
    size = max((load.dtype.bytes for load in streamed), default=0)
    volume = builder.volume(unit.sums.axes + unit.sums.reduce_axes)
    is_wide = builder.estimate(axis.extent) * size > costs.MIN_STRIP_BYTES
    likely = (
        builder.estimate(row.axis.extent) >= 2 * builder.target.core.prefetch_streams
        and (is_wide or bool(dims.symbols([axis.extent])))
        and (volume * size > builder.target.level2_bytes or bool(builder.definition.sizes))
    )
    return unit.is_root and size > 0 and builder.decide(f"{unit.sums.name}.sweep", likely)


def sketch_column_reduction(
    builder: ScheduleBuilder, unit: Unit, loops: list[Loop], summed: list[Loop]
) -> None:
    stage, sums = unit.result, unit.sums
    assert sums is not None
    *others, column = loops
    core, width = builder.target.core, costs.STRIP_VECTORS * builder.target.lanes
    batch, columns = builder.volume(x.axis for x in others), builder.estimate(column.axis.extent)
    widest = costs.MAX_STRIP_PAGES * core.page_bytes // sums.tensor.dtype.bytes

    def cost(strip: int) -> float:
        if not isinstance(column.axis.extent, int):
            return abs(strip - costs.DYNAMIC_STRIP)
        each = min(strip, columns) + costs.STRIP_START
        return costs.makespan(batch * math.ceil(columns / strip), each, builder.target.threads)

    options = [size for shift in range(8) if (size := width << shift) <= max(widest, width)]
    strip = builder.choose(f"{stage.name}.strip", options, cost)
    strips, column = builder.split(stage, column, strip, "strip")
    _, lanes = builder.split(stage, column, width, "tile")
    builder.parallelize(stage, [*others, strips])
    builder.vectorize(stage, lanes)
    builder.compute_at(sums, strips)
    tile, lanes = builder.split(sums, loop_of(sums, unit.sums_axis(column.axis)), width, "tile")
    group, row = builder.split(sums, summed[-1], core.prefetch_streams, "group")
    kept = [loop for loop in sums.kept_loops if loop not in (tile, lanes)]
    builder.reorder(sums, [*kept, *summed[:-1], group, tile, row, lanes])
    builder.vectorize(sums, lanes)
