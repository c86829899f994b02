"""Task division: lets the thread pool cut tasks into parts, where it has more threads than tasks.

    parallel for panel < 5:                 parallel for panel < 5:
      pack the panel                          pack the panel
      for tile < 20:                ->        for tile < 20:
        ...                                     if first * 20 <= tile * total < end * 20:
                                                  ...

So the number of tasks follows the threads at run time, and the arithmetic does not change. A guard
leaves the loop's bounds alone, and so its remainder is peeled as that of any other loop.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from kilnc.base import dims
from kilnc.base.dims import Variable
from kilnc.ir.loops import ir
from kilnc.ir.loops.ir import Block, Statement

_PARTS = ir.Parts(*(Variable(f"part.{name}", 1 << 16) for name in ir.Parts._fields))


def divide_tasks(block: Block) -> Block:
    def rule(tasks: Statement) -> Statement | None:
        if not (isinstance(tasks, ir.Parallel) and tasks.divisible):
            return None
        body = ir.rewrite(tasks.body, partial(_guarded, tasks.divisible))
        return replace(tasks, body=body, parts=_PARTS)

    return ir.rewrite(block, rule)


def _guarded(divisible: Variable, loop: Statement) -> Statement | None:
    if not (isinstance(loop, ir.For) and loop.variable is divisible):
        return None
    first, end, total = (variable.dim for variable in _PARTS)
    place = divisible.dim * total
    is_own = dims.at_least(place, first * loop.extent) & dims.at_least(end * loop.extent, place + 1)
    return replace(loop, body=ir.branch(is_own, loop.body))
