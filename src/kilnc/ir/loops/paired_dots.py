"""Use Arm's `smmla` and `bfmmla`, which keep a block of 2 x 2 sums in each register.

    for k:                                      register blocks = 0
      unrolled for r < 2:                       for k:
        tensor for q < 8:                 ->      blocks[0:4] = smmla(.., both rows, columns 0, 1)
          vector for c < 4:                       blocks[4:8] = smmla(.., both rows, columns 2, 3)
            s[4*r + c] += a[r, q] * b[c, q]     s[0:4] += first_row(blocks[0:4], blocks[4:8])
                                                s[4:8] += second_row(blocks[0:4], blocks[4:8])

An odd last row is paired with itself, and a short last step is filled with zeros.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby, product

from kilnc import te
from kilnc.base import dims, dtypes
from kilnc.base.dims import Dim, Variable
from kilnc.base.target import DotInstruction, Target
from kilnc.ir.loops import ir
from kilnc.ir.loops.dot_products import narrow_factors, word_of
from kilnc.ir.loops.ir import Block, Buffer, For, Kind, Scope, Statement, Store

_LANES = 4
_LANE, _ONLY_ROW = Variable("block", _LANES), Variable("row", 1)


@dataclass(frozen=True)
class _Tile:
    """The sums that a step updates."""

    dot: DotInstruction
    row: Variable
    rows: Dim
    column: Variable
    columns: Dim
    sums: Buffer
    offset: Dim

    @property
    def pairs(self) -> range:
        return range((int(dims.limits(self.rows)[1]) + 1) // 2)

    @property
    def column_pairs(self) -> range:
        return range((int(dims.limits(self.columns)[1]) + 1) // 2)

    def block(self, pair: int, column_pair: int) -> Dim:
        return (pair * len(self.column_pairs) + column_pair) * _LANES + _LANE.dim


@dataclass(frozen=True)
class _Step:
    tile: _Tile
    terms: For
    left: te.Expr
    right: te.Expr


def use_paired_dots(block: Block, target: Target) -> Block:
    def rule(statement: Statement) -> Statement | None:
        if not isinstance(statement, ir.Allocate) or statement.buffer.scope is not Scope.REGISTER:
            return None
        runs = groupby(statement.body, lambda x: any(map(_is_tensorized, ir.walk((x,)))))
        parts = (_in_blocks(tuple(run), target) if is_sum else tuple(run) for is_sum, run in runs)
        return replace(statement, body=ir.concatenate(parts))

    return ir.rewrite(block, rule) if any(dot.is_paired for dot in target.dots) else block


def _is_tensorized(statement: Statement) -> bool:
    return isinstance(statement, For) and statement.kind is Kind.TENSOR


def _match_step(statement: Statement, target: Target) -> _Step | None:
    row, rows = _ONLY_ROW, statement
    match statement:
        case For(variable, _, Kind.UNROLLED, (For(kind=Kind.TENSOR) as terms,)):
            is_row = any(variable in dims.atoms(x.offset) for x in ir.stores(terms.body))
            row, statement = (variable, terms) if is_row else (row, statement)
    match statement:
        case For(_, _, Kind.TENSOR, (For(column, columns, Kind.VECTOR, (Store() as store,)),)):
            pair, sums = narrow_factors(store.value), store.buffer
        case _:
            return None
    dot = pair and target.dot(pair[0].dtype, pair[1].dtype, sums.dtype, paired=True)
    if not (pair and dot and isinstance(rows, For) and statement.variable.extent == dot.depth):
        return None
    left, right = pair[::-1] if column in pair[0].atoms else pair
    is_gemm = column not in left.atoms and row not in right.atoms | dims.atoms(columns)
    # A row of fewer sums shares its register with the next.
    is_whole = dims.stride(store.offset, column) == 1 and dims.typical(column.extent) > _LANES // 2
    if not (is_gemm and is_whole):
        return None
    count = 1 if row is _ONLY_ROW else rows.extent
    tile = _Tile(dot, row, count, column, columns, sums, store.offset)
    return _Step(tile, statement, left, right)


def _in_blocks(reduction: Block, target: Target) -> Block:
    """Unchanged, unless every store in the loops of `reduction` is a step of the same tile."""
    steps: list[_Step] = []

    def collect(statement: Statement) -> Block | None:
        if step := _match_step(statement, target):
            steps.append(step)
        return () if step else None

    others, tiles = ir.stores(ir.rewrite(reduction, collect)), {step.tile for step in steps}
    if others or len(tiles) != 1 or _depends_on_terms(tile := tiles.pop(), reduction):
        return reduction
    places = list(product(tile.pairs, tile.column_pairs))
    dtype = tile.sums.dtype
    blocks = Buffer(f"{tile.sums.name}.blocks", (len(places) * _LANES,), dtype, Scope.REGISTER)

    def multiply(statement: Statement) -> Block | None:
        step = _match_step(statement, target)
        return ir.concatenate(_multiply(step, blocks)) if step else None

    zeros = (_vector(_LANES, blocks, tile.block(*at), te.const(0, dtype)) for at in places)
    body = ir.concatenate([*zeros, ir.rewrite(reduction, multiply), *_add_to_sums(tile, blocks)])
    return (ir.Allocate(blocks, body),)


def _depends_on_terms(tile: _Tile, reduction: Block) -> bool:
    loops = {x.variable for x in ir.walk(reduction) if isinstance(x, For)} - {tile.row, tile.column}
    return any(loops & dims.atoms(x) for x in (tile.offset, tile.rows, tile.columns))


def _vector(lanes: Dim, buffer: Buffer, offset: Dim, value: te.Expr) -> Block:
    return ir.loop(_LANE, dims.minimum(lanes, _LANES), Kind.VECTOR, (Store(buffer, offset, value),))


def _multiply(step: _Step, blocks: Buffer) -> Iterator[Block]:
    """Column by column, so that each vector of the panel needs a register only briefly."""
    tile, term, group = step.tile, step.terms.variable, step.tile.dot.group
    part, is_real = Variable("part", group), dims.at_least(step.terms.extent - 1, term.dim)
    left, right = (te.guard(is_real, x, te.const(0, x.dtype)) for x in (step.left, step.right))

    def row_words(number: int) -> te.Expr:
        element = te.substitute(left, {tile.row: dims.minimum(number, tile.rows - 1)})
        return _two_words(element, term, part)

    for column_pair, pair in product(tile.column_pairs, tile.pairs):
        first = 2 * column_pair
        place = {tile.column: first + _LANE.dim // 2, term: _LANE.dim % 2 * group + part.dim}
        columns = word_of(te.substitute(right, place), part, group)  # type: ignore[arg-type]
        offset = tile.block(pair, column_pair)
        operands = blocks[offset], row_words(2 * pair), row_words(2 * pair + 1), columns
        value = te.Intrinsic(tile.dot.name, operands, blocks.dtype)
        update = _vector(2 * (tile.columns - first), blocks, offset, value)
        yield ir.branch(dims.at_least(tile.rows, 2 * pair + 1), update)


def _two_words(element: te.Expr, term: Variable, part: Variable) -> te.Expr:
    """As one 64-bit number."""
    group = dims.typical(part.extent)
    low, high = (
        word_of(te.substitute(element, {term: at + part.dim}), part, group) for at in (0, group)
    )
    if isinstance(low, te.Load) and high is te.Load(
        low.source, (low.indices[0] + group,), low.dtype
    ):
        return te.Load(low.source, low.indices, dtypes.uint64)
    low, high = (te.cast(word, dtypes.uint64) for word in (low, high))
    return te.apply("or", low, te.apply("shl", high, 32))


def _add_to_sums(tile: _Tile, blocks: Buffer) -> Iterator[Block]:
    last = tile.column_pairs[-1]
    for row, first in product(range(int(dims.limits(tile.rows)[1])), tile.column_pairs[::2]):
        halves = (blocks[tile.block(row // 2, min(at, last))] for at in (first, first + 1))
        value = te.Intrinsic(("first_row", "second_row")[row % 2], tuple(halves), blocks.dtype)
        offset = dims.substitute(tile.offset, {tile.row: row, tile.column: 2 * first + _LANE.dim})
        update = _vector(_LANES, tile.sums, offset, tile.sums[offset] + value)
        yield ir.branch(dims.at_least(tile.rows, row + 1), update)
