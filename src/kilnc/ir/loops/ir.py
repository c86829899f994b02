"""The loop IR: statements over flat buffers. Scalar values are `te` expressions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple, TypeAlias

from kilnc import te
from kilnc.base import dims
from kilnc.base.dims import Atom, Condition, Dim, Shape, Symbol, Variable
from kilnc.base.dtypes import DType
from kilnc.base.target import DotInstruction

Statement: TypeAlias = (
    "For | Parallel | If | When | While | Allocate | Store | Prefetch | Transpose | AmxAccumulate"
    " | AmxProduct | Barrier | AsyncCopies | AsyncCopy | WarpReduce | WarpMma"
)
Block: TypeAlias = "tuple[Statement, ...]"

MAX_INTERLEAVED = 4  # Strides up to this use shuffles. Longer strides need gathers and scatters.


class Scope(StrEnum):
    ARGUMENT = "argument"
    SHARED = "shared"  # Scratch memory that all threads see. On a GPU it is global memory.
    BLOCK = "block"  # A GPU's shared memory, which the threads of one block see.
    THREAD = "thread"  # Scratch memory of one thread.
    STACK = "stack"
    REGISTER = "register"  # Once loops are unrolled, every offset into it is a constant.


class Kind(StrEnum):
    SERIAL = "serial"
    PARALLEL = "parallel"  # On a GPU, each iteration is a block.
    THREAD = "thread"  # Each iteration is a thread of a GPU's block.
    UNROLLED = "unrolled"
    VECTOR = "vector"
    TENSOR = "tensor"  # With its inner loops, one dot-product instruction. Serial if none fits.

    def __init__(self, name: str) -> None:
        # A static loop has code or a lane for each iteration, so its extent needs a constant bound.
        self.is_static = name not in ("serial", "parallel", "thread")


@dataclass(frozen=True, eq=False)
class Buffer(te.Source):
    name: str
    shape: Shape  # Always of rank 1.
    dtype: DType
    scope: Scope
    is_padded: bool = False  # Its rows have room for whole vectors, so stores need no mask.
    has_slack: bool = False  # A vector that begins inside it may be read whole.

    @property
    def elements(self) -> Dim:
        return self.shape[0]

    def __getitem__(self, offset: Dim) -> te.Load:
        return te.Load(self, (offset,), self.dtype)


class _WithExpressions:
    """From Python 3.13 on, a dataclass's own `==` would ask for the truth of `x == x`."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))


@dataclass(frozen=True)
class For:
    """`extent` is at most `variable.extent`. A vector loop masks the lanes beyond `extent`."""

    variable: Variable
    extent: Dim
    kind: Kind
    body: Block


class Parts(NamedTuple):
    """At run time a task may be cut into `total` parts, of which a thread runs `first` to `end`."""

    first: Variable
    end: Variable
    total: Variable


@dataclass(frozen=True)
class Parallel:
    """One task for each combination of the variables, the last of them varying fastest."""

    variables: tuple[Variable, ...]
    body: Block
    work: Dim | None = None  # The operations of all tasks, which bound the threads worth waking.
    divisible: Variable | None = None  # A serial loop in the body whose iterations are independent.
    parts: Parts | None = None  # Once `divide_tasks` has made that loop keep to them.


@dataclass(frozen=True)
class If:
    condition: Condition
    body: Block
    otherwise: Block = ()


@dataclass(frozen=True, eq=False)
class When(_WithExpressions):
    """A branch on data. Only sequential kernels have these, and `While`."""

    condition: te.Expr
    body: Block


@dataclass(frozen=True, eq=False)
class While(_WithExpressions):
    condition: te.Expr
    body: Block


@dataclass(frozen=True)
class Allocate:
    buffer: Buffer
    body: Block


@dataclass(frozen=True)
class Streaming:
    """Makes a store non-temporal, so that whole vectors bypass the caches."""

    when: Condition  # On sizes.
    piece: int  # Bytes for each store. An address with less alignment gets an ordinary store.


@dataclass(frozen=True, eq=False)
class Store(_WithExpressions):
    """`buffer[offset] = value`, or with a combiner such as a sum, `buffer[offset] += value`.

    In a vector loop that `offset` does not depend on, all lanes are combined into one element.
    A value wider than the buffer's elements is the 32-bit word that begins at `offset`. The
    operands of an `interleave` value are stored in consecutive elements, from `offset` on.
    """

    buffer: Buffer
    offset: Dim
    value: te.Expr
    combine: te.Combiner | None = None
    strict: bool = False  # The combiner must not be contracted into an FMA.
    partial: bool = False  # The lanes hold partial results, so masked lanes must not change.
    streams: Streaming | None = None


@dataclass(frozen=True)
class Prefetch:
    """A cache hint. `byte` may lie outside the buffer."""

    buffer: Buffer
    byte: Dim


@dataclass(frozen=True)
class Transpose:
    """Transpose in place a square of registers, each of which holds `lanes` elements."""

    buffer: Buffer
    lanes: int


class StridedRows(NamedTuple):
    """A matrix in memory: contiguous rows, `pitch` elements apart."""

    buffer: Buffer
    offset: Dim
    pitch: Dim

    def map(self, function: Callable[[Dim], Dim]) -> StridedRows:
        return StridedRows(self.buffer, function(self.offset), function(self.pitch))


@dataclass(frozen=True)
class AmxAccumulate:
    """Zero AMX tiles, add each `AmxProduct` of `body` to them, and store them to `result`."""

    dot: DotInstruction
    result: StridedRows
    rows: Dim
    columns: Dim
    body: Block


@dataclass(frozen=True)
class AmxProduct:
    """Each row of `left` has `depth` elements. Each row of `right` has a word for each column."""

    left: StridedRows
    right: StridedRows
    depth: Dim


@dataclass(frozen=True)
class Barrier:
    """A block's threads wait for one another, and for all but the last `pending` `AsyncCopies`."""

    pending: int | None = None


@dataclass(frozen=True)
class AsyncCopies:
    """A group of stores, printed as `fetch`, that need not complete until a barrier awaits it."""

    body: Block


@dataclass(frozen=True, eq=False)
class AsyncCopy(_WithExpressions):
    """`cp.async` of `count` elements to shared memory. It writes zeros where `when` fails."""

    destination: te.Load
    source: te.Load
    count: int
    when: Condition


@dataclass(frozen=True)
class WarpReduce:
    """An all-reduce, across a warp, of the one element that each thread has in `buffer`."""

    buffer: Buffer
    combiner: te.Combiner


@dataclass(frozen=True, eq=False)
class MmaOperand(_WithExpressions):
    """A tensor core's operand. A line is a row of the left operand, or a column of the right."""

    first: te.Load
    line_stride: Dim
    term_stride: Dim  # Along the reduction axis.


@dataclass(frozen=True)
class WarpMma:
    """`mma.sync` into 16 x 8 sums. Each thread holds two adjacent sums in each 8 x 8 half."""

    dot: DotInstruction
    sums: tuple[te.Load, ...]
    operands: tuple[MmaOperand, ...]


@dataclass(frozen=True)
class Function:
    arguments: tuple[Buffer, ...]
    sizes: tuple[Symbol, ...]
    body: Block


def loop(variable: Variable, extent: Dim, kind: Kind, body: Block) -> Block:
    if not body or dims.limits(extent)[1] <= 0:
        return ()
    return (For(variable, extent, kind, body),)


def branch(condition: Condition, body: Block, otherwise: Block = ()) -> Block:
    if condition.always or condition.never:
        return body if condition.always else otherwise
    return (If(condition, body, otherwise),) if body or otherwise else ()


def concatenate(blocks: Iterable[Block]) -> Block:
    return tuple(statement for block in blocks for statement in block)


def children(statement: Statement) -> Block:
    return (*getattr(statement, "body", ()), *getattr(statement, "otherwise", ()))


def map_bodies(statement: Statement, function: Callable[[Block], Block]) -> Statement:
    match statement:
        case If(condition, body, otherwise):
            return If(condition, function(body), function(otherwise))
        case For() | Parallel() | When() | While() | Allocate() | AmxAccumulate() | AsyncCopies():
            return replace(statement, body=function(statement.body))
    return statement


def walk(block: Block) -> Iterator[Statement]:
    for statement in block:
        yield statement
        yield from walk(children(statement))


def stores(block: Block) -> list[Store]:
    return [statement for statement in walk(block) if isinstance(statement, Store)]


def rewrite(block: Block, rule: Callable[[Statement], Statement | Block | None]) -> Block:
    """Replace statements by what `rule` returns, top down. It descends only where that is None."""
    result: list[Statement] = []
    for statement in block:
        if (new := rule(statement)) is None:
            new = map_bodies(statement, lambda body: rewrite(body, rule))
        result += new if isinstance(new, tuple) else [new]
    return tuple(result)


def buffer_and_offset(load: te.Load) -> tuple[Buffer, Dim]:
    assert isinstance(load.source, Buffer)
    return load.source, load.indices[0]


def accesses(statement: Statement) -> tuple[tuple[te.Load, ...], tuple[te.Load, ...]]:
    """The elements that a GPU statement reads and writes, not counting its children's."""
    match statement:
        case Store(buffer, offset, value, combine):
            written = (buffer[offset],)
            return value.loads + written[0].loads[:-1] + written * bool(combine), written
        case When(condition) | While(condition):
            return condition.loads, ()
        case AsyncCopy(destination, source):
            return (source,), (destination,)
        case WarpMma(_, sums, operands):
            return (*sums, *(operand.first for operand in operands)), sums
    return (), ()


def accessed_buffers(block: Block) -> tuple[set[Buffer], set[Buffer]]:
    """The buffers that GPU statements read, and the buffers that they write."""
    pairs = list(map(accesses, walk(block)))
    reads, writes = ({buffer_and_offset(x)[0] for pair in pairs for x in pair[at]} for at in (0, 1))
    return reads, writes


def substitute(block: Block, mapping: Mapping[Atom, Dim]) -> Block:
    """Replace atoms throughout, dropping the loops and branches that this empties."""

    def index(dim: Dim) -> Dim:
        return dims.substitute(dim, mapping)

    def inside(body: Block) -> Block:
        return substitute(body, mapping)

    def moved(load: te.Load) -> te.Load:
        return te.Load(load.source, tuple(map(index, load.indices)), load.dtype)

    def rule(statement: Statement) -> Statement | Block | None:
        match statement:
            case For(variable, extent, kind, body):
                return loop(variable, index(extent), kind, inside(body))
            case If(condition, body, otherwise):
                return branch(condition.map(index), inside(body), inside(otherwise))
            case Store(buffer, offset, value, combine, strict, partial, streams):
                value = te.substitute(value, mapping)
                return Store(buffer, index(offset), value, combine, strict, partial, streams)
            case When(test, body) | While(test, body):
                return type(statement)(te.substitute(test, mapping), inside(body))
            case Prefetch(buffer, byte):
                return Prefetch(buffer, index(byte))
            case AmxAccumulate(dot, result, rows, columns, body):
                shape = index(rows), index(columns)
                return AmxAccumulate(dot, result.map(index), *shape, inside(body))
            case AmxProduct(left, right, depth):
                return AmxProduct(left.map(index), right.map(index), index(depth))
            case AsyncCopy(destination, source, count, when):
                return AsyncCopy(moved(destination), moved(source), count, when.map(index))
            case WarpMma(dot, sums, operands):
                operands = tuple(replace(x, first=moved(x.first)) for x in operands)
                return WarpMma(dot, tuple(map(moved, sums)), operands)
        return None

    return rewrite(block, rule)
