"""Use dot-product instructions, which multiply 32-bit *words* of narrow elements.

    tensor for q < 2:                       vector for c < 16:
      vector for c < 16:              ->      s[c] = dot(s[c], word at a[0], word at b[2*c])
        s[c] += a[q] * b[2*c + q]

The stores that pack such operands become stores of whole words:

    unrolled for q < 2:                     vector for c < 16:
      vector for c < 16:              ->      word at y[2*c] = word(x[c], x[c + 100])
        y[2*c + q] = x[c + 100*q]

Where two to four elements do not make exactly one word, shuffles interleave them instead.
"""

from __future__ import annotations

from dataclasses import replace

from kilnc import te
from kilnc.base import dims, dtypes
from kilnc.base.dims import Variable
from kilnc.base.target import WORD, Target
from kilnc.ir.loops import ir
from kilnc.ir.loops.ir import Block, For, Kind, Scope, Statement, Store


def use_dot_products(block: Block, target: Target) -> Block:
    def rule(statement: Statement) -> Statement | None:
        match statement:
            case For(part, int(count), kind, (For(_, _, Kind.VECTOR, (Store() as old,)) as lanes,)):
                new = None
                if kind is Kind.TENSOR:
                    new = _dot(old, part, count, target)
                elif kind is Kind.UNROLLED:
                    new = _word_store(old, part, count, lanes.variable)
                if new is not None and part not in dims.atoms(lanes.extent):
                    return replace(lanes, body=(new,))
        return None

    return ir.rewrite(block, rule)


def _parts(element: te.Expr, part: Variable, count: int) -> tuple[te.Expr, ...]:
    return tuple(te.substitute(element, {part: number}) for number in range(count))


def word_of(element: te.Expr, part: Variable, count: int) -> te.Expr:
    """`element` for each value of `part`, side by side. It is one load if they are adjacent."""
    if isinstance(element, te.Load) and dims.stride(element.indices[0], part) == 1:
        buffer, offset = ir.buffer_and_offset(element)
        if buffer.scope is not Scope.REGISTER and element.dtype is not dtypes.bool_:
            return te.Load(buffer, (dims.substitute(offset, {part: 0}),), dtypes.uint32)
    is_cast = isinstance(element, te.Apply) and element.operation == "cast"
    is_cast = is_cast and element.dtype.is_integer and element.children[0].dtype is dtypes.uint32
    fields = _bit_fields(element.children[0], part, element.dtype.bits) if is_cast else None
    if fields is not None:
        return fields
    return te.Intrinsic("word", _parts(element, part, count), dtypes.uint32)


def _bit_fields(field: te.Expr, part: Variable, bits: int) -> te.Expr | None:
    """(w >> 8*q + 4) & 0x0f, for each q  ->  (w >> 4) & 0x0f0f0f0f"""
    match field:
        case te.Apply("and" | "xor", (inner, te.Const(int(mask), dtypes.uint32))) if (
            mask < 1 << bits
        ):
            fields = _bit_fields(inner, part, bits)
            masks = sum(mask << place for place in range(0, 8 * WORD, bits))
            return None if fields is None else te.apply(field.operation, fields, masks)
        case te.Apply("shr", (word, te.Apply("cast", (te.IndexValue(shift),)))):
            first = te.substitute(field, {part: 0})
            fits = dims.is_within(shift, 8 * WORD) and dims.stride(shift, part) == bits
            return first if fits and part not in word.atoms else None
    return None


def _word_store(store: Store, part: Variable, count: int, lane: Variable) -> Store | None:
    buffer, offset = store.buffer, store.offset
    if store.combine or buffer.scope is Scope.REGISTER or not 2 <= count <= ir.MAX_INTERLEAVED:
        return None
    if (dims.stride(offset, part), dims.stride(offset, lane)) != (1, count):
        return None
    if count * buffer.dtype.bytes == WORD:
        value = word_of(store.value, part, count)
    else:
        value = te.Intrinsic("interleave", _parts(store.value, part, count), store.value.dtype)
    return replace(store, offset=dims.substitute(offset, {part: 0}), value=value)


def _dot(store: Store, part: Variable, count: int, target: Target) -> Store | None:
    pair, sums = narrow_factors(store.value), store.buffer
    dot = pair and target.dot(pair[0].dtype, pair[1].dtype, sums.dtype)
    if not pair or not dot or count != dot.depth:
        return None
    ordered = pair if pair[0].dtype is dot.operands[0] else pair[::-1]
    inner = Variable(part.name, dot.group)
    words = (
        word_of(te.substitute(factor, {part: inner.dim + first}), inner, dot.group)
        for first in range(0, count, dot.group)
        for factor in ordered
    )
    value = te.Intrinsic(dot.name, (sums[store.offset], *words), sums.dtype)
    return Store(sums, store.offset, value)


def narrow_factors(term: te.Expr) -> tuple[te.Expr, te.Expr] | None:
    """As `te.factors`, but either may be an expression that decodes."""
    match term:
        case te.Apply("mul", (te.Apply("cast", (left,)), te.Apply("cast", (right,)))):
            return left, right
    return None
