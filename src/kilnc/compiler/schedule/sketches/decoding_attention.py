"""Attention for one token over a KV cache, whose context is split among the threads.

parallel for batch, head, part of the keys:
  scores, maximum, weights, their sum, and the product with the values
combine the parts
"""

from __future__ import annotations

from kilnc.base import dims
from kilnc.compiler import costs
from kilnc.compiler.schedule import steps
from kilnc.compiler.schedule.bounds_inference import corresponding_axes
from kilnc.compiler.schedule.nest import Stage
from kilnc.compiler.schedule.sketches.builder import ScheduleBuilder, loop_of
from kilnc.compiler.schedule.sketches.units import Unit, form_units
from kilnc.compiler.schedule.steps.split_softmax import may_split_softmax


def split_context(builder: ScheduleBuilder, units: list[Unit]) -> list[Unit] | None:
    """The new units, if this is attention with a few rows over a stream's cache."""
    nest = builder.nest
    mixed = next((x.sums for x in units if x.sums and may_split_softmax(nest, x.sums)), None)
    if mixed is None or not any(layout.has_slack for layout in nest.layouts.values()):
        return None
    if dims.limits(builder.pinned(mixed.tensor.shape[-2]))[1] > costs.MAX_DECODING_ROWS:
        return None
    name, keys = mixed.name, mixed.reduce_axes[0].extent
    builder.do(steps.SplitSoftmax(name, costs.CONTEXT_PART))
    units, parts = form_units(builder), nest.stage(f"{name}.parts")
    earlier = nest.stages[: nest.stages.index(parts)]
    inside = _only_for(builder, parts, earlier)
    same = corresponding_axes(nest, parts, [x for x in earlier if x in inside])
    batch = [x for x in parts.loops if x.axis in parts.axes[1:-2]]
    tasks = [*batch, parts.loop("part")]
    builder.reorder(parts, [*tasks, *(loop for loop in parts.loops if loop not in tasks)])
    builder.parallelize(parts, tasks)
    for unit in units:
        stage = unit.result
        if stage is parts:
            unit.outer = tasks
        elif stage in inside:
            builder.compute_at(stage, tasks[-1])
            unit.outer = [
                loop_of(stage, same[stage][x.axis]) for x in batch if x.axis in same[stage]
            ]
            unit.tile_extents = {loop.axis: 1 for loop in unit.outer}
            unit.streamed_by = tasks[-1]
            if stage.axes and stage.axes[-1].extent == keys:
                unit.tile_extents[stage.axes[-1]] = unit.column_block = costs.CONTEXT_PART
    return units


def _only_for(builder: ScheduleBuilder, host: Stage, earlier: list[Stage]) -> list[Stage]:
    inside = [host]
    for stage in reversed(earlier):
        if {*builder.nest.consumers(stage)} <= {*inside}:
            inside.append(stage)
    return inside
