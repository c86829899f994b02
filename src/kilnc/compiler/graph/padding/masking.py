"""Proofs that a mask silences a value: its expression, with the mask's element put in, folds."""

from __future__ import annotations

from dataclasses import dataclass, field

from kilnc import te
from kilnc.base import dims
from kilnc.base.dims import Dim, Shape
from kilnc.compiler.graph.nodes import Node, Operation
from kilnc.te import Expr

Token = tuple[Dim, Dim]  # A sequence, and a position in it.

_HIDING_BIAS = -1e4  # BERT's own. Its exponential is zero beside any score that a model makes.
_MAX_DEPTH = 32  # Of a mask's expression.


@dataclass
class Assumption:
    """The mask has `value` at `token`."""

    mask: Node
    token: Token
    value: int
    silent: dict[
        Node, list[tuple[Shape, Token]]
    ]  # Zero where their token, in those axes, is padded.
    witnesses: set[Node] = field(default_factory=set)  # The nodes that the assumption has changed.
    _opaque: dict[Node, te.Tensor] = field(default_factory=dict)

    def element(self, node: Node, at: Shape, depth: int = 0) -> Expr:
        """One element of `node`, as far as views and elementwise operators tell."""
        if node.scalar is not None:
            return te.const(node.scalar, node.dtype)
        known = (moved(token, axes, at) for axes, token in self.silent.get(node, ()))
        if (node is self.mask and at == self.token) or (self.value == 0 and self.token in known):
            self.witnesses.add(node)
            return te.const(self.value, node.dtype)
        if isinstance(node, Operation) and len(stages := node.instance.stages) == 1:
            is_light = not isinstance(stages[0].body, te.Reduce | te.Put)
            if is_light and depth < _MAX_DEPTH:
                value = self.within(node, stages[0].at(at), depth + 1)
                if not self.witnesses.isdisjoint(node.inputs):
                    self.witnesses.add(node)
                return value
        return self._opaque.setdefault(node, te.placeholder(node.shape, node.dtype))[at]

    def within(self, node: Operation, value: Expr, depth: int = 0) -> Expr:
        """`value`, a part of the definition of `node`, with its operands' elements put in."""
        operands = dict[te.Source, Node](zip(node.instance.inputs, node.inputs, strict=True))
        return te.replace_loads(
            value, lambda x, at: self.element(operands[x], at, depth) if x in operands else None
        )


def moved(token: Token, axes: Shape, at: Shape) -> Token:
    """`token`, which is in terms of `axes`, for the element at `at`."""
    mapping = {
        atom: index for axis, index in zip(axes, at, strict=True) if (atom := dims.as_atom(axis))
    }
    sequence, position = (dims.recombine(dims.substitute(x, mapping)) for x in token)
    return sequence, position


def is_zero(value: Expr) -> bool:
    """Given that the values in it are finite."""
    match value:
        case te.Apply("mul" | "cast" | "neg", operands):
            return any(map(is_zero, operands))
        case te.Apply("div", (dividend, _)):
            return is_zero(dividend)
        case te.Apply("select", (_, then, otherwise)) | te.Guard(_, then, otherwise):
            return is_zero(then) and is_zero(otherwise)
    return isinstance(value, te.Const) and value.value == 0


def is_hidden(value: Expr) -> bool:
    """Whether it is so far below any other score that softmax or a maximum ignores it."""
    match value:
        case te.Apply("add" | "cast" | "min", operands):
            return any(map(is_hidden, operands))
        case te.Apply("sub", (left, right)):
            return is_hidden(left) or (isinstance(right, te.Const) and -right.value <= _HIDING_BIAS)
        case te.Apply("select", (_, left, right)) | te.Apply("max", (left, right)):
            return is_hidden(left) and is_hidden(right)
        case te.Guard(_, then, otherwise):
            return is_hidden(then) and is_hidden(otherwise)
    return isinstance(value, te.Const) and value.value <= _HIDING_BIAS
