"""Insert a barrier wherever two threads could otherwise race on a buffer.

    thread for t:  tile[t] = x[t]                 thread for t:  tile[t] = x[t]
    thread for t:  y[t] = tile[31 - t]      ->    barrier
                                                  thread for t:  y[t] = tile[31 - t]

Two writes need no barrier between them: a stage writes an element once, unless it also reads it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

from kilnc.ir.loops import ir
from kilnc.ir.loops.gpu.grids import is_thread_loop
from kilnc.ir.loops.ir import Block, Buffer, For, Kind, Scope, Statement

_VISIBLE_TO_OTHER_THREADS = (Scope.ARGUMENT, Scope.SHARED, Scope.BLOCK)


@dataclass(frozen=True)
class _Effects:
    reads: frozenset[Buffer] = frozenset()
    writes: frozenset[Buffer] = frozenset()  # Without async copies, which have their own barriers.
    writes_shared_memory: bool = False  # Async copies included.
    frees_shared_memory: bool = False  # The next allocation may reuse bytes that were just in use.

    @staticmethod
    def of(statement: Statement) -> _Effects:
        if is_thread_loop(statement):
            reads, writes = (
                frozenset(buffer for buffer in buffers if buffer.scope in _VISIBLE_TO_OTHER_THREADS)
                for buffers in ir.accessed_buffers(statement.body)
            )
            return _Effects(reads, writes, any(buffer.scope is Scope.BLOCK for buffer in writes))
        total = reduce(or_, map(_Effects.of, ir.children(statement)), _Effects())
        if isinstance(statement, ir.When):
            return total | _Effects.of_test(statement)
        is_async = isinstance(statement, ir.AsyncCopies)
        return replace(total, writes=frozenset()) if is_async else total

    @staticmethod
    def of_test(branch: ir.When) -> _Effects:
        return _Effects(frozenset(ir.buffer_and_offset(x)[0] for x in branch.condition.loads))

    def __or__(self, other: _Effects) -> _Effects:
        return _Effects(*map(or_, vars(self).values(), vars(other).values()))

    def races_with(self, later: _Effects) -> bool:
        conflicts = self.writes & later.reads or self.reads & later.writes
        return bool(conflicts) or (self.frees_shared_memory and later.writes_shared_memory)


def insert_barriers(block: Block) -> Block:
    def rule(statement: Statement) -> Statement | None:
        if isinstance(statement, ir.Parallel):
            return replace(statement, body=_synchronize(statement.body, _Effects())[0])
        return None

    return ir.rewrite(block, rule)


def _synchronize(block: Block, since: _Effects) -> tuple[Block, _Effects]:
    """`since` has the effects since the last barrier. It is returned as it stands after `block`."""
    statements: list[Statement] = []
    for statement in block:
        own = _Effects.of(statement)
        # A barrier before a loop is cheaper than a barrier inside it.
        if not isinstance(statement, ir.Allocate) and since.races_with(own):
            statements.append(ir.Barrier())
            since = _Effects()
        match statement:
            case ir.Barrier():
                since = _Effects()
            case For(kind=Kind.THREAD) | ir.AsyncCopies():
                since |= own
            case For(body=body):
                body, after = _synchronize(body, since)
                body, after = _synchronize(body, after)  # For races between two iterations.
                statement, since = replace(statement, body=body), since | after
            case ir.If(condition, body, otherwise):
                body, after = _synchronize(body, since)
                otherwise, since = _synchronize(otherwise, since)
                statement, since = ir.If(condition, body, otherwise), after | since
            case ir.When(test, body):
                body, after = _synchronize(body, since := since | _Effects.of_test(statement))
                statement, since = ir.When(test, body), after | since
            case ir.Allocate(buffer, body):
                body, since = _synchronize(body, since)
                statement = ir.Allocate(buffer, body)
                if buffer.scope is Scope.BLOCK and buffer in since.reads | since.writes:
                    since = replace(since, frees_shared_memory=True)
        statements.append(statement)
    return tuple(statements), since
