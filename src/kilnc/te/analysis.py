"""Analyses of an expression, for scheduling and fusion."""

from __future__ import annotations

from kilnc.base.dims import Atom
from kilnc.te.expr import Apply, Expr, Load, Lookup, Reduce
from kilnc.te.primitives import PRIMITIVES
from kilnc.te.rewrite import walk


def factors(term: Expr) -> tuple[Load, Load] | None:
    """The two accesses that `term` multiplies, perhaps after converting them."""
    if not isinstance(term, Apply) or term.operation != "mul":
        return None
    left, right = (
        x.operands[0] if isinstance(x, Apply) and x.operation == "cast" else x
        for x in term.operands
    )
    if isinstance(left, Load) and isinstance(right, Load) and left is not right:
        return left, right
    return None


def checks_indices(value: Expr) -> bool:
    return any(isinstance(atom, Lookup) for atom in value.atoms)


def cost(value: Expr, along: Atom | None = None) -> int:
    """About how many instructions one evaluation takes, or those that vary `along` an axis."""
    return sum(
        PRIMITIVES[node.operation].cost
        if isinstance(node, Apply)
        else bool(node.own_dims) or isinstance(node, Reduce)
        for node in walk(value)
        if along is None or along in node.atoms
    )
