"""Building a contraction's loop nest: cache blocks, around a microkernel, around its epilogue."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from kilnc import te
from kilnc.base import dims
from kilnc.base.target import WORD
from kilnc.compiler import costs
from kilnc.compiler.schedule import steps
from kilnc.compiler.schedule.nest import Loop, Stage
from kilnc.compiler.schedule.sketches.accesses import are_contiguous, merge_reduce_loops
from kilnc.compiler.schedule.sketches.builder import ScheduleBuilder, SpecialCase, loop_of
from kilnc.compiler.schedule.sketches.contraction.blocking import (
    Blocking,
    blocking_cycles,
    blockings,
)
from kilnc.compiler.schedule.sketches.contraction.depth_blocks import is_deep, nest_depth_blocks
from kilnc.compiler.schedule.sketches.contraction.few_columns import (
    has_few_columns,
    nest_few_columns,
)
from kilnc.compiler.schedule.sketches.contraction.gemm import Gemm, match_gemm
from kilnc.compiler.schedule.sketches.contraction.microkernel import (
    GemmShape,
    RegisterTile,
    cheapest_tile,
    register_tiles,
    tile_cycles,
)
from kilnc.compiler.schedule.sketches.contraction.packing import (
    pack_panels,
    pack_rows,
    store_along_input,
    supply_panels,
)
from kilnc.compiler.schedule.sketches.contraction.register_tile import nest_register_tile
from kilnc.compiler.schedule.sketches.units import Unit


def sketch_contraction(builder: ScheduleBuilder, unit: Unit) -> bool:
    gemm = match_gemm(builder, unit)
    if gemm is None:
        if unit.is_root and unit.sums and unit.sums.factors:
            builder.expect_batches(axis.extent for axis in unit.sums.reduce_axes)
            store_along_input(builder, unit.sums)
        return False
    if has_few_columns(gemm):
        builder.expect_many(dims.product(loop.axis.extent for loop in gemm.rows))
        gemm.order_reduction()
        nest_few_columns(gemm)
        return True
    if unit.is_root:
        builder.expect_batches(axis.extent for axis in (gemm.column.axis, *gemm.sums.reduce_axes))
        builder.expect_many(dims.product(loop.axis.extent for loop in gemm.rows))
        pack_rows(gemm)
    if tag := gemm.stored_panels:
        builder.packed[gemm.panel_operand.source.name] = tag
    gemm.order_reduction()
    row = _fuse_rows(gemm)
    shape = gemm.shape([row] if row else [])
    tile = _register_tile(gemm, shape)
    panel = pack_panels(gemm, tile)
    if row and (unit.depth_block or is_deep(gemm, shape, tile)):
        nest_depth_blocks(gemm, row, shape, tile, panel)
    else:
        _nest_loops(gemm, row, shape, tile, panel)
    return True


def _fuse_rows(gemm: Gemm) -> Loop | None:
    """Fuse the innermost row axes into the one that tiles run along; the others become batch.

    Long runs leave few partial tiles, but fusing axes that are not contiguous costs a division
    for each row's address.
    """
    builder, rows = gemm.builder, gemm.rows
    if not rows:
        return None
    offsets = gemm.unit.offsets(builder.nest)

    def cost(count: int) -> float:
        run = rows[-count:]
        shape = gemm.shape(run)
        uneven = sum(
            not are_contiguous(outer.axis, inner.axis, [offset])
            for outer, inner in itertools.pairwise(run)
            for offset in offsets
        )
        best = cheapest_tile(shape, builder.target)
        panels = shape.columns / (best.vectors * builder.target.lanes)
        divisions = uneven * costs.DIVISION_CYCLES * shape.rows * panels
        # Short runs also mean that the panels are streamed again for every one of them.
        restreamed = shape.depth * shape.columns / costs.RESTREAMED_PER_CYCLE * shape.broadcast
        penalty = 1 if shape.broadcast or not uneven else costs.UNSHARED_LOADS_FACTOR
        cycles = tile_cycles(shape, best, builder.target) * shape.depth
        return shape.batch * (cycles * penalty + divisions + restreamed)

    whole_axes = not gemm.unit.outer and gemm.unit.result.site is None
    counts = list(range(len(rows) if whole_axes else 1, 0, -1))
    if gemm.matrix:  # AMX loads only evenly spaced rows.
        counts = [count for count in counts if _have_uniform_stride(gemm, rows[-count:])]
    count = builder.choose(f"{gemm.sums.name}.row_axes", counts, cost)
    row = gemm.unit.fuse(builder, rows[-count:])
    gemm.outer_rows = rows[:-count]
    gemm.batch += gemm.outer_rows
    gemm.rows = [row]
    return row


def _have_uniform_stride(gemm: Gemm, rows: list[Loop]) -> bool:
    load, axes = gemm.row_operand, (gemm.unit.sums_axis(loop.axis) for loop in rows)
    offsets = gemm.builder.nest.offsets([load])
    return all(are_contiguous(*pair, offsets) for pair in itertools.pairwise(axes))


def _register_tile(gemm: Gemm, shape: GemmShape) -> RegisterTile:
    builder, target = gemm.builder, gemm.builder.target
    options = register_tiles(shape, target, for_tuner=True)
    safe = set(register_tiles(shape, target))
    if packed := builder.packed.get(
        gemm.panel_operand.source.name
    ):  # By another variant, or the caller.
        _, width = packed.blocks[0]
        options = [tile for tile in options if tile in safe]
        options = [tile for tile in options if tile.vectors * target.lanes % width == 0] or options
    elif not shape.broadcast:
        safe = {tile for tile in safe if tile.vectors <= 2 and tile.leaves_spare_registers(target)}
    elif shape.rows > 1 and gemm.rows and dims.symbols([builder.pinned(gemm.rows[0].axis.extent)]):
        shape = replace(shape, rows=costs.DYNAMIC_ROWS)
    if gemm.decoder and shape.rows == 1:  # Decoding hides the latency, and one stream is fastest.
        safe = {tile for tile in safe if tile.vectors <= 2} & set(options) or safe
    options = [x for x in options if gemm.unit.column_block % (x.vectors * target.lanes) == 0]
    if builder.is_compact and not gemm.matrix:
        is_dynamic = bool(dims.symbols(loop.axis.extent for loop in gemm.rows))
        options = [x for x in options if x.rows <= costs.COMPACT_TILE_ROWS[is_dynamic]] or options
    if gemm.unit.is_root and shape.broadcast and shape.rows > 1:
        add_gemv_variant(builder, gemm.rows[0].axis.extent)
        if isinstance(columns := dims.as_atom(gemm.column.axis.extent), dims.Symbol):
            builder.special_cases.append(SpecialCase(dims.equal(columns.dim, 1), {columns.name: 1}))
        _add_shallow_variant(gemm)
    return builder.choose(
        f"{gemm.sums.name}.tile",
        options,
        lambda tile: tile_cycles(shape, tile, target) if tile in safe else math.inf,
    )


def _add_shallow_variant(gemm: Gemm) -> None:
    """With a few terms, as in the distances between points, storing the result is all the work."""
    depth = dims.as_atom(dims.product(axis.extent for axis in gemm.sums.reduce_axes))
    sides = dims.symbols(loop.axis.extent for loop in (*gemm.rows, gemm.column))
    if isinstance(depth, dims.Symbol) and depth.name.isidentifier() and depth not in sides:
        sizes = {side.name: costs.LONG_ROW for side in sides} | {depth.name: costs.SHORT_ROW}
        when = dims.at_least(costs.MAX_SHALLOW_DEPTH, depth.dim)
        when &= dims.at_least(gemm.column.axis.extent, costs.MANY_ROWS)
        if not when.never:
            gemm.builder.special_cases.append(SpecialCase(when, sizes))


def add_gemv_variant(builder: ScheduleBuilder, rows: dims.Dim) -> None:
    """Asks for a GEMV variant, unless `rows` is a spatial extent, which is rarely 1."""
    symbols = _counted(rows)
    if 0 < len(symbols) <= 2:
        ones = {symbol.name: 1 for symbol in symbols}
        builder.special_cases.append(SpecialCase(dims.at_least(1, rows), ones))


def _counted(size: dims.Dim) -> set[dims.Symbol]:
    """The dynamic dimensions whose product `size` is, seen through broadcasts. Otherwise none."""

    def of_factor(atom: dims.Atom) -> set[dims.Symbol]:
        if isinstance(atom, dims.Broadcast):
            return _counted(atom.left) or _counted(atom.right)
        return {atom} if isinstance(atom, dims.Symbol) else set()

    match list(dims.terms(size).items()):
        case [(monomial, 1)] if all(factors := list(map(of_factor, monomial))):
            return set().union(*factors)
    return set()


def _nest_loops(
    gemm: Gemm, row: Loop | None, shape: GemmShape, tile: RegisterTile, packer: Stage | None
) -> None:
    builder, unit, sums, result = gemm.builder, gemm.unit, gemm.sums, gemm.unit.result
    width = tile.vectors * builder.target.lanes
    panel, lanes = builder.split(result, gemm.column, width, "panel")
    row_tile, row_in_tile = builder.split(result, row, tile.rows, "tile") if row else (None, None)
    tasks: list[Loop] = []
    serial = [*gemm.batch, panel, *([row_tile] if row_tile else [])]
    work = shape.batch * shape.rows * shape.columns * shape.depth
    if unit.is_root and (work >= costs.MIN_PARALLEL_WORK or builder.definition.sizes):
        blocking = _blocking(gemm, shape, tile, packer is not None)
        tasks, serial = list(gemm.batch), []
        if row_tile:
            block, row_tile = builder.split(result, row_tile, blocking.rows // tile.rows, "block")
            # A depthwise kernel goes down a strip of the image, whose lines share their input.
            at = len(tasks) - bool(gemm.outer_rows and not shape.broadcast)
            tasks, serial = [*tasks[:at], block, *tasks[at:]], [row_tile]
        if blocking.rows_outside:
            block, panel = builder.split(result, panel, blocking.columns // width, "block")
            tasks, serial = [*tasks, block], [*serial, panel]
        elif _panels_go_first(gemm, shape):
            late = [loop for loop in tasks if loop not in gemm.batch or loop in gemm.outer_rows]
            tasks, serial = [*(loop for loop in tasks if loop not in late), panel], late + serial
        else:
            tasks.append(panel)
    builder.reorder(result, [*tasks, *serial, *([row_in_tile] if row_in_tile else []), lanes])
    builder.parallelize(result, tasks)
    builder.vectorize(result, lanes)
    is_short = te.cost(result.value) <= costs.MAX_UNROLLED_EPILOGUE
    if (
        row_in_tile
        and not gemm.matrix
        and builder.may_expand(f"{result.name}.unroll_rows", is_short)
    ):
        builder.unroll(result, row_in_tile)
    builder.compute_at(sums, (tasks + serial)[-1])
    if unit.is_root and row_in_tile and shape.broadcast:
        _prefetch_epilogue(gemm, (tasks + serial)[-1], shape)
    elif tasks and row_tile and serial == [row_tile, panel] and _is_worth_prefetching(gemm, shape):
        builder.do(steps.Prefetch(result.name, panel.name, result.name, result.name, row_tile.name))
    own = [loop_of(sums, unit.sums_axis(loop.axis)) for loop in (row_in_tile, lanes) if loop]
    summed = merge_reduce_loops(builder, sums, gemm.terms, builder.nest.offsets(sums.value.loads))
    innermost = nest_register_tile(
        gemm, [x for x in sums.kept_loops if x not in own], summed, own, tile
    )
    is_reused = row_tile in serial and panel in tasks and shape.rows > tile.rows
    site = tasks[-1] if packer and tasks and serial[:1] == [row_tile] != serial else panel
    supply_panels(gemm, packer, site, innermost, is_reused and shape.broadcast)


def _panels_go_first(gemm: Gemm, shape: GemmShape) -> bool:
    """With AMX, whether each short run of rows would otherwise stream all weights from memory."""
    exceeds_level2 = WORD * shape.depth * shape.columns > gemm.builder.target.level2_bytes / 2
    possible = gemm.matrix and gemm.outer_rows
    return bool(possible) and gemm.builder.decide(f"{gemm.sums.name}.panels_first", exceeds_level2)


def _is_worth_prefetching(gemm: Gemm, shape: GemmShape) -> bool:
    builder, result = gemm.builder, gemm.unit.result
    size = shape.batch * shape.rows * shape.columns * result.tensor.dtype.bytes
    is_large = size > builder.target.level2_bytes / 2
    return builder.nest.is_output(result) and builder.may_expand(
        f"{result.name}.prefetch", is_large
    )


def _prefetch_epilogue(gemm: Gemm, tile: Loop, shape: GemmShape) -> None:
    """Prefetches the tile's part of the result, and of a residual, ahead of its reduction."""
    builder, result = gemm.builder, gemm.unit.result
    if not _is_worth_prefetching(gemm, shape):
        return
    axes = [loop.axis for loop in (*gemm.rows, gemm.column)]
    tiled = [load.source for load in result.value.loads if all(axis in load.atoms for axis in axes)]
    for name in dict.fromkeys(tensor.name for tensor in (*tiled, result.tensor)):
        if name in builder.nest.layouts and result.access(name) is not None:
            builder.do(steps.Prefetch(result.name, tile.name, name))


def _blocking(gemm: Gemm, shape: GemmShape, tile: RegisterTile, packs: bool) -> Blocking:
    builder, target = gemm.builder, gemm.builder.target
    source = gemm.row_operand.source
    rows = gemm.extent(gemm.batch + gemm.rows)
    source_bytes = builder.estimate(dims.product(source.shape)) * source.dtype.bytes
    row_bytes = min(shape.depth * target.lane_bytes, source_bytes / rows)
    options = blockings(shape, tile.rows, tile.vectors * target.lanes)

    def cost(blocking: Blocking) -> float:
        # Each task packs the panel that it works on.
        repacking = 1 + costs.PANEL_PACKING_ROWS * packs / min(blocking.rows, shape.rows)
        return blocking_cycles(shape, blocking, tile, target, row_bytes) * repacking

    fits = target.level1_bytes / (shape.depth * target.lane_bytes)  # Columns, once packed.
    options = [x for x in options if not (packs and x.rows_outside and x.columns > fits)]
    return builder.choose(f"{gemm.sums.name}.blocking", options, cost)
