"""Stages that share rows, in one block: softmax, norms, and attention.

    block for batch, a few rows:
      each stage in turn, on all the block's threads, with its result in shared memory

Attention goes by blocks of keys, with an online softmax, so it is one launch at any length. Other
rows that are too long for shared memory get a variant in which each stage is a launch.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from kilnc.base import dims
from kilnc.base.dims import Dim, Variable
from kilnc.base.target import WARP
from kilnc.compiler import costs
from kilnc.compiler.schedule.bounds_inference import (
    Correspondence,
    allocated_extent,
    corresponding_axes,
)
from kilnc.compiler.schedule.nest import Loop, Stage
from kilnc.compiler.schedule.sketches.accesses import in_storage_order
from kilnc.compiler.schedule.sketches.builder import ScheduleBuilder, SpecialCase
from kilnc.compiler.schedule.sketches.gpu.elementwise import sketch_in_block
from kilnc.compiler.schedule.sketches.gpu.gemm import BlockBudget, match_gemm, sketch_gemm
from kilnc.compiler.schedule.sketches.gpu.thread_mapping import bind, map_to_threads
from kilnc.compiler.schedule.sketches.key_blocks import run_softmax_online, units_by_blocks
from kilnc.compiler.schedule.sketches.units import Unit
from kilnc.compiler.schedule.steps.online_softmax import match_softmax

_SLACK = 96  # Elements by which padding, for tiles and against bank conflicts, may lengthen a row.


def sketch_shared_tile(builder: ScheduleBuilder, units: list[Unit]) -> bool:
    """Matches stages that have leading axes to share."""
    nest, gpu = builder.nest, builder.target.gpu
    if len(units) < 2 or sum(map(nest.is_output, nest.stages)) > 1 or gpu is None:
        return False
    output = units[-1].result
    if not nest.is_output(output) or any(0 in stage.tensor.shape for stage in nest.stages):
        return False
    same = corresponding_axes(nest, output, nest.stages[:-1])
    loops = in_storage_order(builder, output, output.loops)
    shared = [loop for loop in loops[:-1] if all(loop.axis in axes for axes in same.values())]
    units = [replace(unit, tile_extents={}) for unit in units]  # This sketch may yet give up.
    gemms = [unit for unit in units if match_gemm(builder, unit)]
    rows = (x for x in reversed(shared) if _is_row_of_all(builder, gemms, same, shared, x))
    if (row := next(rows, None)) is None:
        return False
    operands = [unit.result for unit in units if _is_only_an_operand(builder, unit, gemms)]
    units = [unit for unit in units if unit.result not in operands]
    stored = [unit.result for unit in units[:-1]]
    stored += [unit.sums for unit in units if unit.sums and unit not in gemms]
    keys = _key_block(builder, units[-1]) if units[-1] in gemms else 0
    by_blocks = units_by_blocks(builder, units, keys) if keys else []
    cut = {axis: keys for unit in by_blocks for axis in unit.tile_extents}
    row_bytes = dims.total(_row_bytes(stage, same, shared, cut) for stage in stored)
    room = gpu.shared_bytes - costs.GPU_STAGING_BYTES * bool(gemms) - 1024
    options = [16, 32, 64] if gemms else [1, 2, 4, 8]
    fewest = dims.at_least(room, options[0] * row_bytes)
    if not (fewest.always or (builder.case and builder.case.when == fewest)):
        builder.special_cases += [] if fewest.never else [SpecialCase(fewest, {})]
        return False
    options[1:] = (x for x in options[1:] if dims.at_least(room, x * row_bytes).always)

    total = builder.volume(loop.axis for loop in shared)
    work = max(builder.volume(stage.axes + stage.reduce_axes) for stage in nest.stages) / total
    if not builder.decide(
        f"{output.name}.shared_rows", total >= WARP or work <= costs.GPU_SMALL_WORK
    ):
        return False

    def cost(count: int) -> float:
        """More rows share each copy, or give each warp a row; too many leave processors idle."""
        wanted = total / gpu.processors if gemms else costs.GPU_THREADS // WARP
        return abs(math.log(count / min(wanted, builder.estimate(row.axis.extent))))

    count = builder.choose(f"{output.name}.rows", options, cost)
    batch = [loop for loop in shared if loop is not row]
    blocks, within = builder.split(output, row, count, "block")
    builder.reorder(output, [*batch, blocks, within, *(x for x in loops if x not in shared)])
    bind(builder, output, [*batch, blocks], "block")
    units[-1].outer = [*batch, blocks]
    for unit in units:
        axes = same[unit.result]
        unit.tile_extents |= {axes[loop.axis]: 1 for loop in batch} | {axes[row.axis]: count}
        if unit.result is not output and unit not in by_blocks:
            builder.compute_at(unit.result, blocks)
    budget = BlockBudget(count, costs.GPU_THREADS, costs.GPU_STAGING_BYTES, operands)
    if keys:
        _sketch_attention(builder, units, by_blocks, gemms, replace(budget, depth_block=keys))
    else:
        _sketch_each(builder, units, gemms, budget)
    return True


def _sketch_each(
    builder: ScheduleBuilder, units: list[Unit], gemms: list[Unit], budget: BlockBudget
) -> None:
    for unit in units:
        if not (unit in gemms and sketch_gemm(builder, unit, budget)):
            sketch_in_block(builder, unit, budget.threads)


def _key_block(builder: ScheduleBuilder, last: Unit) -> int:
    """The keys in a block, or 0 for whole rows."""
    if last.sums is None or match_softmax(builder.nest, last.sums) is None:
        return 0
    is_long = dims.limits(last.sums.reduce_axes[0].extent)[1] > costs.GPU_MAX_UNBLOCKED_KEYS
    return costs.GPU_KEY_BLOCK * is_long


def _sketch_attention(
    builder: ScheduleBuilder,
    units: list[Unit],
    by_blocks: list[Unit],
    gemms: list[Unit],
    budget: BlockBudget,
) -> None:
    """The last product comes first, since the others run in its loop over blocks of keys."""
    *earlier, last = units
    sketch_gemm(builder, last, budget)
    assert last.sums is not None and last.depth_block is not None
    for unit in by_blocks:
        builder.compute_at(unit.result, last.depth_block)
    _sketch_each(builder, earlier, gemms, replace(budget, depth_block=0))
    for stage in run_softmax_online(builder, last):
        rows = dict.fromkeys(stage.loops, 1) | {stage.loops[-1]: budget.rows}
        map_to_threads(builder, stage, rows, budget.threads)


def _is_row_of_all(
    builder: ScheduleBuilder,
    gemms: list[Unit],
    same: Correspondence,
    shared: list[Loop],
    row: Loop,
) -> bool:
    """Whether each product is a plain GEMM along `row`, with the other shared axes as its batch."""

    def is_row(unit: Unit) -> bool:
        axes = same[unit.result]
        gemm = match_gemm(builder, unit, [axes[loop.axis] for loop in shared if loop is not row])
        is_plain = gemm is not None and len(gemm.columns) == 1
        return is_plain and gemm is not None and [x.axis for x in gemm.rows] == [axes[row.axis]]

    return all(map(is_row, gemms))


def _is_only_an_operand(builder: ScheduleBuilder, unit: Unit, gemms: list[Unit]) -> bool:
    readers = builder.nest.consumers(unit.result)
    if unit.sums or len(readers) != 1 or len(readers[0].loads(unit.result.tensor)) > 1:
        return False
    return any(readers[0] is product.sums for product in gemms)


def _row_bytes(
    stage: Stage, same: Correspondence, shared: list[Loop], cut: Mapping[Variable, int]
) -> Dim:
    rows = [same[stage][loop.axis] for loop in shared]
    others = [
        cut.get(axis, axis.extent) for axis in stage.axes if axis not in rows and axis.extent != 1
    ]
    return (
        dims.product(allocated_extent(extent) + _SLACK for extent in others)
        * stage.tensor.dtype.bytes
        + 16
    )
