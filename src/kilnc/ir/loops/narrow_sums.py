"""Keep short sums of 4-bit weights in 16 bits, which without VNNI saves a third of the work.

s = 0                                         s = 0
for k < 8:  s = pmaddubsw_nibbles(s, ..)  ->  for k < 8:  s = pmaddubsw_halves(s, ..)
y = s                                         y = add_halves(s)
"""

from __future__ import annotations

from dataclasses import replace

from kilnc import te
from kilnc.base import dims, dtypes
from kilnc.ir.loops import ir
from kilnc.ir.loops.ir import Block, Buffer, Statement, Store

_MAX_STEPS = int(dtypes.int16.highest) // (2 * 15 * 128)  # Each adds two products to a half.


def narrow_sums(block: Block) -> Block:
    def rule(statement: Statement) -> Statement | None:
        if (
            not isinstance(statement, ir.Allocate)
            or statement.buffer.scope is not ir.Scope.REGISTER
        ):
            return None
        sums, body = statement.buffer, statement.body
        own = [store for store in ir.stores(body) if store.buffer is sums]
        is_plain = len(own) == 2 and _is_step(own[1]) and own[0].value is te.const(0, sums.dtype)
        if not is_plain or _steps(body) > _MAX_STEPS:
            return None
        return replace(statement, body=ir.rewrite(body, lambda x: _in_halves(x, sums)))

    return ir.rewrite(block, rule)


def _is_step(statement: Statement) -> bool:
    value = statement.value if isinstance(statement, Store) else None
    return isinstance(value, te.Intrinsic) and value.name == "pmaddubsw_nibbles"


def _steps(block: Block) -> float:
    """The most that one sum takes."""
    total = 0.0
    for statement in block:
        inner = _is_step(statement) or _steps(ir.children(statement))
        if inner and isinstance(statement, ir.For):
            places = (dims.atoms(store.offset) for store in ir.stores(statement.body))
            is_sum = any(statement.variable not in atoms for atoms in places)
            inner *= dims.limits(statement.extent)[1] if is_sum else 1
        total += inner
    return total


def _in_halves(store: Statement, sums: Buffer) -> Store | None:
    if not isinstance(store, Store):
        return None
    if isinstance(store.value, te.Intrinsic) and _is_step(store):
        return replace(
            store, value=te.Intrinsic("pmaddubsw_halves", store.value.operands, sums.dtype)
        )
    loads = (load for load in store.value.loads if load.source is sums)
    widened: dict[te.Expr, te.Expr] = {x: te.Intrinsic("add_halves", (x,), x.dtype) for x in loads}
    return replace(store, value=te.replace_nodes(store.value, widened))
