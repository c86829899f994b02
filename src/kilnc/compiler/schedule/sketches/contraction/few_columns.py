"""Products with too few columns to fill a vector, such as the layer that makes a photo's colours.

The lanes run along the sum instead, and are added up once for each result.

    parallel for block of rows:  for tile of rows:
      for terms:  unrolled for row:  unrolled for column:  vector for term
"""

from __future__ import annotations

import math

from kilnc.base import dtypes
from kilnc.compiler import costs
from kilnc.compiler.schedule.sketches.accesses import merge_reduce_loops
from kilnc.compiler.schedule.sketches.builder import loop_of
from kilnc.compiler.schedule.sketches.contraction.gemm import Gemm
from kilnc.compiler.schedule.sketches.contraction.packing import store_along_input


def has_few_columns(gemm: Gemm) -> bool:
    builder, columns, lanes = gemm.builder, gemm.column.axis.extent, gemm.builder.target.lanes
    types = {gemm.row_operand.dtype, gemm.panel_operand.dtype}
    is_plain = gemm.has_packable_constant and types == {dtypes.float32} and not gemm.decoder
    if not (is_plain and gemm.rows and gemm.terms and isinstance(columns, int)):
        return False
    if builder.case or builder.special_cases or builder.is_compact or not gemm.unit.is_root:
        return False  # Variants share the weights' layout, and this one needs its own.
    if 2 * columns > lanes or gemm.column_axis in gemm.row_operand.atoms:
        return False
    runs = [x.axis for x in gemm.terms if builder.nest.stride(gemm.row_operand, x.axis) == 1]
    if len(runs) != 1 or runs[0].dim not in gemm.panel_operand.indices:
        return False
    run, depth = builder.estimate(runs[0].extent), builder.volume(gemm.sums.reduce_axes)
    steps = depth / run * math.ceil(run / lanes)
    is_faster = columns * (steps + costs.LANE_SUM_STEPS) < depth
    return builder.decide(f"{gemm.sums.name}.few_columns", is_faster)


def nest_few_columns(gemm: Gemm) -> None:
    builder, unit, sums, result = gemm.builder, gemm.unit, gemm.sums, gemm.unit.result
    target, columns, (*outer, row) = builder.target, gemm.extent([gemm.column]), gemm.rows
    store_along_input(builder, sums)
    # Besides the sums, registers hold one operand of the tile, and a vector of the other.
    heights = range(1, min(gemm.extent([row]), costs.MAX_FEW_COLUMN_ROWS) + 1)
    fitting = [x for x in heights if x * columns + min(x, columns) < target.registers]
    height = builder.choose(f"{sums.name}.rows", fitting, lambda rows: -rows)
    row_work = columns * builder.volume(sums.reduce_axes) // target.lanes + 1
    tiles, row = builder.split(result, row, height, "tile")
    blocks, tiles = builder.split(result, tiles, math.ceil(costs.TASK_WORK / row_work), "block")
    builder.reorder(result, [*gemm.batch, *outer, blocks, tiles, row, gemm.column])
    builder.parallelize(result, [*gemm.batch, *outer, blocks])
    builder.compute_at(sums, tiles)
    tile = [loop_of(sums, unit.sums_axis(loop.axis)) for loop in (row, gemm.column)]
    *summed, last = merge_reduce_loops(
        builder, sums, gemm.terms, builder.nest.offsets(sums.value.loads)
    )
    steps, lanes = builder.split(sums, last, target.lanes, "tile")
    kept = [loop for loop in sums.kept_loops if loop not in tile]
    builder.reorder(sums, [*kept, *summed, steps, *tile, lanes])
    for loop in tile:
        builder.unroll(sums, loop)
    builder.vectorize(sums, lanes)
