"""The one rule for sums of products: matrix products, and convolutions of every kind.

The result's axes fall into three classes. Vector lanes run along the *column* axis. One operand,
the *panel* operand, varies with it and is the same for all *rows*; it is packed, so that a tile
reads it as one stream. The other operand is read in place. The remaining axes are the *batch*.

    parallel for batch, row block, column block:
      for panel, row tile:                       # in either order
        for reduction:
          unrolled for row:  vector for column:  sums += rows[row, k] * panel[k, column]
        for row:  vector for column:  result = epilogue(sums)
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from kilnc import dims, te
from kilnc.dims import Variable
from kilnc.layout import Tag
from kilnc.schedule import steps
from kilnc.schedule.nest import Loop, Stage
from kilnc.schedule.sketches import tiles
from kilnc.schedule.sketches.draft import Draft, SpecialCase, loop_of
from kilnc.schedule.sketches.maps import WORTH_THREADS, distance, sketch_map
from kilnc.schedule.sketches.tiles import Problem, RegisterTile
from kilnc.schedule.sketches.units import (
    Unit,
    are_contiguous,
    in_storage_order,
    merge_reduce_loops,
    operands,
)

_LONGEST_UNROLLED_WINDOW = 7
_UNROLLED_EPILOGUE_COST = 12
_ANY_ROWS = 840  # Stands for an open number: a multiple of every tile, so that it favours none.
_DIVISION_CYCLES = 3  # To find where a row starts, when rows are not evenly spaced.


@dataclass
class _Contraction:
    draft: Draft
    unit: Unit
    sums: Stage
    panel_side: int  # Which of the two operands.
    column: Loop
    rows: list[Loop]
    batch: list[Loop]

    @property
    def panel_operand(self) -> te.Load:
        return self._operands[self.panel_side]

    @property
    def row_operand(self) -> te.Load:
        return self._operands[1 - self.panel_side]

    @property
    def _operands(self) -> tuple[te.Load, te.Load]:
        pair = operands(self.sums)
        assert pair is not None
        return pair

    def extent(self, loops: list[Loop]) -> int:
        result = 1
        for loop in loops:
            result *= self.unit.extent(self.draft, loop.axis)
        return result

    def problem(self, rows: list[Loop]) -> Problem:
        others = self.batch + [loop for loop in self.rows if loop not in rows]
        column = self.unit.partner(self.column.axis)
        stride = self.draft.nest.stride(self.row_operand, column)
        depth = self.draft.volume(self.sums.reduce_axes)
        return Problem(
            self.extent(others), self.extent(rows), self.extent([self.column]), depth, stride != 1
        )


def sketch_contraction(draft: Draft, unit: Unit) -> bool:
    """False, and nothing is done, if the unit has another form."""
    form = _match(draft, unit)
    if form is None:
        return False
    if unit.is_root:
        draft.expect_many(dims.product(loop.axis.extent for loop in form.rows))
    _order_reduction(form)
    row = _fuse_rows(form)
    problem = form.problem([row] if row else [])
    tile = _register_tile(form, problem)
    panel = _lay_out_panels(form, tile)
    _nest_loops(form, row, problem, tile, panel)
    return True


def _match(draft: Draft, unit: Unit) -> _Contraction | None:
    sums = unit.sums
    pair = operands(sums) if sums else None
    loops = in_storage_order(draft, unit.result, unit.own_loops())
    if sums is None or pair is None or not loops:
        return None
    *others, column = loops

    def uses(load: te.Load, loop: Loop) -> bool:
        return unit.partner(loop.axis) in load.atoms

    sides = [side for side in (1, 0) if uses(pair[side], column)]
    if not sides:
        return None
    side = max(sides, key=lambda side: sum(not uses(pair[side], loop) for loop in others))
    rows = [loop for loop in others if not uses(pair[side], loop)]
    batch = [loop for loop in others if loop not in rows]
    form = _Contraction(draft, unit, sums, side, column, rows, batch)
    contiguous = draft.nest.stride(pair[side], unit.partner(column.axis)) == 1
    # With no rows to share a packed copy, dot products along the reduction are cheaper.
    return form if rows or contiguous or _is_packable_constant(form) else None


def _is_packable_constant(form: _Contraction) -> bool:
    """Whether the panel operand can be laid out at compile time: each index is a whole axis."""
    load = form.panel_operand
    if load.source.name not in form.draft.definition.constants:
        return False
    readers = [other for stage in form.draft.nest.stages for other in stage.loads(load.source)]
    column = form.unit.partner(form.column.axis).dim
    return readers == [load] and load.indices.count(column) == 1


def _order_reduction(form: _Contraction) -> None:
    """Follow the operand that is read in place. The other is packed to suit."""
    draft, sums, load = form.draft, form.sums, form.row_operand
    offsets = [draft.nest.layout(load.source).offset(load.indices)]
    loops = [loop for loop in sums.loops if sums.reduces(loop)]
    draft.reorder(sums, sorted(loops, key=lambda loop: -distance(draft, offsets, loop.axis)))


def _fuse_rows(form: _Contraction) -> Loop | None:
    """Join the innermost row axes into the one that tiles run along; the others become batch.

    Long runs leave few partial tiles, but across a window's edge each row costs a division.
    """
    draft, rows = form.draft, form.rows
    if not rows:
        return None
    offsets = form.unit.offsets(draft.nest)

    def cost(count: int) -> float:
        run = rows[-count:]
        problem = form.problem(run)
        uneven = sum(
            not are_contiguous(outer.axis, inner.axis, [offset])
            for outer, inner in itertools.pairwise(run)
            for offset in offsets
        )
        best = min(tiles.register_tiles(problem, draft.target), key=lambda t: cycles(problem, t))
        panels = problem.columns / (best.vectors * draft.target.lanes)
        divisions = uneven * _DIVISION_CYCLES * problem.rows * panels
        # Short runs also mean that the panels are streamed again for every one of them.
        restreamed = problem.depth * problem.columns / 16 * problem.broadcast
        penalty = 1 if problem.broadcast or not uneven else 2  # Neighbours no longer share loads.
        return problem.batch * (cycles(problem, best) * penalty + divisions + restreamed)

    def cycles(problem: Problem, tile: RegisterTile) -> float:
        return tiles.tile_cycles(problem, tile, draft.target) * problem.depth

    whole_axes = not form.unit.outer and form.unit.result.site is None
    counts = range(len(rows) if whole_axes else 1, 0, -1)
    count = draft.choose(f"{form.sums.name}.row_axes", counts, cost)
    row = form.unit.fuse(draft, rows[-count:])
    form.batch += rows[:-count]
    form.rows = [row]
    return row


def _register_tile(form: _Contraction, problem: Problem) -> RegisterTile:
    draft, target = form.draft, form.draft.target
    options = tiles.register_tiles(problem, target)
    if packed := draft.packed.get(form.panel_operand.source.name):  # By another variant.
        ((_, width),) = packed.blocks
        options = [tile for tile in options if tile.vectors * target.lanes % width == 0] or options
    elif not problem.broadcast:
        options = [tile for tile in options if tile.vectors <= 2 and tile.leaves_room(target)]
    elif problem.rows > 1 and form.rows and not isinstance(form.rows[0].axis.extent, int):
        problem = replace(problem, rows=_ANY_ROWS)
    if form.unit.is_root and problem.broadcast and problem.rows > 1:
        _single_out_one_row(draft, form.rows[0].axis.extent)
    return draft.choose(
        f"{form.sums.name}.tile", options, lambda tile: tiles.tile_cycles(problem, tile, target)
    )


def _single_out_one_row(draft: Draft, rows: dims.Dim) -> None:
    """A lone token or sample needs a wider tile to keep the machine busy. A lone pixel is rare."""
    symbols = dims.symbols([rows])
    if 0 < len(symbols) <= 2 and rows == dims.product(symbol.dim for symbol in symbols):
        ones = {symbol.name: 1 for symbol in symbols}
        draft.special_cases.append(SpecialCase(dims.at_least(1, rows), ones))


def _lay_out_panels(form: _Contraction, tile: RegisterTile) -> Stage | None:
    """Store the panel operand as [batch][panel][reduction][column]; the copying stage, if any."""
    draft, sums, load = form.draft, form.sums, form.panel_operand
    column = form.unit.partner(form.column.axis)
    width = tile.vectors * draft.target.lanes
    summed = [loop.axis for loop in sums.loops if sums.reduces(loop)]

    def panel_tag(indices: dims.Shape) -> Tag:
        def place(position: int) -> int:
            used = dims.atoms(indices[position])
            inner = [1 + number for number, axis in enumerate(summed) if axis in used]
            return 0 if column in used else max(inner, default=-1)

        order = tuple(sorted(range(len(indices)), key=place))
        return Tag(order, ((indices.index(column.dim), width),))

    if _is_packable_constant(form):
        tag = draft.packed.setdefault(load.source.name, panel_tag(load.indices))
        draft.do(steps.StoreAs(load.source.name, str(tag)))
        return None
    is_fixed = not dims.symbols(loop.axis.extent for loop in form.rows)
    few_rows = is_fixed and form.extent(form.rows) <= 2 * tile.rows
    if few_rows and draft.nest.stride(load, column) == 1:
        return None
    name = draft.fresh_name(f"{load.source.name}.panels")
    same_name = [other for other in sums.value.loads if other.source is load.source]
    draft.do(steps.CacheRead(sums.name, load.source.name, name, same_name.index(load)))
    draft.do(steps.StoreAs(name, str(panel_tag(form.panel_operand.indices))))
    return draft.nest.stage(name)


def _nest_loops(
    form: _Contraction, row: Loop | None, problem: Problem, tile: RegisterTile, packer: Stage | None
) -> None:
    draft, unit, sums, result = form.draft, form.unit, form.sums, form.unit.result
    width = tile.vectors * draft.target.lanes
    panel, lanes = draft.split(result, form.column, width, "panel")
    row_tile, row_in_tile = draft.split(result, row, tile.rows, "tile") if row else (None, None)
    tasks: list[Loop] = []
    serial = [*form.batch, panel, *([row_tile] if row_tile else [])]
    work = problem.batch * problem.rows * problem.columns * problem.depth
    if unit.is_root and (work >= WORTH_THREADS or draft.definition.sizes):
        blocking = _blocking(form, problem, tile, packer is not None)
        tasks, serial = list(form.batch), []
        if row_tile:
            block, row_tile = draft.split(result, row_tile, blocking.rows // tile.rows, "block")
            tasks, serial = [*tasks, block], [row_tile]
        if blocking.rows_outside:
            block, panel = draft.split(result, panel, blocking.columns // width, "block")
            tasks, serial = [*tasks, block], [*serial, panel]
        else:
            tasks.append(panel)
    draft.reorder(result, [*tasks, *serial, *([row_in_tile] if row_in_tile else []), lanes])
    draft.parallelize(result, tasks)
    draft.vectorize(result, lanes)
    if row_in_tile and te.cost(result.value) <= _UNROLLED_EPILOGUE_COST:
        draft.unroll(result, row_in_tile)
    draft.compute_at(sums, (tasks + serial)[-1])
    if unit.is_root and row_in_tile and problem.broadcast:
        _prefetch_epilogue(form, (tasks + serial)[-1], problem)
    innermost = _nest_sums(form, row_in_tile, lanes, tile)
    if packer is not None:
        _nest_packer(form, packer, unit.shelf or panel, width)
    elif innermost and row_tile in serial and panel in tasks and problem.rows > tile.rows:
        weights = form.panel_operand.source.name
        if weights in draft.packed and problem.broadcast:
            draft.do(steps.Prefetch(sums.name, innermost.name, weights, result.name, panel.name))


def _prefetch_epilogue(form: _Contraction, tile: Loop, problem: Problem) -> None:
    """Have the tile's part of the result, and of a residual, arrive while its sums are formed."""
    draft, result = form.draft, form.unit.result
    size = problem.batch * problem.rows * problem.columns * result.tensor.dtype.bytes
    if not draft.decide(f"{result.name}.prefetch", size > draft.target.level2_bytes / 2):
        return
    axes = [loop.axis for loop in (*form.rows, form.column)]
    tiled = [load.source for load in result.value.loads if all(axis in load.atoms for axis in axes)]
    for name in dict.fromkeys(tensor.name for tensor in (*tiled, result.tensor)):
        if name in draft.nest.layouts and result.access(name) is not None:
            draft.do(steps.Prefetch(result.name, tile.name, name))


def _blocking(
    form: _Contraction, problem: Problem, tile: RegisterTile, packs: bool
) -> tiles.Blocking:
    draft, target = form.draft, form.draft.target
    source = form.row_operand.source
    rows = form.extent(form.batch + form.rows)
    row_bytes = min(problem.depth, draft.estimate(dims.product(source.shape)) / rows) * 4
    options = tiles.blockings(problem, tile.rows, tile.vectors * target.lanes)

    def cost(blocking: tiles.Blocking) -> float:
        # Each task packs the panel that it works on, at about the cost of eight more rows.
        repacking = 1 + 8 * packs / min(blocking.rows, problem.rows)
        return tiles.blocking_cycles(problem, blocking, tile, target, row_bytes) * repacking

    options = [option for option in options if not (packs and option.rows_outside)]
    return draft.choose(f"{form.sums.name}.blocking", options, cost)


def _nest_sums(
    form: _Contraction, row: Loop | None, lanes: Loop, size: RegisterTile
) -> Loop | None:
    """The loops of one register tile. Gives the innermost that is not unrolled."""
    draft, sums = form.draft, form.sums
    tile = [loop_of(sums, form.unit.partner(loop.axis)) for loop in (row, lanes) if loop]
    rest = [loop for loop in sums.loops if not sums.reduces(loop) and loop not in tile]
    offsets = [draft.nest.layout(load.source).offset(load.indices) for load in sums.value.loads]
    summed = [loop for loop in sums.loops if sums.reduces(loop)]
    summed = merge_reduce_loops(draft, sums, summed, offsets)
    draft.reorder(sums, [*rest, *summed, *tile])
    for loop in tile[:-1]:
        draft.unroll(sums, loop)
    draft.vectorize(sums, tile[-1])
    is_window = summed and dims.limits(summed[-1].axis.extent)[1] <= _LONGEST_UNROLLED_WINDOW
    if is_window and draft.decide(f"{sums.name}.unroll_window", size.leaves_room(draft.target)):
        draft.unroll(sums, summed.pop())
    return summed[-1] if summed else None


def _nest_packer(form: _Contraction, packer: Stage, site: Loop, width: int) -> None:
    """Copy panel by panel, through register shuffles if the source is contiguous the other way."""
    draft, lanes = form.draft, form.draft.target.lanes
    draft.compute_at(packer, site)
    assert packer.tag is not None and isinstance(packer.value, te.Load)
    axes: list[Variable] = [packer.axes[position] for position in packer.tag.order]
    loops = [loop_of(packer, axis) for axis in axes if axis.extent != 1]
    column = loop_of(packer, packer.axes[packer.tag.blocks[0][0]])
    panel, within = draft.split(packer, column, width, "panel")
    loops[loops.index(column)] = panel
    strides = {loop: draft.nest.stride(packer.value, loop.axis) for loop in loops}
    across = next((loop for loop in loops if loop is not panel and strides[loop] == 1), None)
    if strides[panel] == 1 or across is None:
        draft.reorder(packer, [*loops, within])
    else:
        loops[loops.index(across)], square_row = draft.split(packer, across, lanes, "tile")
        part, within = draft.split(packer, within, lanes, "tile")
        draft.reorder(packer, [*loops, part, square_row, within])
        draft.unroll(packer, square_row)
    draft.vectorize(packer, within)


def sketch_unit(draft: Draft, unit: Unit) -> None:
    if not sketch_contraction(draft, unit):
        sketch_map(draft, unit)
