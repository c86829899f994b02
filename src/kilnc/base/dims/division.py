"""Floor division and modulo by a positive size, which vanish wherever intervals allow."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kilnc.base.dims.interning import Interned
from kilnc.base.dims.intervals import Minimum, bounds, is_within
from kilnc.base.dims.memoization import memoized
from kilnc.base.dims.polynomial import (
    Atom,
    Bounds,
    Dim,
    Limits,
    Monomial,
    Shape,
    as_atom,
    atoms,
    from_terms,
    limits,
    product,
    split_linear,
    terms,
    varies,
)


@dataclass(frozen=True, eq=False)
class _Division(Atom, metaclass=Interned):
    value: Dim
    divisor: Dim

    @property
    def operands(self) -> Shape:
        return self.value, self.divisor

    def infix(self, operator: str) -> str:
        left, right = (
            str(dim) if isinstance(dim, int) or as_atom(dim) else f"({dim})"
            for dim in self.operands
        )
        return f"({left} {operator} {right})"


class FloorDiv(_Division):
    def __str__(self) -> str:
        return self.infix("//")

    def rebuild(self, *operands: Dim) -> Dim:
        return floordiv(*operands)

    def find_limits(self) -> Limits:
        low, high = limits(self.value)
        if not isinstance(self.divisor, int):
            return min(low, 0), max(high, 0)
        return (
            low if math.isinf(low) else low // self.divisor,
            high if math.isinf(high) else high // self.divisor,
        )

    def find_bounds(self) -> Bounds:
        low, high = bounds(self.value)
        if high is not None and (exact := divide_exactly(high + 1, self.divisor)) is not None:
            high = exact - 1
        elif high is not None:
            high = floordiv(high, self.divisor)
        return None if low is None else floordiv(low, self.divisor), high


class Mod(_Division):
    def __str__(self) -> str:
        return self.infix("%")

    def rebuild(self, *operands: Dim) -> Dim:
        return mod(*operands)

    def find_limits(self) -> Limits:
        return 0, max(limits(self.divisor)[1] - 1, 0)

    def find_bounds(self) -> Bounds:
        return 0, self.divisor - 1


def _long_division(value: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """A quotient and a remainder, the quotient taking every term that the divisor divides."""
    leading, leading_coefficient = next(iter(terms(divisor).items()))
    quotient: dict[Monomial, int] = {}
    for monomial, coefficient in terms(value).items():
        if not monomial and isinstance(divisor, int):
            quotient[()] = coefficient // divisor
        elif coefficient % leading_coefficient == 0:
            rest = list(monomial)
            for atom in leading:
                if atom not in rest:
                    break
                rest.remove(atom)
            else:
                quotient[tuple(rest)] = coefficient // leading_coefficient
    whole = from_terms(quotient)
    return whole, value - whole * divisor


def divide_exactly(value: Dim, divisor: Dim) -> Dim | None:
    if divisor == 0:
        return None
    quotient, remainder = _long_division(value, divisor)
    return quotient if remainder == 0 else None


def _digits(value: Dim, divisor: Dim) -> Iterator[tuple[Dim, Dim, Dim, Dim]]:
    """Ways to write `value` as `high * base + low` with `0 <= low < base`.

    `base` divides `divisor`. Each way is `(high, low, base, divisor / base)`.
    """
    if len(terms(divisor)) != 1:
        return
    ((factors, scale),) = terms(divisor).items()
    bases = {
        from_terms({tuple((Counter(factors) & Counter(monomial)).elements()): common})
        for monomial, coefficient in terms(value).items()
        if monomial
        for common in _common_divisors(coefficient, scale, value)
    }
    for base in sorted(bases - {1, divisor}, key=lambda base: (-len(str(base)), str(base))):
        high, low = _long_division(value, base)
        if high != 0 and is_within(low, base):
            yield high, low, base, _long_division(divisor, base)[0]


def _common_divisors(coefficient: int, divisor: int, value: Dim) -> set[int]:
    own = math.gcd(coefficient, divisor)
    return {math.gcd(own, other) for other in terms(value).values()} | {own}


@memoized(1 << 14)
def floordiv(value: Dim, divisor: Dim) -> Dim:
    """`value // divisor`. Dividing by zero gives zero: it happens only in empty tensors."""
    assert not varies(divisor), "a divisor is a size"
    if divisor in (0, 1):
        return value * divisor
    whole, rest = _long_division(value, divisor)
    if rest == 0 or is_within(rest, divisor):
        return whole
    if is_within(value, divisor):
        return 0
    for high, _, _, remaining in _digits(rest, divisor):
        return whole + floordiv(high, remaining)  # (8*i + j) // 32  ->  i // 4, for j < 8
    for monomial, coefficient in terms(rest).items():
        match monomial, coefficient:
            case (FloorDiv(inner, first) as atom,), 1 if (
                isinstance(rest - atom.dim, int) or atom.varies
            ):
                # (i // 4 + j) // 8  ->  (i + 4*j) // 32
                return whole + floordiv(inner + (rest - atom.dim) * first, first * divisor)
    match as_atom(rest):
        case Mod(inner, period) if count := divide_exactly(period, divisor):
            return whole + mod(floordiv(inner, divisor), count)  # i % 32 // 8  ->  i // 8 % 4
    quotient = FloorDiv(rest, divisor)
    least, most = quotient.limits
    return whole + (int(least) if least == most else quotient.dim)


@memoized(1 << 14)
def mod(value: Dim, divisor: Dim) -> Dim:
    if divisor == 0:
        return 0
    rest = _long_division(value, divisor)[1]
    if rest == 0 or is_within(rest, divisor):
        return rest
    if is_within(value, divisor):
        return value
    for high, low, base, remaining in _digits(rest, divisor):
        return mod(high, remaining) * base + low
    match as_atom(rest):
        case Mod(inner, period) if divide_exactly(period, divisor):
            return mod(inner, divisor)
    if isinstance(quotient := floordiv(rest, divisor), int):
        return rest - quotient * divisor
    return Mod(rest, divisor).dim


def ceil_div(value: Dim, divisor: Dim) -> Dim:
    return floordiv(value + (divisor - 1), divisor)


def round_up(value: Dim, multiple: int) -> Dim:
    return ceil_div(value, multiple) * multiple


@memoized(1 << 14)
def recombine(dim: Dim) -> Dim:
    """8 * (i // 8) + i % 8  ->  i"""
    for atom in (atom for monomial in terms(dim) for atom in monomial):
        if not isinstance(atom, Mod):
            continue
        quotient = floordiv(atom.value, atom.divisor)
        cancelled = _top_atoms(quotient) - atoms(atom.value) - atoms(atom.divisor)
        if cancelled and cancelled <= atoms(dim) and (parts := split_linear(dim, atom)):
            merged = parts[0] * (atom.value - quotient * atom.divisor) + parts[1]
            if cancelled.isdisjoint(_top_atoms(merged)):
                return recombine(merged)
    return dim


def without_division(margin: Dim) -> Dim:
    """The same sign, more cheaply in vector lanes: n - 1 - i // 9  ->  9*n - 1 - i"""
    for monomial, coefficient in terms(margin).items():
        match monomial, coefficient:
            case (FloorDiv(value, int(divisor)) as atom,), -1:
                return (margin + atom.dim + 1) * divisor - 1 - value
    return margin


def _top_atoms(dim: Dim) -> set[Atom]:
    return {atom for monomial in terms(dim) for atom in monomial}


def flatten(indices: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    """The row-major position of `indices` in `shape`."""
    position: Dim = 0
    for index, extent in zip(indices, shape, strict=True):
        position = recombine(position * extent + index)
    return position


def unflatten(position: Dim, shape: Sequence[Dim]) -> Shape:
    """The inverse of `flatten`, for a position that lies inside `shape`."""
    indices = [floordiv(position, product(shape[axis + 1 :])) for axis in range(len(shape))]
    outermost = next((axis for axis, extent in enumerate(shape) if extent != 1), None)
    return tuple(
        index if axis == outermost else mod(index, extent)
        for axis, (index, extent) in enumerate(zip(indices, shape, strict=True))
    )


def _congruence(dim: Dim, modulus: int) -> tuple[set[int], int]:
    """The values that `dim` can take, modulo some divisor of `modulus`."""
    found = {0}
    for monomial, coefficient in terms(dim).items():
        match monomial:
            case ():
                values, period = {1}, 0
            case (Minimum() as atom,):
                (left, one), (right, other) = (_congruence(x, modulus) for x in atom.operands)
                values, period = left | right, math.gcd(one, other)
            case _:
                values, period = {0}, 1
        modulus = math.gcd(modulus, coefficient * period)
        found = {(sum_ + coefficient * value) % modulus for sum_ in found for value in values}
    return found, modulus


def residues(dim: Dim, modulus: int) -> set[int]:
    """A set that holds every value that `dim % modulus` can take."""
    values, period = _congruence(dim, modulus)
    return {value + start for value in values for start in range(0, modulus, period)}


def is_multiple(dim: Dim, factor: int) -> bool:
    return _congruence(dim, factor) == ({0}, factor)


def direction(index: Dim, axis: Atom) -> int | None:
    """1 if `index` never falls as `axis` grows, -1 if it never rises, 0 if it ignores `axis`."""
    directions = set()
    for monomial, coefficient in terms(index).items():
        moving = [atom for atom in monomial if axis in atom.atoms]
        if not moving:
            continue
        if len(moving) > 1 or any(atom.limits[0] < 0 for atom in monomial if atom not in moving):
            return None
        inner = direction(moving[0].value, axis) if isinstance(moving[0], FloorDiv) else None
        if moving[0] is not axis and inner is None:
            return None
        directions.add((inner or 1) * (1 if coefficient > 0 else -1))
    return None if len(directions) > 1 else next(iter(directions), 0)
