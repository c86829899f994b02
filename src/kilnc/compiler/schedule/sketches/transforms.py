"""Small fixed transforms of many tiles, such as Winograd's.

Their stages choose a formula by the position within a tile. Unrolling those positions makes every
choice at compile time, and leaves straight-line arithmetic on vectors.

    parallel for tile, vector of channels:
      each stage in turn:  unrolled for position:  vector for channel
"""

from __future__ import annotations

from kilnc.base import dims
from kilnc.base.dims import Dim, Variable
from kilnc.compiler.schedule.nest import Stage
from kilnc.compiler.schedule.sketches.accesses import in_storage_order, index_uses
from kilnc.compiler.schedule.sketches.builder import ScheduleBuilder
from kilnc.compiler.schedule.sketches.units import Unit

_MAX_TILE = 8  # Positions along one axis.


def sketch_transform(builder: ScheduleBuilder, units: list[Unit]) -> bool:
    """Matches a kernel in which one stage of this kind is the output, or feeds it."""
    if len(units) not in (1, 2) or any(unit.sums for unit in units):
        return False
    if len(units) == 1:
        return _sketch_one_stage(builder, units[0].result)
    nest, (inner, output) = builder.nest, (unit.result for unit in units)
    positions = _positions(inner)
    if nest.is_output(inner) or not positions or not output.loops:
        return False
    *outer, column = in_storage_order(builder, output, output.loops)
    periods = _periods(inner, output, positions)
    load = output.loads(inner.tensor)[0]
    along = [
        at
        for at, index in zip(inner.axes, load.indices, strict=True)
        if dims.stride(index, column.axis) != 0
    ]
    if column.axis in periods or len(along) != 1 or along[0] in positions:
        return False

    tiles, unrolled = [], []
    for loop in outer:
        if loop.axis in periods:
            tile, loop = builder.split(output, loop, periods[loop.axis], "tile")
            tiles.append(tile)
            unrolled.append(loop)
        else:
            tiles.append(loop)
    registers = builder.choose(f"{output.name}.transform", (1, 2), lambda count: count)
    vectors, lanes = builder.split(output, column, registers * builder.target.lanes, "tile")
    builder.reorder(output, [*tiles, vectors, *unrolled, lanes])
    builder.parallelize(output, tiles)
    builder.compute_at(inner, vectors)
    # Column by column, since a column of this stage is made from one column of its input.
    own_unrolled = [loop for loop in reversed(inner.loops) if loop.axis in positions]
    own_lanes = [loop for loop in inner.loops if loop.axis is along[0]]
    others = [loop for loop in inner.loops if loop not in own_unrolled + own_lanes]
    builder.reorder(inner, others + own_unrolled + own_lanes)
    chosen_by = {atom for index in index_uses(output) for atom in dims.atoms(index)}
    choosing = [loop for loop in unrolled if loop.axis in chosen_by]  # The others only index.
    for stage, loops, vector in ((output, choosing, [lanes]), (inner, own_unrolled, own_lanes)):
        for loop in loops:
            builder.unroll(stage, loop)
        for loop in vector:
            builder.vectorize(stage, loop)
    return True


def _sketch_one_stage(builder: ScheduleBuilder, stage: Stage) -> bool:
    """The positions must come first, and read the same vectors."""
    if len(stage.loops) < 3 or _positions(stage) != stage.axes[:1]:
        return False
    position, *tiles, column = stage.loops
    offsets = builder.nest.offsets(stage.value.loads)
    is_shared = all(position.axis not in dims.atoms(offset) for offset in offsets)
    if not (offsets and is_shared and all(dims.stride(x, column.axis) == 1 for x in offsets)):
        return False
    vectors, lanes = builder.split(stage, column, builder.target.lanes, "tile")
    builder.reorder(stage, [*tiles, vectors, position, lanes])
    builder.parallelize(stage, tiles)
    builder.unroll(stage, position)
    builder.vectorize(stage, lanes)
    return True


def _positions(stage: Stage) -> list[Variable]:
    """The short axes by which a stage chooses its formula."""
    chosen_by = {atom for index in index_uses(stage) for atom in dims.atoms(index)}
    return [a for a in stage.axes if a in chosen_by and dims.limits(a.extent)[1] <= _MAX_TILE]


def _periods(inner: Stage, output: Stage, positions: list[Variable]) -> dict[Variable, int]:
    """For each axis of the output that moves through a tile, how many steps that takes."""
    indices: list[Dim] = [index for index in index_uses(output) if len(dims.terms(index)) <= 2]
    for load in output.loads(inner.tensor):
        indices += [load.indices[inner.axes.index(axis)] for axis in positions]
    periods: dict[Variable, int] = {}
    for atom in (atom for index in indices for monomial in dims.terms(index) for atom in monomial):
        axis = dims.as_atom(atom.value) if isinstance(atom, dims.Mod) else atom
        if isinstance(axis, Variable) and atom.limits[1] < _MAX_TILE:
            periods[axis] = max(periods.get(axis, 0), int(atom.limits[1]) + 1)
    return periods
