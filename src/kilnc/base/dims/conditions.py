"""Conditions on indices and sizes: conjunctions of inequalities."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kilnc.base.dims.intervals import is_nonnegative, maximum, minimum
from kilnc.base.dims.polynomial import Atom, Dim, Shape, as_atom, product, terms


@dataclass(frozen=True)
class Condition:
    """The conjunction of `margin >= 0` over `margins`. Terms that provably hold are dropped."""

    margins: Shape = ()

    @staticmethod
    def of(margins: Iterable[Dim]) -> Condition:
        undecided = tuple(dict.fromkeys(margin for margin in margins if not is_nonnegative(margin)))
        return NEVER if any(is_nonnegative(-1 - dim) for dim in undecided) else Condition(undecided)

    @property
    def always(self) -> bool:
        return not self.margins

    @property
    def never(self) -> bool:
        return self == NEVER

    @property
    def pinned(self) -> dict[Atom, Dim]:
        """The atoms that it allows just one value, with that value."""
        starts = (
            (margin, terms(margin).get((), 0)) for margin in self.margins if -margin in self.margins
        )
        return {atom: -start for margin, start in starts if (atom := as_atom(margin - start))}

    def map(self, function: Callable[[Dim], Dim]) -> Condition:
        return Condition.of(map(function, self.margins))

    @property
    def flag(self) -> Dim:
        """1 where the condition holds, and 0 elsewhere."""
        return product(minimum(maximum(margin + 1, 0), 1) for margin in self.margins)

    def __and__(self, other: Condition) -> Condition:
        if not isinstance(other, Condition):
            return NotImplemented
        return Condition.of(self.margins + other.margins)

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is decided at run time: combine with &, and branch with te.where")

    def __str__(self) -> str:
        return " and ".join(f"{margin} >= 0" for margin in self.margins) or "true"


ALWAYS = Condition()
NEVER = Condition((-1,))


@dataclass(frozen=True)
class Requirement:
    """A shape constraint, checked as soon as its dimensions are known.

    `message` explains a failure, with one `{}` for each of `values`.
    """

    condition: Condition
    message: str
    values: Shape = ()


def at_least(value: Dim, minimum: Dim) -> Condition:
    return Condition.of([value - minimum])


def equal(left: Dim, right: Dim) -> Condition:
    return Condition.of([left - right, right - left])


def inside(indices: Iterable[Dim], shape: Iterable[Dim]) -> Condition:
    pairs = zip(indices, shape, strict=True)
    return Condition.of(margin for index, extent in pairs for margin in (index, extent - 1 - index))
