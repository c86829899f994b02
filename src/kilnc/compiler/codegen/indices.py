"""Sizes and indices as instructions, with loop-invariant terms hoisted as far out as possible."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from kilnc.base import dims
from kilnc.base.dims import Atom, Condition, Dim, Polynomial
from kilnc.base.dims.polynomial import Monomial
from kilnc.compiler.codegen.builder import Builder, Lines, Value
from kilnc.te import Lookup

_FROM_DATA = sys.maxsize  # The depth of an index that reads memory, and so is never reused.


@dataclass
class _Loop:
    preheader: Lines  # The insertion point just ahead of the loop.
    hoisted: dict[Hashable, Value] = field(default_factory=dict)


class IndexEmitter:
    """Call it with a `Dim` for its int64 value. With `saturate`, overflow does not wrap around."""

    def __init__(
        self,
        builder: Builder,
        lookup: Callable[[Lookup], Value] | None = None,
        saturate: bool = False,
    ) -> None:
        self.builder = builder
        self.lookup = lookup
        self.saturate = saturate
        self.bound: dict[Atom, tuple[Value, int]] = {}  # With the loop depth of the binding.
        self.loops: list[_Loop] = []

    def bind_lanes(self, variable: Atom, count: int) -> None:
        if variable not in self.bound:  # The same constant in every vector loop, at any depth.
            self.bound[variable] = self.builder.constant_vector(range(count), "i64"), 0

    def bind(self, atom: Atom, value: Value) -> None:
        if atom in self.bound and self.bound[atom][0].name != value.name:
            self.builder.forget()
        self.bound[atom] = value, len(self.loops)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Enter this just before emitting a loop, so that terms can be hoisted out of the loop."""
        self.loops.append(_Loop(self.builder.insertion_point()))
        yield
        self.loops.pop()

    def condition(self, condition: Condition) -> Value:
        result = self.builder.constant(1, "i1")
        for number, margin in enumerate(map(dims.without_division, condition.margins)):
            holds = self._is_nonnegative(margin)
            result = result & holds if number else holds
        return result

    def _is_nonnegative(self, margin: Dim) -> Value:
        """What is linear in the lanes is compared in 32 bits, which takes half the registers."""
        lane = next(
            (x for x in dims.atoms(margin) if x in self.bound and self.is_vector(x.dim)), None
        )
        slope, rest = (lane and dims.split_linear(margin, lane)) or (0, margin)
        if not (lane and slope in (1, -1)) or self.depth(rest) == _FROM_DATA:
            return self(margin) >= 0
        count = self.bound[lane][0].lanes
        near = self(rest).intrinsic("smax", -count).intrinsic("smin", count).to("trunc", "i32")
        steps = [-at if slope == 1 else at for at in range(count)]
        return self.builder.constant_vector(steps, "i32") <= near

    def __call__(self, dim: Dim) -> Value:
        if isinstance(dim, int):
            return self.builder.constant(dim)
        if (atom := dims.as_atom(dim)) in self.bound:
            return self.bound[atom][0]
        return self.hoisted(dim, dim, lambda: self._sum(dim))

    def hoisted(self, key: Hashable, dim: Dim, compute: Callable[[], Value]) -> Value:
        """A value that depends only on `dim`, computed once and outside as many loops as can be."""
        if (known := self.builder.computed.get(key)) is not None:
            return known
        if (depth := self.depth(dim)) == _FROM_DATA:
            return compute()
        if depth >= len(self.loops):
            value = compute()
        else:
            if key not in (loop := self.loops[depth]).hoisted:
                with self.builder.inserting_at(loop.preheader):
                    loop.hoisted[key] = compute()
            value = loop.hoisted[key]
        self.builder.computed[key] = value
        return value

    def depth(self, dim: Dim) -> int:
        """How many of the open loops `dim` may vary in."""
        return self._depth(dims.atoms(dim))

    def is_vector(self, dim: Dim) -> bool:
        return any(atom in self.bound and self.bound[atom][0].lanes > 1 for atom in dims.atoms(dim))

    def _depth(self, atoms: frozenset[Atom]) -> int:
        depth = 0
        for atom in atoms:
            if type(atom) is Lookup:
                return _FROM_DATA
            if atom in self.bound:
                depth = max(depth, self.bound[atom][1])
        return depth

    def _sum(self, dim: Polynomial) -> Value:
        """(n + 2)*i + j + 1, in that order: invariant terms first, and each variable only once."""
        if constant := dim.terms.get((), 0):
            return self._add(self(dim - constant), self(constant))
        if atom := dims.as_atom(dim):
            return self._atom(atom)
        depths = {atom: self._depth(atom.atoms) for monomial in dim.terms for atom in monomial}
        factor = max(depths, key=lambda atom: (depths[atom], atom.varies))
        scale: dict[Monomial, int] = {}
        rest: dict[Monomial, int] = {}
        for monomial, coefficient in dim.terms.items():
            if factor in monomial:
                at = monomial.index(factor)
                scale[monomial[:at] + monomial[at + 1 :]] = coefficient
            else:
                rest[monomial] = coefficient
        first, term = self(dims.from_terms(rest)), self(factor.dim)
        if scale != {(): 1}:
            term = self._multiply(term, self(dims.from_terms(scale)))
        return self._add(first, term) if rest else term

    def _add(self, left: Value, right: Value) -> Value:
        return left.intrinsic("sadd.sat", right) if self.saturate else left + right

    def _multiply(self, left: Value, right: Value) -> Value:
        if self.saturate:
            scale = self.builder.i32(0)
            return self.builder.call("@llvm.smul.fix.sat.i64", "i64", [left, right, scale])
        return left * right

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Lookup) and self.lookup:
            return self.lookup(atom)
        left, right = map(self, atom.operands)
        match atom:
            case dims.Minimum():
                return left.intrinsic("smin", right)
            case dims.Maximum():
                return left.intrinsic("smax", right)
            case dims.Broadcast():
                return self.builder.select(left.equals(1), right, left)
        assert isinstance(atom, dims.FloorDiv | dims.Mod)
        divisor = self(dims.maximum(atom.divisor, 1))  # Hoisted code runs for empty loops too.
        if dims.is_nonnegative(atom.value):
            largest = max(dims.limits(operand)[1] for operand in atom.operands)
            quotient = self.divide(left, divisor, largest)
        else:  # For a negative x, x // d is ~(~x // d).
            sign = self.builder.binary("ashr", left, 63)
            quotient = ((left ^ sign) // divisor) ^ sign
        return quotient if isinstance(atom, dims.FloorDiv) else left - quotient * divisor

    def divide(self, value: Value, divisor: Value, largest: float) -> Value:
        """Both operands lie between 0 and `largest`."""
        return value // divisor
