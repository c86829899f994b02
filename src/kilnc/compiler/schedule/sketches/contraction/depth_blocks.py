"""A GEMM whose sum goes by blocks: one so deep that a whole panel would not stay in cache.

parallel for batch, row block, column block:
  for depth block:  for panel, row tile:  the microkernel, on sums that it loads and stores
  the epilogue
"""

from __future__ import annotations

import math

from kilnc.compiler import costs
from kilnc.compiler.schedule.nest import Loop, Stage
from kilnc.compiler.schedule.sketches.accesses import merge_reduce_loops
from kilnc.compiler.schedule.sketches.builder import loop_of
from kilnc.compiler.schedule.sketches.contraction.blocking import blockings, depth_blocked_cycles
from kilnc.compiler.schedule.sketches.contraction.gemm import Gemm
from kilnc.compiler.schedule.sketches.contraction.microkernel import GemmShape, RegisterTile
from kilnc.compiler.schedule.sketches.contraction.packing import supply_panels
from kilnc.compiler.schedule.sketches.contraction.register_tile import nest_register_tile


def is_deep(gemm: Gemm, shape: GemmShape, tile: RegisterTile) -> bool:
    """AMX's tiles can only start from zero, and a single row tile reads each panel once anyway."""
    target = gemm.builder.target
    is_possible = gemm.unit.is_root and shape.broadcast and not (gemm.matrix or gemm.blocks)
    if not is_possible or shape.rows <= 2 * tile.rows or shape.depth < 2 * min(costs.DEPTH_BLOCKS):
        return False
    filled = shape.depth * tile.vectors * target.vector_bytes / target.level2_bytes
    return gemm.builder.decide(f"{gemm.sums.name}.deep", filled > costs.DEEP_PANEL_SHARE)


def nest_depth_blocks(
    gemm: Gemm, row: Loop, shape: GemmShape, tile: RegisterTile, packer: Stage | None
) -> None:
    builder, unit, sums, result = gemm.builder, gemm.unit, gemm.sums, gemm.unit.result
    summed = merge_reduce_loops(builder, sums, gemm.terms, builder.nest.offsets(sums.value.loads))
    width = tile.vectors * builder.target.lanes
    column, around = gemm.column, [*unit.outer]
    if unit.depth_block:
        blocks = [unit.depth_block]
    else:
        blocks, depth = _split_terms(gemm, summed)
        blocking = builder.choose(
            f"{sums.name}.blocking",
            [x for x in blockings(shape, tile.rows, width) if x.rows_outside],
            lambda x: depth_blocked_cycles(shape, depth, x, tile, builder.target),
        )
        row_block, row = builder.split(result, row, blocking.rows, "block")
        column_block, column = builder.split(result, column, blocking.columns, "block")
        around = [*gemm.batch, row_block, column_block]
    vectors, lanes = builder.split(result, column, builder.target.lanes, "tile")
    builder.reorder(result, [*dict.fromkeys([*around, *gemm.batch]), row, vectors, lanes])
    builder.parallelize(result, [] if unit.depth_block else around)
    builder.vectorize(result, lanes)
    builder.compute_at(sums, around[-1])

    panel, lanes = builder.split(sums, loop_of(sums, gemm.column_axis), width, "panel")
    row_tile, row = builder.split(sums, loop_of(sums, unit.sums_axis(row.axis)), tile.rows, "tile")
    rest = [loop for loop in sums.kept_loops if loop not in (panel, lanes, row_tile, row)]
    outer = [*blocks, *rest, panel, row_tile]
    innermost = nest_register_tile(gemm, outer, summed, [row, lanes], tile)
    supply_panels(gemm, packer, panel, innermost, is_reused=True)


def _split_terms(gemm: Gemm, summed: list[Loop]) -> tuple[list[Loop], int]:
    """Takes the outer loops out of `summed`. Returns them, and the words that a block has."""
    builder, name = gemm.builder, f"{gemm.sums.name}.depth"
    words = builder.choose(name, costs.DEPTH_BLOCKS, costs.DEPTH_BLOCKS.index)
    wanted, inside = words * (gemm.dot.group if gemm.dot else 1), len(summed) - 1
    while inside and (count := builder.estimate(summed[inside].axis.extent)) < wanted:
        wanted, inside = math.ceil(wanted / count), inside - 1
    blocks = summed[:inside]
    del summed[:inside]
    block, summed[0] = builder.split(gemm.sums, summed[0], wanted, "block")
    return [*blocks, block], words
