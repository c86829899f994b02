"""Attention by blocks of keys, whose scores stay in the L1 cache and which a mask can skip.

for block of queries:
  for block of keys, unless the block mask hides it:
    scores, maximum, weights, their sum, and the product with the values
  divide by the sum
"""

from __future__ import annotations

from kilnc.base import dims
from kilnc.compiler import costs
from kilnc.compiler.schedule import steps
from kilnc.compiler.schedule.nest import Stage
from kilnc.compiler.schedule.sketches.builder import ScheduleBuilder
from kilnc.compiler.schedule.sketches.contraction.gemm import match_gemm
from kilnc.compiler.schedule.sketches.units import Unit
from kilnc.compiler.schedule.steps.online_softmax import match_softmax


def choose_key_block(builder: ScheduleBuilder, last: Unit) -> int:
    """The keys in a block, or 0 for whole rows. AMX's tiles can only start from zero."""
    if last.sums is None or not (pair := last.sums.factors) or builder.case or builder.is_compact:
        return 0
    types = pair[0].dtype, pair[1].dtype, last.sums.tensor.dtype
    softmax = match_softmax(builder.nest, last.sums)
    if softmax is None or builder.target.dot(*types, matrix=True):
        return 0
    keys = dims.limits(last.sums.reduce_axes[0].extent)[1]
    if keys <= costs.MAX_UNBLOCKED_KEYS or not match_gemm(builder, last):
        return 0
    # A block that a causal or windowed mask cuts is computed whole, so those want smaller ones.
    is_cut = softmax.visible is not None and softmax.visible.indices[-2] != 0
    best = costs.KEY_BLOCKS[is_cut]
    return builder.choose(f"{last.sums.name}.keys", costs.KEY_BLOCKS, lambda size: size != best)


def block_keys(builder: ScheduleBuilder, units: list[Unit], size: int) -> None:
    """Moves the softmax, and the units that make its scores, into a loop over blocks of keys."""
    last, inside = units[-1], units_by_blocks(builder, units, size)
    mixed = last.sums
    assert mixed is not None
    last.depth_block, _ = builder.split(mixed, mixed.reduce_loops[0], size, "block")
    builder.reorder(
        mixed, [last.depth_block, *(x for x in mixed.loops if x is not last.depth_block)]
    )
    for unit in inside:
        builder.compute_at(unit.result, last.depth_block)


def units_by_blocks(builder: ScheduleBuilder, units: list[Unit], size: int) -> list[Unit]:
    """Those that only the softmax needs. Their tiles are cut to `size` keys."""
    nest, (*earlier, last) = builder.nest, units
    assert last.sums is not None
    softmax = match_softmax(nest, last.sums)
    assert softmax is not None
    inside: list[Stage] = [last.sums, softmax.total]
    for stage in reversed(nest.stages[:-1]):
        if {*nest.consumers(stage)} <= {*inside}:
            inside.append(stage)
    for unit in (found := [unit for unit in earlier if unit.result in inside]):
        if unit.result.tensor.shape == softmax.weights.tensor.shape:
            keys = unit.result.axes[-1]
            unit.tile_extents[keys] = min(size, builder.estimate(keys.extent))
            unit.column_block = size
    return found


def run_softmax_online(builder: ScheduleBuilder, last: Unit) -> list[Stage]:
    """The last step, once each unit has its loops. Returns the stages that it adds."""
    assert last.sums is not None and last.depth_block is not None
    builder.do(steps.OnlineSoftmax(last.sums.name, last.depth_block.name))
    return [builder.nest.stage(f"{last.sums.name}.{role}") for role in ("old", "rescale")]
