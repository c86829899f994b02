"""Map a tensorized register tile to AMX tiles.

    register sums
    for r: for c:  sums[r, c] = 0               y[0, pitch 32] = 32 x 32 matrix sum of:
    for k:                                ->      for k:
      tensor for q: for r: for c:                   a[32*k, pitch 768] @ b[1024*k, pitch 64]
        sums[r, c] += a[...] * b[...]
    for r: for c:  y[32*r + c] = sums[r, c]

A register tile is left as it is if AMX cannot load its operands in their layouts.
"""

from __future__ import annotations

from kilnc import te
from kilnc.base import dims
from kilnc.base.dims import Dim, Variable
from kilnc.base.target import DotInstruction, Target
from kilnc.ir.loops import ir
from kilnc.ir.loops.ir import Block, For, Kind, Scope, Statement, Store, StridedRows


def use_amx_tiles(block: Block, target: Target) -> Block:
    def rule(statement: Statement) -> Statement | None:
        if isinstance(statement, ir.Allocate) and statement.buffer.scope is Scope.REGISTER:
            return _accumulate(statement.body, target) or statement
        return None

    return ir.rewrite(block, rule) if any(dot.is_matrix for dot in target.dots) else block


def _match_tile(statement: Statement) -> tuple[For, For, Store] | None:
    match statement:
        case For(body=(For(kind=Kind.VECTOR, body=(Store() as store,)) as columns,)):
            return statement, columns, store
    return None


def _accumulate(block: Block, target: Target) -> ir.AmxAccumulate | None:
    """`block` must have three stores: the initialization, the update and the write-back."""
    marked = [loop for loop in ir.walk(block) if isinstance(loop, For) and loop.kind is Kind.TENSOR]
    stores = ir.stores(block)
    if len(marked) != 1 or len(stores) != 3 or not isinstance(stores[0].value, te.Const):
        return None
    (terms,), update, write_back = marked, _match_tile(marked[0].body[0]), _match_tile(block[-1])
    factors = te.factors(stores[1].value)
    if update is None or write_back is None or factors is None or len(terms.body) > 1:
        return None
    rows, columns, final = write_back
    row, column = rows.variable, columns.variable
    left, right = factors if row in factors[0].atoms else factors[::-1]
    dot = target.dot(left.dtype, right.dtype, final.buffer.dtype, matrix=True)
    if dot is None or update[0].variable is not row:
        return None
    limits = zip((terms, rows, columns), (dot.depth, 2 * dot.rows, 2 * target.lanes), strict=True)
    if any(dims.limits(loop.extent)[1] > limit for loop, limit in limits):
        return None
    result = _strided_rows(final.buffer, final.offset, row, {column: 1})
    product = _product(dot, left, right, terms, row, column)
    if result is None or product is None:
        return None
    body = ir.rewrite(block[1:-1], lambda statement: product if statement is terms else None)
    return ir.AmxAccumulate(dot, result, rows.extent, columns.extent, body)


def _product(
    dot: DotInstruction, left: te.Load, right: te.Load, terms: For, row: Variable, column: Variable
) -> ir.AmxProduct | None:
    """The right operand must be packed by words: each column's `dot.group` terms side by side."""
    word, part = Variable("word", dot.words), Variable("part", dot.group)
    panel, offset = ir.buffer_and_offset(right)
    offset = dims.substitute(offset, {terms.variable: word.dim * dot.group + part.dim})
    first = _strided_rows(*ir.buffer_and_offset(left), row, {terms.variable: 1, column: 0})
    second = _strided_rows(panel, offset, word, {part: 1, column: dot.group, row: 0})
    return ir.AmxProduct(first, second, terms.extent) if first and second else None


def _strided_rows(
    buffer: ir.Buffer, offset: Dim, row: Variable, strides: dict[Variable, int]
) -> StridedRows | None:
    """None unless `offset` has these `strides`, and its rows are evenly spaced."""
    pitch = dims.stride(offset, row)
    if pitch is None or dims.varies(pitch) or te.checks_indices(te.index_value(offset)):
        return None
    if any(dims.stride(offset, variable) != stride for variable, stride in strides.items()):
        return None
    return StridedRows(buffer, dims.substitute(offset, dict.fromkeys([row, *strides], 0)), pitch)
