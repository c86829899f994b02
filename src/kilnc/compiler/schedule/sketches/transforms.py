"""Small fixed transforms of many tiles, such as Winograd's.

Their stages choose a formula by the position within a tile. Unrolling those positions makes every
choice at compile time, and leaves straight-line arithmetic on vectors.

    parallel for tile, vector of channels:
      each stage in turn:  unrolled for position:  vector for channel

With a product between two transforms, a task takes a strip of tiles through all three.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from kilnc.base import dims
from kilnc.base.dims import Dim, Variable
from kilnc.compiler import costs
from kilnc.compiler.schedule.nest import Loop, Stage
from kilnc.compiler.schedule.sketches.accesses import in_storage_order, index_uses
from kilnc.compiler.schedule.sketches.builder import ScheduleBuilder, loop_of
from kilnc.compiler.schedule.sketches.contraction.loop_nest import sketch_contraction
from kilnc.compiler.schedule.sketches.units import Unit

_MAX_TILE = 8  # Positions along one axis.


def sketch_transform(builder: ScheduleBuilder, units: list[Unit]) -> bool:
    """Matches a kernel in which one stage of this kind is the output, or feeds it."""
    match [unit.sums is not None for unit in units]:
        case [False]:
            return _sketch_one_stage(builder, units[0].result)
        case [False, False] if transform := _match(builder, *units):
            builder.parallelize(transform.output, _nest_tiles(builder, transform))
            return True
        case [False, False, True, False, False]:
            return _sketch_strips(builder, units)
    return False


@dataclass(frozen=True)
class _Transform:
    """Along both axes of a tile: first `inner` along one, and then `output` along the other."""

    inner: Stage
    output: Stage
    channels: Variable  # Of `inner`.
    periods: dict[Variable, int]


def _match(builder: ScheduleBuilder, first: Unit, second: Unit) -> _Transform | None:
    inner, output, positions = first.result, second.result, _positions(first.result)
    if builder.nest.is_output(inner) or not positions or not output.loops:
        return None
    if builder.nest.consumers(inner) != [output]:
        return None
    column = in_storage_order(builder, output, output.loops)[-1]
    periods, load = _periods(inner, output, positions), output.loads(inner.tensor)[0]
    along = [
        at
        for at, index in zip(inner.axes, load.indices, strict=True)
        if dims.stride(index, column.axis) != 0
    ]
    if column.axis in periods or len(along) != 1 or along[0] in positions:
        return None
    return _Transform(inner, output, along[0], periods)


def _nest_tiles(builder: ScheduleBuilder, transform: _Transform) -> list[Loop]:
    """Returns the loops over tiles, which are outermost."""
    inner, output, periods = transform.inner, transform.output, transform.periods
    *outer, column = in_storage_order(builder, output, output.loops)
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
    builder.compute_at(inner, vectors)
    # Column by column, since a column of this stage is made from one column of its input.
    positions = _positions(inner)
    own_unrolled = [loop for loop in reversed(inner.loops) if loop.axis in positions]
    own_lanes = [loop for loop in inner.loops if loop.axis is transform.channels]
    others = [loop for loop in inner.loops if loop not in own_unrolled + own_lanes]
    builder.reorder(inner, others + own_unrolled + own_lanes)
    chosen_by = {atom for index in index_uses(output) for atom in dims.atoms(index)}
    choosing = [loop for loop in unrolled if loop.axis in chosen_by]  # The others only index.
    for stage, loops, vector in ((output, choosing, [lanes]), (inner, own_unrolled, own_lanes)):
        for loop in loops:
            builder.unroll(stage, loop)
        for loop in vector:
            builder.vectorize(stage, loop)
    return tiles


def _sketch_strips(builder: ScheduleBuilder, units: list[Unit]) -> bool:
    """A transform, a product at each point, and a transform back, for a few tiles of one row."""
    forward, back, product = _match(builder, *units[:2]), _match(builder, *units[3:]), units[2]
    if not (forward and back and len(product.result.axes) == len(forward.output.axes) > 3):
        return False
    output, (*_, across, _) = back.output, product.result.axes
    *outer, last = _nest_tiles(builder, back)
    tiles = builder.estimate(across.extent)

    def cost(count: int) -> float:
        """Each strip reads all the weights, and a long one overflows the L2 cache."""
        return math.ceil(tiles / count) + count / costs.USUAL_STRIP_TILES

    count = builder.choose(f"{output.name}.strip", costs.STRIP_TILES, cost)
    strip, _ = builder.split(output, last, count, "strip")
    builder.parallelize(output, [*outer, strip])
    builder.compute_at(product.result, strip)
    builder.compute_at(forward.output, strip)
    _nest_tiles(builder, forward)
    others = product.result.axes[2:-2]
    product.outer = [loop for loop in product.result.loops if loop.axis in others]
    product.tile_extents = dict.fromkeys(others, 1) | {across: count}
    builder.reorder(product.result, product.outer + product.own_loops())
    product.streamed_by = loop_of(product.result, product.result.axes[1])
    return sketch_contraction(builder, product)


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
