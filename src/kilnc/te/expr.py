"""Scalar expressions: immutable, interned nodes. `simplify` builds them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from kilnc.base import dims, dtypes
from kilnc.base.dims import Atom, Bounds, Condition, Dim, Interned, Limits, Shape, Variable, derived
from kilnc.base.dtypes import DType, Number, TypeLike
from kilnc.base.errors import ExpressionError

Operand: TypeAlias = "Expr | Dim | Number | Condition"
_Binary: TypeAlias = "Callable[[Expr, Operand], Expr]"


class Source:
    """What a `Load` reads: a tensor, or after lowering a flat buffer."""

    name: str
    shape: Shape
    dtype: DType


class Expr(metaclass=Interned):
    dtype: DType
    __array_ufunc__ = None  # Makes a NumPy scalar on the left defer to the operators below.

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

    @property
    def own_dims(self) -> Shape:
        """The indices and sizes in this node, apart from those of its children."""
        return ()

    @derived
    def atoms(self) -> frozenset[Atom]:
        return frozenset().union(
            *map(dims.atoms, self.own_dims), *(child.atoms for child in self.children)
        )

    @derived
    def loads(self) -> tuple[Load, ...]:
        """Every distinct load, in a stable order, with those inside indices."""
        return self._inner_loads()

    def _inner_loads(self) -> tuple[Load, ...]:
        lookups = (atom for dim in self.own_dims for atom in lookups_in(dim))
        parts = (*self.children, *(lookup.value for lookup in lookups))
        return tuple(dict.fromkeys([load for part in parts for load in part.loads]))

    def __bool__(self) -> bool:
        raise ExpressionError(
            f"{self} is decided at run time. Branch with te.where, combine conditions with & | ~, "
            "and use te.minimum and te.maximum for min and max."
        )

    def __float__(self) -> float:
        raise ExpressionError(f"{self} is known only at run time. Use te's functions on it.")

    # Operators simplify as they build, and the simplifier needs these nodes. See `operators.py`.
    astype: ClassVar[Callable[[Expr, TypeLike], Expr]]
    __add__: ClassVar[_Binary]
    __radd__: ClassVar[_Binary]
    __sub__: ClassVar[_Binary]
    __rsub__: ClassVar[_Binary]
    __mul__: ClassVar[_Binary]
    __rmul__: ClassVar[_Binary]
    __truediv__: ClassVar[_Binary]
    __rtruediv__: ClassVar[_Binary]
    __floordiv__: ClassVar[_Binary]
    __mod__: ClassVar[_Binary]
    __pow__: ClassVar[_Binary]
    __lshift__: ClassVar[_Binary]
    __rlshift__: ClassVar[_Binary]
    __rshift__: ClassVar[_Binary]
    __and__: ClassVar[_Binary]
    __or__: ClassVar[_Binary]
    __xor__: ClassVar[_Binary]
    __lt__: ClassVar[_Binary]
    __le__: ClassVar[_Binary]
    __gt__: ClassVar[_Binary]
    __ge__: ClassVar[_Binary]
    __eq__: ClassVar[_Binary]  # type: ignore[assignment]
    __ne__: ClassVar[_Binary]  # type: ignore[assignment]
    __neg__: ClassVar[Callable[[Expr], Expr]]
    __abs__: ClassVar[Callable[[Expr], Expr]]
    __invert__: ClassVar[Callable[[Expr], Expr]]


@dataclass(frozen=True, eq=False, repr=False)
class Const(Expr):
    value: Number
    dtype: DType
    text: str  # Keeps -0.0 apart from 0.0, which compare equal.


@dataclass(frozen=True, eq=False, repr=False)
class IndexValue(Expr):
    """An index or a size, used as a number."""

    index: Dim
    dtype = dtypes.int64

    @property
    def own_dims(self) -> Shape:
        return (self.index,)


@dataclass(frozen=True, eq=False, repr=False)
class Load(Expr):
    """In the loop IR, a load of a wider type than its buffer reads a whole 32-bit word."""

    source: Source
    indices: Shape
    dtype: DType

    @property
    def own_dims(self) -> Shape:
        return self.indices

    @property
    def loads(self) -> tuple[Load, ...]:
        """Not cached: a load that held itself would live until the garbage collector runs."""
        return (*self._inner_loads(), self)


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Expr):
    """An operation of `primitives`. A strict one is never contracted into an FMA."""

    operation: str
    operands: tuple[Expr, ...]
    dtype: DType
    strict: bool

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.operands


@dataclass(frozen=True, eq=False, repr=False)
class Intrinsic(Expr):
    """An instruction that no algebra applies to. Most are formed by passes over loops."""

    name: str
    operands: tuple[Expr, ...]
    dtype: DType

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.operands


@dataclass(frozen=True, eq=False, repr=False)
class Guard(Expr):
    """A branch on indices. The side not taken is not evaluated, so it may load out of bounds."""

    condition: Condition
    then: Expr
    otherwise: Expr
    dtype: DType

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.then, self.otherwise

    @property
    def own_dims(self) -> Shape:
        return self.condition.margins


@dataclass(frozen=True, eq=False, repr=False)
class Parameter(Expr):
    """One of the two values that a `Combiner` joins."""

    name: str
    dtype: DType


@dataclass(frozen=True, eq=False)
class Combiner(metaclass=Interned):
    """A reduction's binary operation and its identity."""

    name: str  # A primitive's name, or "reduce" for a user's function.
    left: Parameter
    right: Parameter
    body: Expr
    identity: Const
    __call__: ClassVar[Callable[[Combiner, Expr, Expr], Expr]]

    def __str__(self) -> str:
        is_primitive = self.name != "reduce"
        return self.name if is_primitive else f"({self.body} from {self.identity})"


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Expr):
    """`body` over all values of `axes`, combined. A strict reduction keeps their order."""

    combiner: Combiner
    body: Expr
    axes: tuple[Variable, ...]
    dtype: DType
    strict: bool

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.body,)


@dataclass(frozen=True, eq=False, repr=False)
class Put(Expr):
    """The body of an in-place update, such as a scatter: `value` is stored to `place`.

    That happens for each value of the tensor's axes in turn, so loading `place` sees earlier puts.
    """

    place: Load
    value: Expr
    dtype: DType

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.place, self.value


@dataclass(frozen=True, eq=False)
class Lookup(Atom, metaclass=Interned):
    """A bounds-checked index, such as a gather's: one out of range is a run-time error."""

    value: Expr
    extent: Dim
    wraps: bool  # Negative indices count from the end, as in ONNX.
    varies = True

    def __str__(self) -> str:
        return f"{'checked' if self.wraps else 'bounded'}({self.value}, {self.extent})"

    @derived
    def atoms(self) -> frozenset[Atom]:
        return self.value.atoms | dims.atoms(self.extent) | {self}

    def find_limits(self) -> Limits:
        return 0, max(dims.limits(self.extent)[1] - 1, 0)

    def find_bounds(self) -> Bounds:
        return 0, self.extent - 1


def lookups_in(dim: Dim) -> list[Lookup]:
    found = [atom for atom in dims.atoms(dim) if isinstance(atom, Lookup)]
    return found and sorted(found, key=str)
