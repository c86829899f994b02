"""Traversal of expressions: one driver, which memoises and simplifies on the way back up."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import cast

from kilnc.base import dims
from kilnc.base.dims import Atom, Condition, Dim, Shape
from kilnc.base.traversal import topological
from kilnc.te import simplify
from kilnc.te.expr import (
    Apply,
    Expr,
    Guard,
    IndexValue,
    Intrinsic,
    Load,
    Put,
    Reduce,
    Source,
    lookups_in,
)

LoadRule = Callable[[Source, Shape], Expr | None]
Context = tuple[tuple[Condition, bool], ...]  # Each guard, and whether it holds.


@dataclass
class _Rewriter:
    mapping: Mapping[Atom, Dim] = field(default_factory=dict)
    on_load: LoadRule | None = None
    strict: bool = False
    everywhere: bool = True  # Rather than only where `mapping` applies.
    done: dict[Expr, Expr] = field(default_factory=dict)

    def __call__(self, node: Expr) -> Expr:
        if not self.everywhere and node.atoms.isdisjoint(self.mapping):
            return node
        if node not in self.done:
            self.done[node] = self.rebuild(node)
        return self.done[node]

    def index(self, index: Dim) -> Dim:
        return map_lookups(index, self) if self.everywhere else dims.substitute(index, self.mapping)

    def rebuild(self, node: Expr) -> Expr:
        match node:
            case IndexValue(index):
                return simplify.index_value(self.index(index))
            case Load(source, indices, dtype):
                indices = tuple(dims.recombine(self.index(index)) for index in indices)
                replacement = self.on_load(source, indices) if self.on_load else None
                return Load(source, indices, dtype) if replacement is None else replacement
            case Apply(_, operands, _, strict):
                new = tuple(map(self, operands))
                if not self.strict and all(map(operator.is_, new, operands)):
                    return node
                return simplify.rebuild(node, new, strict or self.strict)
            case Intrinsic(name, operands, dtype):
                return simplify.intrinsic(name, tuple(map(self, operands)), dtype)
            case Guard(condition, then, otherwise):
                condition = condition.map(self.index)
                if condition.always or condition.never:  # The other side may be out of range.
                    return self(then if condition.always else otherwise)
                return simplify.guard(condition, self(then), self(otherwise))
            case Reduce(combiner, body, axes, dtype, strict):
                return Reduce(combiner, self(body), axes, dtype, strict or self.strict)
            case Put(place, value, dtype):
                return Put(cast(Load, self(place)), self(value), dtype)
        return node


def map_lookups(index: Dim, function: Callable[[Expr], Expr]) -> Dim:
    """`index`, with `function` applied to what it reads from data."""
    if not (found := lookups_in(index)):
        return index
    lookups: dict[Atom, Dim] = {
        atom: simplify.lookup(function(atom.value), atom.extent, atom.wraps) for atom in found
    }
    return dims.substitute(index, lookups)


def substitute(node: Expr, mapping: Mapping[Atom, Dim]) -> Expr:
    """Replace variables and sizes."""
    return _Rewriter(mapping, everywhere=False)(node)


def replace_loads(node: Expr, rule: LoadRule) -> Expr:
    """Replace each load by what `rule` gives for it; None keeps it."""
    return _Rewriter(on_load=rule)(node)


def replace_nodes(node: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    return _Rewriter(done=dict(replacements))(node)


def strict(node: Expr, sparing: Iterable[Expr] = ()) -> Expr:
    """`node` with every step rounded as written: no FMA, and sums in their given order."""
    return _Rewriter(strict=True, done={part: part for part in sparing})(node)


def map_in_context(
    node: Expr, rule: Callable[[Expr, Context], Expr], context: Context = ()
) -> Expr:
    """Apply `rule` to each load and reduction, innermost first, with the guards around it."""
    done: dict[Expr, Expr] = {}

    def visit(part: Expr) -> Expr:
        if part not in done:
            done[part] = rebuild(part)
        return done[part]

    def rebuild(part: Expr) -> Expr:
        match part:
            case IndexValue(index):
                return simplify.index_value(map_lookups(index, visit))
            case Load(source, indices, dtype):
                indices = tuple(map_lookups(index, visit) for index in indices)
                return rule(Load(source, indices, dtype), context)
            case Apply(_, operands, _, strict):
                return simplify.rebuild(part, tuple(map(visit, operands)), strict)
            case Intrinsic(name, operands, dtype):
                return simplify.intrinsic(name, tuple(map(visit, operands)), dtype)
            case Guard(condition, then, otherwise):
                sides = (
                    map_in_context(side, rule, (*context, (condition, holds)))
                    for side, holds in ((then, True), (otherwise, False))
                )
                return simplify.guard(condition, *sides)
            case Reduce(combiner, body, axes, dtype, strict):
                return rule(Reduce(combiner, visit(body), axes, dtype, strict), context)
        return part

    return visit(node)


def under_guards(value: Expr, context: Context, otherwise: Expr) -> Expr:
    for condition, holds in reversed(context):
        value = simplify.guard(condition, *((value, otherwise) if holds else (otherwise, value)))
    return value


def walk(node: Expr) -> Iterator[Expr]:
    """Each distinct node once, operands before their users."""
    return topological([node], operator.attrgetter("children"))


def guarded_loads(node: Expr) -> set[Load]:
    """The loads under a guard: only these may have indices that are sometimes out of range."""
    return {load for part in walk(node) if isinstance(part, Guard) for load in part.loads}
