"""Contractions on a GPU: GEMM, and convolution as an implicit GEMM.

    block for batch, tile of rows, tile of columns:
      pipelined for tile of terms:
        copy a tile of each operand to shared memory, with zeros beyond its edges
        thread for warp:  for term:  unrolled for patch:  thread for lane:  sums += left * right
      thread for warp:  unrolled for patch:  thread for lane:  result = epilogue(sums)

The sums and the result have the same thread mapping, so the sums stay in registers. With tensor
cores, a patch is one instruction.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

from kilnc import te
from kilnc.base import dims
from kilnc.base.dims import Variable
from kilnc.compiler import costs
from kilnc.compiler.schedule import steps
from kilnc.compiler.schedule.nest import Loop, Stage
from kilnc.compiler.schedule.sketches.accesses import distance, in_storage_order
from kilnc.compiler.schedule.sketches.builder import ScheduleBuilder, loop_of
from kilnc.compiler.schedule.sketches.gpu import tiling
from kilnc.compiler.schedule.sketches.gpu.thread_mapping import (
    bind,
    lay_out_constants,
    map_to_threads,
    vector_width,
)
from kilnc.compiler.schedule.sketches.gpu.tiling import GemmShape, Staging, Tile
from kilnc.compiler.schedule.sketches.units import Unit
from kilnc.ir.layout import Tag


@dataclass(frozen=True)
class Gemm:
    """The result's loops, by which operands vary with them."""

    sums: Stage
    batch: list[Loop]
    rows: list[Loop]
    columns: list[Loop]


@dataclass(frozen=True)
class BlockBudget:
    """The resources left to a GEMM in a block that runs other stages too."""

    rows: int
    threads: int
    room: int  # Bytes of shared memory.
    operands: Collection[Stage]  # Stages to compute while copying them to shared memory.
    depth_block: int = 0  # If its terms must come in blocks, how many each has.


def match_gemm(
    builder: ScheduleBuilder, unit: Unit, batch: Collection[Variable] = ()
) -> Gemm | None:
    """The axes in `batch` count as batch axes, even if one operand is the same along them."""
    sums = unit.sums
    if sums is None or (pair := sums.factors) is None:
        return None
    loops = in_storage_order(builder, unit.result, unit.own_loops())
    free = [loop for loop in loops if loop.axis not in batch]
    own = (
        [loop for loop in free if unit.sums_axis(loop.axis) in one.atoms - other.atoms]
        for one, other in (pair, pair[::-1])
    )
    sides = sorted(filter(None, own), key=lambda side: loops.index(side[-1]))
    if len(sides) < 2 or any(load.atoms.isdisjoint(sums.reduce_axes) for load in pair):
        return None
    rows, columns = sides
    lengths = (dims.product(x.extent for x in sums.reduce_axes), _length(rows), _length(columns))
    if any(dims.limits(length)[1] < costs.GPU_MIN_GEMM_SIDE for length in lengths):
        return None
    return Gemm(sums, [loop for loop in loops if loop not in rows + columns], rows, columns)


def _length(loops: list[Loop]) -> dims.Dim:
    return dims.product(loop.axis.extent for loop in loops)


def sketch_gemm(builder: ScheduleBuilder, unit: Unit, budget: BlockBudget | None = None) -> bool:
    gemm = match_gemm(
        builder, unit, [axis for axis, count in unit.tile_extents.items() if count == 1]
    )
    if gemm is None:
        return False
    if unit.is_root:
        builder.expect_many(_length(gemm.rows))
    shape, sums = _gemm_shape(builder, unit, gemm), gemm.sums
    tile, staging = _choose(builder, unit, sums, shape, budget)
    term = _fuse_terms(builder, unit, gemm, shape)
    row, column = unit.fuse(builder, gemm.rows), unit.fuse(builder, gemm.columns)
    own_row, own_column = (loop_of(sums, unit.sums_axis(loop.axis)) for loop in (row, column))
    sizes = {own_row: tile.rows, own_column: tile.columns, term: staging.terms}
    copies = [
        # Without tensor cores, a thread reads several neighbouring columns at once.
        _stage_operand(builder, sums, {x: sizes[x] for x in (line, term)}, budget, lines_innermost)
        for line, lines_innermost in ((own_row, False), (own_column, not shape.dot))
    ]
    for loop, size in sizes.items():
        builder.do(steps.Pad(sums.name, loop.name, size))

    patches = _nest_result(builder, unit, gemm.batch, (row, column), shape, tile)
    builder.compute_at(sums, patches)
    step = _nest_sums(builder, sums, (own_row, own_column, term), shape, tile, staging)
    if budget and budget.depth_block:
        steps_each = budget.depth_block // staging.terms
        unit.depth_block, step = builder.split(sums, step, steps_each, "block")
        builder.reorder(sums, sorted(sums.loops, key=lambda loop: loop is not unit.depth_block))
    for copy in copies:
        builder.compute_at(copy.stage, step)
        for loop in map_to_threads(
            builder, copy.stage, copy.extents, tile.threads, copy.width
        ).serial:
            builder.unroll(copy.stage, loop)
    builder.do(steps.Pipeline(sums.name, step.name, staging.copies))
    return True


def _gemm_shape(builder: ScheduleBuilder, unit: Unit, gemm: Gemm) -> GemmShape:
    assert gemm.sums.factors is not None
    (left, right), dtype = (load.dtype for load in gemm.sums.factors), gemm.sums.tensor.dtype
    groups = gemm.batch, gemm.rows, gemm.columns
    batch, rows, columns = (math.prod(unit.extent(builder, x.axis) for x in one) for one in groups)
    depth = builder.volume(gemm.sums.reduce_axes)
    dot = builder.target.dot(left, right, dtype, matrix=True)
    is_long = dims.limits(dims.product(x.extent for x in gemm.sums.reduce_axes))[1]
    dot = dot if is_long >= costs.GPU_MIN_TENSOR_CORE_DEPTH else None
    sizes, is_short = (max(left.bytes, right.bytes), dtype.bytes), len(unit.result.value.loads) == 1
    is_short = is_short and unit.is_root and te.cost(unit.result.value) <= costs.GPU_SHORT_EPILOGUE
    return GemmShape(batch, rows, columns, depth, *sizes, dot, is_short)


def _choose(
    builder: ScheduleBuilder, unit: Unit, sums: Stage, shape: GemmShape, budget: BlockBudget | None
) -> tuple[Tile, Staging]:
    """Every option is within the limits of a launch."""
    gpu = builder.target.gpu
    assert gpu is not None
    room = budget.room if budget else gpu.shared_bytes
    cycles = {
        tile: {x: tiling.cycles(shape, tile, x, gpu) for x in tiling.stagings(shape, tile, room)}
        for tile in tiling.tiles(shape)
        if not budget or (tile.rows, tile.threads) == (budget.rows, budget.threads)
    }
    fitting = [x for x, own in cycles.items() if own and unit.column_block % x.columns == 0]
    if budget and budget.depth_block:  # Each tile of columns would make the scores again.
        wanted = min(shape.columns, max(tile.columns for tile in fitting))
        fitting = [tile for tile in fitting if tile.columns >= wanted]
    tile = builder.choose(f"{sums.name}.tile", fitting, lambda tile: min(cycles[tile].values()))
    return tile, builder.choose(
        f"{sums.name}.staging", list(cycles[tile]), cycles[tile].__getitem__
    )


def _fuse_terms(builder: ScheduleBuilder, unit: Unit, gemm: Gemm, shape: GemmShape) -> Loop:
    """Fuses the terms in the order of the activations. Weights are laid out to match."""
    sums, constants = gemm.sums, builder.definition.constants
    loads = [load for load in sums.value.loads if load.source.name not in constants]
    offsets = builder.nest.offsets(loads[:1])
    summed = sums.reduce_loops
    summed.sort(key=lambda loop: -distance(builder, offsets, loop.axis))
    batch, rows, columns = (
        [unit.sums_axis(loop.axis) for loop in one] for one in (gemm.batch, gemm.rows, gemm.columns)
    )
    terms = [loop.axis for loop in summed]
    inner = [*columns, *terms] if shape.dot else [*terms, *columns]
    lay_out_constants(builder, sums, [*batch, *rows, *inner])
    return builder.fuse(sums, summed)


@dataclass(frozen=True)
class _Copy:
    stage: Stage
    extents: dict[Loop, int]  # The last is the one that its source runs along.
    width: int


def _stage_operand(
    builder: ScheduleBuilder,
    sums: Stage,
    sizes: dict[Loop, int],
    budget: BlockBudget | None,
    lines_innermost: bool,
) -> _Copy:
    """Copies a tile to shared memory, in its source's order unless `lines_innermost`."""
    nest, line = builder.nest, next(iter(sizes)).axis
    (load,) = (load for load in sums.factors or () if line in load.atoms)
    copy, source = builder.cache_read(sums, load, "tile"), nest.producer(load.source)
    if budget and source and source in budget.operands:
        builder.do(steps.Inline(source.name))
    own = {copy.loop(loop.name): size for loop, size in sizes.items()}
    lines, terms = own
    offsets = nest.offsets(copy.value.loads)
    most = builder.target.vector_bytes // max(one.dtype.bytes for one in (load, *copy.value.loads))
    widths = {loop: vector_width(loop.axis, offsets, [], min(most, own[loop])) for loop in own}
    along_lines = _is_nearer(builder, offsets, lines.axis, terms.axis)
    order = [terms, lines] if along_lines else [lines, terms]
    stored = [terms, lines] if lines_innermost else order
    last = [copy.axes.index(loop.axis) for loop in stored]
    for loop, size in own.items():
        builder.do(steps.Pad(copy.name, loop.name, size))
    tag = Tag((*(at for at in range(len(copy.axes)) if at not in last), *last))
    builder.do(steps.StoreAs(copy.name, str(tag)))
    builder.reorder(copy, [*(loop for loop in copy.loops if loop not in own), *order])
    return _Copy(copy, {x: own[x] for x in order}, widths[order[-1]] if stored == order else 1)


def _is_nearer(
    builder: ScheduleBuilder, offsets: list[dims.Dim], one: Variable, other: Variable
) -> bool:
    """Whether `one` has the shorter stride, at its first step: a fused axis moves unevenly."""

    def first_step(axis: Variable) -> int:
        loops = {x for offset in offsets for x in dims.atoms(offset) if isinstance(x, Variable)}
        start, then = ({**dict.fromkeys(loops, 0), axis: at} for at in (0, 1))
        moves = (dims.substitute(x, then) - dims.substitute(x, start) for x in offsets)  # type: ignore[arg-type]
        return max((builder.estimate(x * x) for x in moves if not dims.varies(x)), default=0)

    return first_step(one) < first_step(other)


@dataclass(frozen=True)
class _Levels:
    """One axis of a block's tile."""

    tile: Loop
    warp: Loop
    patch: Loop
    lane: Loop


def _split_tile(
    builder: ScheduleBuilder, stage: Stage, loops: tuple[Loop, Loop], shape: GemmShape, tile: Tile
) -> tuple[_Levels, _Levels, Loop]:
    """The rows, the columns, and last a thread's neighbouring columns."""
    down, across, run = shape.lanes

    def levels(loop: Loop, whole: int, warp: int, patch: int) -> _Levels:
        tiles, loop = builder.split(stage, loop, whole, "tile")
        warps, loop = builder.split(stage, loop, warp, "warp")
        return _Levels(tiles, warps, *builder.split(stage, loop, patch, "patch"))

    rows = levels(loops[0], tile.rows, tile.warp_rows, down)
    columns = levels(loops[1], tile.columns, tile.warp_columns, across * run)
    lane, neighbours = builder.split(stage, columns.lane, run, "lane")
    bind(builder, stage, [rows.warp, columns.warp, rows.lane, lane], "thread")
    builder.vectorize(stage, neighbours)
    return rows, _Levels(columns.tile, columns.warp, columns.patch, lane), neighbours


def _nest_result(
    builder: ScheduleBuilder,
    unit: Unit,
    batch: list[Loop],
    loops: tuple[Loop, Loop],
    shape: GemmShape,
    tile: Tile,
) -> Loop:
    """Returns the innermost loop over tiles."""
    stage = unit.result
    rows, columns, neighbours = _split_tile(builder, stage, loops, shape, tile)
    outer, patches = [*batch, rows.tile, columns.tile], [rows.patch, columns.patch]
    inner = [rows.warp, columns.warp, *patches, rows.lane, columns.lane, neighbours]
    builder.reorder(stage, outer + inner)
    if unit.is_root:
        bind(builder, stage, outer, "block")
    for loop in patches:
        builder.unroll(stage, loop)
    return columns.tile


def _nest_sums(
    builder: ScheduleBuilder,
    sums: Stage,
    loops: tuple[Loop, Loop, Loop],
    shape: GemmShape,
    tile: Tile,
    staging: Staging,
) -> Loop:
    """Returns the loop over tiles of terms."""
    batch = [loop for loop in sums.loops if loop not in loops]
    rows, columns, neighbours = _split_tile(builder, sums, loops[:2], shape, tile)
    step, term = builder.split(sums, loops[2], staging.terms, "tile")
    group, term = builder.split(sums, term, shape.min_depth, "group")
    if shape.dot:
        patch, half = builder.split(sums, rows.patch, 2, "pair")
        middle = [group, patch, columns.patch, term, half]
    else:
        middle = [group, term, rows.patch, columns.patch]
    outer = [*batch, rows.tile, columns.tile, step, rows.warp, columns.warp]
    builder.reorder(sums, [*outer, *middle, rows.lane, columns.lane, neighbours])
    for loop in middle if shape.dot else middle[1:]:
        builder.unroll(sums, loop)
    if shape.dot:
        builder.do(steps.Tensorize(sums.name, term.name))
    return step
