"""Indices that are linear piece by piece, such as those of tiling and of reflected padding."""

from __future__ import annotations

from kilnc.base.dims.conditions import ALWAYS, Condition, at_least, equal
from kilnc.base.dims.division import FloorDiv, Mod, floordiv
from kilnc.base.dims.intervals import Maximum, Minimum
from kilnc.base.dims.polynomial import (
    Atom,
    Dim,
    Variable,
    atoms,
    limits,
    split_linear,
    substitute,
    terms,
)

_MIN_VECTORS = 4  # In a piece. With fewer, too many would straddle two.


def linearized(index: Dim, lane: Variable) -> tuple[Dim, Condition] | None:
    """A form of `index` that is linear in `lane`, and the condition under which they are equal."""
    holds, replacements = ALWAYS, dict[Atom, Dim]()
    for atom in (
        x for monomial in terms(index) for x in monomial if x is not lane and lane in x.atoms
    ):
        if not isinstance(atom, FloorDiv | Mod | Minimum | Maximum) or atom in replacements:
            continue
        left, right = (linearized(operand, lane) for operand in atom.operands)
        if not (left and right and (piece := _piece(atom, left[0], right[0], lane))):
            return None
        replacements[atom], holds = piece[0], holds & left[1] & right[1] & piece[1]
    linear = substitute(index, replacements)
    return (linear, holds) if split_linear(linear, lane) else None


def _piece(atom: Atom, left: Dim, right: Dim, lane: Variable) -> tuple[Dim, Condition] | None:
    def ends(value: Dim) -> list[Dim]:
        return [substitute(value, {lane: at}) for at in (0, lane.extent - 1)]

    if isinstance(atom, FloorDiv | Mod):
        if lane in atoms(right) or limits(right)[1] < _MIN_VECTORS * limits(lane.extent)[1]:
            return None
        first, last = (floordiv(end, right) for end in ends(left))
        return first if isinstance(atom, FloorDiv) else left - first * right, equal(first, last)
    is_rising = (split_linear(left, lane) or (0, 0))[0] == 1
    taken, other = (left, right) if is_rising else (right, left)
    first, last = ends(other - taken if isinstance(atom, Minimum) else taken - other)
    return taken, at_least(first, 0) & at_least(last, 0)
