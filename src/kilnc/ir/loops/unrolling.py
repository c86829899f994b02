"""Expand unrolled loops, and split vector loops into pieces of one register each.

    unrolled for r < 2:                 vector for c < 8:  y[c] = ...
      vector for c < 12:          ->    vector for c < 4:  y[c + 8] = ...
        y[12*r + c] = ...               vector for c < 8:  y[c + 12] = ...
                                        vector for c < 4:  y[c + 20] = ...

With a dynamic extent, the pieces form a loop, so that a short remainder costs only one.
A tensorized loop that no instruction has matched by now becomes serial.
"""

from __future__ import annotations

from functools import lru_cache

from kilnc.base import dims
from kilnc.base.dims import Dim, Variable
from kilnc.ir.loops import ir
from kilnc.ir.loops.ir import Block, For, Kind, Scope, Statement

# Vector loops share their variables, so that equal loads in unrolled copies are one expression.
_lane = lru_cache(maxsize=1 << 10)(Variable)


def register_width(width: int, lanes: int) -> int:
    """How many lanes each piece of a vector loop of `width` iterations has."""
    return min(lanes, 1 << max(width - 1, 1).bit_length())


def unroll(block: Block, lanes: int) -> Block:
    def rule(statement: Statement) -> Statement | Block | None:
        match statement:
            case For(kind=Kind.VECTOR):
                return _split_vector(statement, lanes)
            case For(variable, extent, Kind.UNROLLED, body):
                return _expand(variable, extent, unroll(body, lanes))
            case For(variable, extent, Kind.TENSOR, body):
                return For(variable, extent, Kind.SERIAL, unroll(body, lanes))
        return None

    return ir.rewrite(block, rule)


def _expand(variable: Variable, extent: Dim, body: Block) -> Block:
    count = extent if isinstance(extent, int) else variable.extent
    assert isinstance(count, int)
    return ir.concatenate(
        ir.branch(dims.at_least(extent, step + 1), ir.substitute(body, {variable: step}))
        for step in range(count)
    )


def _split_vector(loop: For, lanes: int) -> Block:
    width = loop.variable.extent
    assert isinstance(width, int)
    lane = _lane(loop.variable.name, register_width(width, lanes))
    assert isinstance(lane.extent, int)
    is_dynamic = not isinstance(loop.extent, int) and width > lane.extent
    if is_dynamic and not any(
        x.scope is Scope.REGISTER for used in ir.accessed_buffers(loop.body) for x in used
    ):
        piece = Variable(f"{lane.name}.piece", dims.ceil_div(width, lane.extent))
        first, count = piece.dim * lane.extent, dims.ceil_div(loop.extent, lane.extent)
        body = ir.substitute(loop.body, {loop.variable: lane.dim + first})
        vector = ir.loop(lane, dims.minimum(loop.extent - first, lane.extent), Kind.VECTOR, body)
        return ir.loop(piece, count, Kind.SERIAL, vector)
    pieces: list[Block] = []
    for start in range(0, width, lane.extent):
        extent = dims.minimum(loop.extent - start, lane.extent)
        if dims.limits(extent)[1] <= 0:
            break
        body = ir.substitute(loop.body, {loop.variable: lane.dim + start})
        own = ir.loop(lane, extent, Kind.VECTOR, body)
        # A load that has become uniform is not masked, so skip the piece if no lane is active.
        is_unmasked = _uniform_loads(body, lane) > _uniform_loads(loop.body, loop.variable)
        if is_unmasked or (start and all(store.partial for store in ir.stores(body))):
            own = ir.branch(dims.at_least(extent, 1), own)
        pieces.append(own)
    return ir.concatenate(pieces)


def _uniform_loads(body: Block, lane: Variable) -> int:
    return sum(lane not in load.atoms for store in ir.stores(body) for load in store.value.loads)
