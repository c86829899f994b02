"""Units: what is left of a kernel after inlining, in the pieces that sketches schedule.

A unit is one stage of elementwise work, and perhaps a reduction that only it reads, element for
element. That stage is then the reduction's epilogue, and runs on each tile while it is hot.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from kilnc import te
from kilnc.base import dims
from kilnc.base.dims import Dim, Variable
from kilnc.compiler import costs
from kilnc.compiler.schedule import steps
from kilnc.compiler.schedule.nest import Loop, Nest, Stage
from kilnc.compiler.schedule.sketches.builder import ScheduleBuilder, loop_of


@dataclass
class Unit:
    result: Stage
    sums: Stage | None = None  # The reduction, whose epilogue is `result`.
    # Loops of `result` that a surrounding sketch has placed outermost, and has made parallel.
    outer: list[Loop] = field(default_factory=list)
    # The extents of the tile that such a sketch leaves to the unit.
    tile_extents: dict[Variable, int] = field(default_factory=dict)
    # The loop in which to pack operands, so that several tiles share the panels.
    pack_at: Loop | None = None
    column_block: int = 0  # If its columns come in blocks, panels must divide those.
    depth_block: Loop | None = None  # The outermost loop of `sums`, if its terms come in blocks.
    streamed_by: Loop | None = None  # Each iteration of this reads new panels from memory, once.

    @property
    def is_root(self) -> bool:
        """Whether the unit is a loop nest of its own, and not part of another's tile."""
        return self.result.site is None and not self.outer

    def own_loops(self) -> list[Loop]:
        return [loop for loop in self.result.loops if loop not in self.outer]

    def extent(self, builder: ScheduleBuilder, axis: Variable) -> int:
        return self.tile_extents.get(axis) or builder.estimate(axis.extent)

    def sums_axis(self, axis: Variable) -> Variable:
        """The axis of `sums` that an axis of `result` runs along."""
        assert self.sums is not None
        (load,) = self.result.loads(self.sums.tensor)
        return self.sums.axes[load.indices.index(axis.dim)]

    def fuse(self, builder: ScheduleBuilder, loops: Sequence[Loop]) -> Loop:
        if self.sums is not None:
            builder.fuse(
                self.sums, [loop_of(self.sums, self.sums_axis(loop.axis)) for loop in loops]
            )
        return builder.fuse(self.result, loops)

    def offsets(self, nest: Nest) -> list[Dim]:
        """Every access to memory but that between the two stages, in the axes of `result`."""
        loads = list(self.result.value.loads)
        found = [nest.layout(self.result.tensor).offset(self.result.indices)]
        renaming: dict[dims.Atom, Dim] = {}
        if self.sums is not None:
            loads = [load for load in loads if load.source is not self.sums.tensor]
            loads += self.sums.value.loads
            renaming = {self.sums_axis(loop.axis): loop.axis.dim for loop in self.result.loops}
        return found + [dims.substitute(offset, renaming) for offset in nest.offsets(loads)]


def is_view(stage: Stage) -> bool:
    return stage.reduction is None and isinstance(stage.value, te.Load | te.Const | te.IndexValue)


def is_decoder(nest: Nest, stage: Stage) -> bool:
    """Whether `stage` turns narrow weights into an operand of a contraction."""
    sources = {load.source.name for load in stage.value.loads}
    if stage.reduction or not sources or not sources <= nest.definition.constants:
        return False
    readers = nest.consumers(stage)
    pair = readers[0].factors if len(readers) == 1 and not nest.is_output(stage) else None
    return pair is not None and pair[1].source is stage.tensor


def block_sums(nest: Nest, sums: Stage) -> Stage | None:
    """The contraction over each block of terms, if `sums` scales its results and adds them up."""
    for load in sums.value.loads if len(sums.reduce_axes) == 1 else ():
        inner = nest.producer(load.source)
        weights = nest.producer(inner.factors[1].source) if inner and inner.factors else None
        if inner and weights and is_decoder(nest, weights) and nest.consumers(inner) == [sums]:
            is_one_each = set(load.indices) == {x.index for x in sums.axes + sums.reduce_axes}
            return inner if is_one_each and inner.tensor.dtype.is_integer else None
    return None


def inline_stages(builder: ScheduleBuilder) -> None:
    """Inline each elementwise stage, unless that would repeat real work."""
    nest = builder.nest
    for stage in [stage for stage in nest.stages if is_view(stage) and not nest.is_output(stage)]:
        builder.do(steps.Inline(stage.name))
    for stage in reversed(list(nest.stages)):
        if not stage.reduction and not nest.is_output(stage) and not _is_worth_storing(nest, stage):
            builder.do(steps.Inline(stage.name))


def _is_worth_storing(nest: Nest, stage: Stage) -> bool:
    if is_decoder(nest, stage):
        return True
    uses = [
        (reader, load) for reader in nest.consumers(stage) for load in reader.loads(stage.tensor)
    ]
    for reader, load in uses:
        if any(loop.axis not in load.atoms for loop in reader.loops):
            return True  # Broadcast along a whole axis.
    return len(uses) > 1 and (
        te.cost(stage.value) > costs.CHEAP_TO_REPEAT or is_epilogue(nest, stage)
    )


def is_epilogue(nest: Nest, stage: Stage) -> bool:
    """Whether `stage` is the only reader of a reduction, and so is stored in its place."""
    sources = (nest.producer(load.source) for load in stage.value.loads)
    return any(
        source.reduction
        and source.tensor.shape == stage.tensor.shape
        and nest.consumers(source) == [stage]
        for source in sources
        if source
    )


def form_units(builder: ScheduleBuilder) -> list[Unit]:
    """The kernel's units, producers first."""
    nest = builder.nest
    units: dict[Stage, Unit] = {}
    inner = [block_sums(nest, stage) for stage in nest.stages]
    for stage in reversed([x for x in nest.stages if x not in inner and not is_decoder(nest, x)]):
        if stage.reduction is None:
            units[stage] = Unit(stage)
            continue
        readers = nest.consumers(stage)
        host = units.get(readers[0]) if len(readers) == 1 and not nest.is_output(stage) else None
        if host and host.sums is None and _try_aligning(builder, host.result, stage):
            host.sums = stage
        else:
            cache = builder.fresh_name(f"{stage.name}.sums")
            builder.do(steps.CacheWrite(stage.name, cache))
            units[stage] = Unit(stage, nest.stage(cache))
    return list(reversed(units.values()))


def _try_aligning(builder: ScheduleBuilder, result: Stage, sums: Stage) -> bool:
    """Whether `result` reads `sums` element for element. Fuses reshaped rows to make it so."""
    loads = result.loads(sums.tensor)
    if len(loads) != 1 or loads[0] in te.guarded_loads(result.value):
        return False
    pairs = [pair for pair in zip(loads[0].indices, sums.axes, strict=True) if pair[1].extent != 1]
    ours = {loop.axis.dim: loop.axis.extent for loop in result.loops}
    if len(pairs) == len(ours) and {index: axis.extent for index, axis in pairs} == ours:
        return True
    if len(pairs) < 2 or len(result.loops) < 2:
        return False
    *rows, (column, column_axis) = pairs
    *own_rows, own_column = (loop.axis for loop in result.loops)
    theirs = dims.flatten([index for index, _ in rows], [axis.extent for _, axis in rows])
    mine = dims.flatten([axis.dim for axis in own_rows], [axis.extent for axis in own_rows])
    same_size = dims.product(axis.extent for axis in sums.axes) == dims.product(ours.values())
    if (theirs, column, column_axis.extent) != (mine, own_column.dim, own_column.extent):
        return False
    if not same_size:
        return False
    builder.fuse(sums, [loop_of(sums, axis) for _, axis in rows])
    builder.fuse(result, result.loops[:-1])
    return _try_aligning(builder, result, sums) if len(rows) + len(own_rows) > 2 else False
