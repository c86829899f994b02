"""The verifier: the invariants that every pass may assume of the loop IR, and must preserve."""

from __future__ import annotations

from dataclasses import dataclass, replace

from kilnc import te
from kilnc.base import dims, dtypes
from kilnc.base.dims import Atom, Dim, Symbol, Variable
from kilnc.ir.loops import ir
from kilnc.ir.loops.ir import Block, Buffer, Function, Kind, Scope, Statement
from kilnc.ir.loops.printer import format_block


class VerificationError(AssertionError):
    """A pass produced malformed loops. This is a bug in kilnc, never in a model."""


@dataclass(frozen=True)
class _Context:
    after: str  # The pass that ran last.
    bound: frozenset[Atom]
    buffers: frozenset[te.Source]
    in_loop: bool = False
    in_vector: bool = False
    in_thread: bool = False


def verify(function: Function, after: str) -> None:
    context = _Context(after, frozenset(function.sizes), frozenset(function.arguments))
    _verify(function.body, context)


def _verify(block: Block, context: _Context) -> None:
    for statement in block:
        if problem := _undefined_use(statement, context) or _violation(statement, context):
            text = "\n".join(format_block((statement,)).splitlines()[:12])
            raise VerificationError(f"After {context.after}: {problem}, in\n{text}")
        _verify(ir.children(statement), _inside(statement, context))


def _inside(statement: Statement, context: _Context) -> _Context:
    match statement:
        case ir.For(variable, _, kind):
            inner = replace(context, bound=context.bound | {variable}, in_loop=True)
            in_thread = context.in_thread or kind is Kind.THREAD
            return replace(inner, in_vector=kind is Kind.VECTOR, in_thread=in_thread)
        case ir.Parallel(variables, parts=parts):
            return replace(
                context, bound=context.bound | {*variables, *(parts or ())}, in_loop=True
            )
        case ir.Allocate(buffer):
            return replace(context, buffers=context.buffers | {buffer})
    return context


def _violation(statement: Statement, context: _Context) -> str | None:
    match statement:
        case ir.Store(buffer, _, value):
            is_word = value.dtype is dtypes.uint32 and buffer.dtype.bits < 32
            if not is_word and value.dtype is not buffer.dtype:
                return f"a {value.dtype} is stored in {buffer.name}, which holds {buffer.dtype}"
        case _ if context.in_vector:
            return "a vector loop holds a statement that is not a store"
        case ir.For(variable) if variable in context.bound:
            return f"{variable} is bound twice"
        case ir.For(variable, _, kind) if kind.is_static and not isinstance(variable.extent, int):
            return f"the {kind} loop over {variable} has no constant bound"
        case ir.Parallel() if context.in_loop:
            return "a parallel loop is inside another loop"
        case ir.Allocate(buffer) if dims.varies(buffer.elements):
            return f"the size of {buffer.name} depends on a loop variable"
        case ir.Allocate(buffer) if buffer.scope is Scope.SHARED and context.in_loop:
            return f"{buffer.name} is shared by all threads, but is allocated in a loop"
        case ir.Barrier() if context.in_thread:
            return "a barrier is inside a thread loop, where some threads may miss it"
    return None


def _undefined_use(statement: Statement, context: _Context) -> str | None:
    atoms: set[Atom] = set()
    buffers: set[te.Source] = set()
    for operand in _operands(statement):
        if isinstance(operand, Buffer):
            buffers.add(operand)
        elif isinstance(operand, te.Expr):
            atoms |= operand.atoms
            buffers.update(load.source for load in operand.loads)
        else:
            atoms |= dims.atoms(operand)
    if unbound := [str(x) for x in atoms - context.bound if isinstance(x, Variable | Symbol)]:
        return f"{min(unbound)} is not bound"
    return min((f"{x.name} is not allocated" for x in buffers - context.buffers), default=None)


def _operands(statement: Statement) -> tuple[Buffer | te.Expr | Dim, ...]:
    match statement:
        case ir.Store(buffer, offset, value):
            return buffer, offset, value
        case ir.For(extent=extent):
            return (extent,)
        case ir.If(condition):
            return condition.margins
        case ir.When(test) | ir.While(test):
            return (test,)
        case ir.Prefetch(buffer, byte):
            return buffer, byte
        case ir.Transpose(buffer) | ir.WarpReduce(buffer):
            return (buffer,)
        case ir.AmxAccumulate(_, result, rows, columns):
            return *result, rows, columns
        case ir.AmxProduct(left, right, depth):
            return *left, *right, depth
    return sum(ir.accesses(statement), ())
