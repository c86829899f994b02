"""Elementwise kernels that read in one order and write in another: transposes and reorders.

The work goes in blocks that fit the L1 cache, and are long runs of memory on both sides. Lanes run
along the result. A source that runs another way is first transposed into a buffer, square by square
in registers. In simple cases the squares go straight into the result.

    parallel for block:
      for square:  unrolled for row:  vector for column:  turned[row, column] = source[column, row]
      for the rest:  unrolled for part:  vector for column:  result[..., column, part] = ...

The parts are a last axis of two to four elements, which are interleaved as they are stored.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from kilnc import te
from kilnc.base import dims
from kilnc.base.dims import Dim, Variable
from kilnc.base.target import CACHE_LINE
from kilnc.compiler import costs
from kilnc.compiler.schedule.nest import Loop, Stage
from kilnc.compiler.schedule.sketches.accesses import (
    are_contiguous,
    in_storage_order,
    index_uses,
    merge_contiguous,
)
from kilnc.compiler.schedule.sketches.builder import ScheduleBuilder, loop_of
from kilnc.compiler.schedule.sketches.elementwise import stream_if_large
from kilnc.compiler.schedule.sketches.units import Unit
from kilnc.ir.loops.ir import MAX_INTERLEAVED

_MAX_PROBE = 64  # Steps along a loop that are examined. No blocked layout has longer blocks.

Block = dict[Loop, int]  # A cache block's extent along each loop.


@dataclass
class _Access:
    """How one tensor's memory is walked. With blocked layouts that changes along an axis."""

    builder: ScheduleBuilder
    offset: Dim
    element_bytes: int
    _distances: dict[tuple[Variable, int], int] = field(default_factory=dict)

    @staticmethod
    def of(builder: ScheduleBuilder, source: te.Source, indices: dims.Shape) -> _Access:
        return _Access(builder, builder.nest.layout(source).offset(indices), source.dtype.bytes)

    def distance(self, loop: Loop, steps: int) -> int:
        """In bytes, from the first element to the one so many steps along."""
        if (loop.axis, steps) not in self._distances:
            start = {atom: 0 for atom in dims.atoms(self.offset) if isinstance(atom, Variable)}
            here, there = (
                dims.substitute(self.offset, start | {loop.axis: at}) for at in (0, steps)
            )
            squared = 0 if here == there else self.builder.estimate((there - here) * (there - here))
            self._distances[loop.axis, steps] = math.isqrt(squared) * self.element_bytes
        return self._distances[loop.axis, steps]

    def even_run(self, loop: Loop) -> tuple[int, int]:
        """How many lanes one load can take along `loop`, and their stride. Zeros for a gather."""
        count = self.builder.target.lanes
        while count >= 2:
            stride = dims.stride(self.offset, loop.axis)
            if stride is None:
                tile = Variable("tile", dims.ceil_div(loop.axis.extent, count))
                lane = Variable("lane", count)
                tiled = dims.substitute(self.offset, {loop.axis: tile.dim * count + lane.dim})
                stride = dims.stride(tiled, lane)
            if stride is not None:
                is_near = dims.is_within(stride, MAX_INTERLEAVED + 1)
                return (count, dims.typical(stride)) if is_near else (0, 0)
            count //= 2
        return 0, 0

    def is_in_order(self, loops: list[Loop]) -> bool:
        distances = []
        for loop in reversed(loops):
            longest = min(self.builder.estimate(loop.axis.extent) - 1, _MAX_PROBE)
            distances += [self.distance(loop, 1 << shift) for shift in range(longest.bit_length())]
        distances = [distance for distance in distances if distance]
        return distances == sorted(distances)


@dataclass(frozen=True)
class _Transposed:
    """A load that runs along `rows`, outermost first, of which a square takes `height`."""

    load: te.Load
    rows: list[Loop]
    height: int


def sketch_transpose(builder: ScheduleBuilder, unit: Unit) -> bool:
    """Matches a unit that reads against the order of its result, or that interleaves parts."""
    stage = unit.result
    loops = in_storage_order(builder, stage, unit.own_loops())
    if unit.sums or not unit.is_root or not loops:
        return False
    assumed = builder.assumed
    builder.expect_batches(stage.tensor.shape)
    if not _is_transpose(builder, stage, loops):
        builder.assumed = assumed
        return False
    builder.reorder(stage, loops)
    if builder.nest.is_output(stage):
        loops = merge_contiguous(builder, unit, loops)
    sources = _sources(builder, stage)
    result = _Access.of(builder, stage.tensor, stage.indices)
    leader = next((one for one in sources.values() if not one.is_in_order(loops)), result)
    parts = loops[-1:] if _ends_in_parts(loops) else []
    column = loops[-1 - len(parts)]
    block = _block(builder, stage, dict.fromkeys(loops, 1), [*parts, column], [result, leader])

    width, transposed = builder.target.lanes, []
    for load, access in sources.items():
        count, _ = access.even_run(column)
        if count >= costs.MIN_TRANSPOSE_LANES:
            width = min(width, count)
        elif rows := _rows(access, block, column):
            transposed.append(_Transposed(load, rows, access.even_run(rows[-1])[0]))
    direct = transposed[0] if not parts and _may_store_squares(builder, stage, transposed) else None
    copies = (
        []
        if direct
        else [builder.cache_read(stage, transpose.load, "turned") for transpose in transposed]
    )

    in_long_runs = _writes_long_runs(result, block, column, direct)
    tasks = _split_blocks(builder, stage, block, leader)
    inner = [loop_of(stage, loop.axis) for loop in loops if block[loop] > 1 and loop not in parts]
    inner[-1], lanes = builder.split(stage, inner[-1], width, "tile")
    unrolled = parts
    if direct:
        inner.remove(row := loop_of(stage, direct.rows[0].axis))
        squares, row = builder.split(stage, row, direct.height, "tile")
        inner.insert(-1, squares)
        unrolled = [row]
    builder.reorder(stage, [*tasks, *inner, *unrolled, lanes])
    work = builder.volume(stage.axes) * (1 + te.cost(stage.value))
    if builder.definition.sizes or work >= costs.MIN_PARALLEL_WORK:
        builder.parallelize(stage, tasks)
    for loop in unrolled:
        builder.unroll(stage, loop)
    builder.vectorize(stage, lanes)
    stream_if_large(builder, stage, in_long_runs)
    for copy, transpose in zip(copies, transposed, strict=False):
        _nest_squares(builder, copy, transpose, column)
        builder.compute_at(copy, tasks[-1] if tasks else None)
    return True


def _may_store_squares(
    builder: ScheduleBuilder, stage: Stage, transposed: list[_Transposed]
) -> bool:
    """Whether to skip the buffer, which repeats the whole expression for each row of a square."""
    if not transposed or any(transpose.rows != transposed[0].rows[:1] for transpose in transposed):
        return False
    is_small = not builder.definition.sizes and not te.guarded_loads(stage.value)
    return (is_small or isinstance(stage.value, te.Load)) and builder.decide(
        f"{stage.name}.direct", te.cost(stage.value) <= costs.MAX_DIRECT_TRANSPOSE_BODY
    )


def _writes_long_runs(
    result: _Access, block: Block, column: Loop, direct: _Transposed | None
) -> bool:
    """Whether stores follow one another through memory, whatever the sizes."""
    lanes = result.builder.target.lanes
    if direct and result.distance(direct.rows[0], 1) > lanes * result.element_bytes:
        return False
    gaps = (result.distance(loop, size) for loop, size in block.items() if size != loop.axis.extent)
    return (
        isinstance(column.axis.extent, int)
        and min(gaps, default=0) >= costs.LONG_RUN_LINES * CACHE_LINE
    )


def _split_blocks(
    builder: ScheduleBuilder, stage: Stage, block: Block, source: _Access
) -> list[Loop]:
    """The loops over blocks. They follow the source, so that the hardware prefetches it."""
    outer = [loop for loop, size in block.items() if size != loop.axis.extent]
    if not builder.decide(f"{stage.name}.result_order", False):
        outer.sort(key=lambda loop: -source.distance(loop, block[loop]))
    return [
        loop if block[loop] == 1 else builder.split(stage, loop, block[loop], "block")[0]
        for loop in outer
    ]


def _sources(builder: ScheduleBuilder, stage: Stage) -> dict[te.Load, _Access]:
    """The loads, largest first. None, if an index is read from data."""
    loads = [] if te.checks_indices(stage.value) else list(stage.value.loads)
    loads.sort(key=lambda load: -builder.volume(axis for axis in stage.axes if axis in load.atoms))
    return {load: _Access.of(builder, load.source, load.indices) for load in loads}


def _is_transpose(builder: ScheduleBuilder, stage: Stage, loops: list[Loop]) -> bool:
    def is_short_run(access: _Access) -> bool:
        return costs.MIN_TRANSPOSE_LANES <= access.even_run(loops[-1])[0] < builder.target.lanes

    sources = list(_sources(builder, stage).values())
    if _ends_in_parts(loops):
        offsets = [access.offset for access in sources] + index_uses(stage)
        if not are_contiguous(loops[-2].axis, loops[-1].axis, offsets):
            return True
    return any(not access.is_in_order(loops) or is_short_run(access) for access in sources)


def _ends_in_parts(loops: list[Loop]) -> bool:
    return len(loops) > 1 and loops[-1].axis.extent in range(2, MAX_INTERLEAVED + 1)


def _block(
    builder: ScheduleBuilder, stage: Stage, block: Block, vector: list[Loop], sides: list[_Access]
) -> Block:
    """Grows `block` by doubling, along whichever side has the shorter runs of memory."""

    def grow(loop: Loop, size: int) -> None:
        extent = loop.axis.extent
        block[loop] = extent if isinstance(extent, int) and 2 * extent <= 3 * size else size

    for loop in vector:
        grow(loop, builder.target.lanes)
    widest = max(side.element_bytes for side in sides)
    # Larger blocks read from more places at once than the hardware can prefetch.
    room = builder.choose(f"{stage.name}.block", costs.TRANSPOSE_BLOCK_BYTES, lambda size: size)
    while (size := math.prod(block.values()) * widest * 3 // 2) <= 4 * room:
        gaps = [
            (distance, number)
            for number, (loop, count) in enumerate(block.items())
            for side in sides
            if count != loop.axis.extent and (distance := side.distance(loop, count))
        ]
        if not gaps or (size > room and min(gaps)[0] >= 2 * CACHE_LINE):
            break
        loop = list(block)[min(gaps)[1]]
        grow(loop, 2 * block[loop])
    return block


def _rows(access: _Access, block: Block, column: Loop) -> list[Loop]:
    """The loops along which the source runs, outermost first; none if that is too short to pay."""

    def run_from(loop: Loop) -> list[Loop]:
        rows = [loop]
        while block[rows[0]] == rows[0].axis.extent:
            further = (
                x
                for x in others
                if x not in rows and are_contiguous(x.axis, rows[0].axis, [access.offset])
            )
            if (following := next(further, None)) is None:
                break
            rows.insert(0, following)
        return rows

    def lanes(rows: list[Loop]) -> tuple[int, int]:
        count, stride = access.even_run(rows[-1])
        return min(count, math.prod(block[loop] for loop in rows)) * bool(stride), -stride

    others = [loop for loop, size in block.items() if loop is not column and size > 1]
    best = max(map(run_from, others), key=lanes, default=[])
    return best if best and lanes(best)[0] >= costs.MIN_TRANSPOSE_LANES else []


def _nest_squares(
    builder: ScheduleBuilder, copy: Stage, transpose: _Transposed, column: Loop
) -> None:
    """The copy's axes have the names of its reader's."""
    row = builder.fuse(copy, [copy.loop(loop.axis.name) for loop in transpose.rows])
    columns, lanes = builder.split(copy, copy.loop(column.axis.name), builder.target.lanes, "tile")
    squares, row = builder.split(copy, row, transpose.height, "tile")
    square = [columns, squares, row, lanes]
    builder.reorder(copy, [*(loop for loop in copy.loops if loop not in square), *square])
    builder.unroll(copy, row)
    builder.vectorize(copy, lanes)
