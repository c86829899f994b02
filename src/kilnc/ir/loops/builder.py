"""Writing the loop IR directly, for sequential kernels: those that are no tensor expressions.

    with loops.parallel(rows) as row:
        at = loops.variable("at", 0)
        with loops.repeat_while(x[row, at.value] > 0):
            at.set(at.value + 1)
        result[row] = at.value

Values are `te` expressions, which are evaluated anew in each statement that has them. Assign one to
a variable to keep it. An index that is an expression is bounds-checked, as everywhere else.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from kilnc import te
from kilnc.base import dims, dtypes
from kilnc.base.dims import Dim, Shape, Symbol, Variable
from kilnc.base.dtypes import DType
from kilnc.ir.loops import ir
from kilnc.ir.loops.ir import Block, Buffer, Kind, Scope, Statement
from kilnc.te import Expr, Operand

Index: TypeAlias = "Dim | Expr"


@dataclass(frozen=True)
class Array:
    """A dense, row-major tensor in a buffer. One of rank 0 is a variable."""

    loops: LoopBuilder
    buffer: Buffer
    shape: Shape
    start: Dim = 0

    def _offset(self, at: Index | tuple[Index, ...]) -> Dim:
        pairs = zip(at if isinstance(at, tuple) else (at,), self.shape, strict=True)
        indices = [te.lookup(i, n, wraps=False) if isinstance(i, Expr) else i for i, n in pairs]
        return self.start + dims.flatten(indices, self.shape)

    def __getitem__(self, at: Index | tuple[Index, ...]) -> Expr:
        return self.buffer[self._offset(at)]

    def __setitem__(self, at: Index | tuple[Index, ...], value: Operand) -> None:
        stored = te.as_expr(value, self.buffer.dtype)
        self.loops.append(ir.Store(self.buffer, self._offset(at), stored))

    @property
    def value(self) -> Expr:
        return self[()]

    def set(self, value: Operand) -> None:
        self[()] = value


class LoopBuilder:
    def __init__(self, tensors: Sequence[te.Tensor], has_thread_scratch: bool) -> None:
        """Without scratch memory for each thread, as on a GPU, each task gets its own part."""
        self.arguments = [
            Array(self, Buffer(x.name, (dims.product(x.shape),), x.dtype, Scope.ARGUMENT), x.shape)
            for x in tensors
        ]
        self._has_thread_scratch = has_thread_scratch
        self._blocks: list[list[Statement | Buffer]] = [[]]  # A buffer lives to its block's end.
        self._names = [x.name for x in tensors]
        self._task = Variable("task", 1)

    def function(self, sizes: tuple[Symbol, ...]) -> ir.Function:
        arguments = tuple(array.buffer for array in self.arguments)
        return ir.Function(arguments, sizes, _nested(self._blocks[0]))

    def append(self, statement: Statement) -> None:
        self._blocks[-1].append(statement)

    def _name(self, name: str) -> str:
        self._names.append(te.unused_name(name, self._names))
        return self._names[-1]

    def variable(self, name: str, initial: Operand) -> Array:
        """It has the type of `initial`, which for an index or a whole number is int64."""
        dtype = initial.dtype if isinstance(initial, Expr) else dtypes.int64
        self._blocks[-1].append(buffer := Buffer(self._name(name), (1,), dtype, Scope.REGISTER))
        (variable := Array(self, buffer, ())).set(initial)
        return variable

    def array(self, name: str, length: Dim, dtype: DType) -> Array:
        """Uninitialized scratch memory of the current task."""
        if self._has_thread_scratch:
            buffer = Buffer(self._name(name), (length,), dtype, Scope.THREAD)
            self._blocks[-1].append(buffer)
            return Array(self, buffer, (length,))
        buffer = Buffer(self._name(name), (length * self._task.extent,), dtype, Scope.SHARED)
        self._blocks[0].append(buffer)
        return Array(self, buffer, (length,), length * self._task.index)

    @contextmanager
    def _block(self, around: Callable[[Block], Statement]) -> Iterator[None]:
        self._blocks.append([])
        yield
        body = _nested(self._blocks.pop())
        self.append(around(body))

    @contextmanager
    def parallel(self, count: Dim) -> Iterator[Dim]:
        """The outermost loop, whose iterations are tasks for the thread pool."""
        task = self._task = Variable("task", count)
        with self._block(lambda body: ir.Parallel((task,), body)):
            yield task.index

    @contextmanager
    def count_to(self, name: str, count: Dim, stop: Dim | None = None) -> Iterator[Dim]:
        """`count` must be a size. `stop` may depend on outer loops, and ends this one sooner."""
        counter, extent = Variable(self._name(name), count), count if stop is None else stop
        with self._block(lambda body: ir.For(counter, extent, Kind.SERIAL, body)):
            yield counter.index

    @contextmanager
    def lanes(self, width: int, active: Dim) -> Iterator[Dim]:
        """A vector loop, which may hold only stores to arrays."""
        lane = Variable(self._name("lane"), width)
        with self._block(lambda body: ir.For(lane, dims.minimum(width, active), Kind.VECTOR, body)):
            yield lane.index

    def when(self, condition: Expr) -> AbstractContextManager[None]:
        return self._block(lambda body: ir.When(condition, body))

    def repeat_while(self, condition: Expr) -> AbstractContextManager[None]:
        return self._block(lambda body: ir.While(condition, body))


def _nested(items: list[Statement | Buffer]) -> Block:
    block: Block = ()
    for item in reversed(items):
        block = (ir.Allocate(item, block),) if isinstance(item, Buffer) else (item, *block)
    return block
