"""Idiom recognition: finding one operator where an exporter has spelled it out."""

from __future__ import annotations

import math

from kilnc import te
from kilnc.base import dtypes
from kilnc.compiler import ops
from kilnc.compiler.graph.folding import apply
from kilnc.compiler.graph.nodes import Graph, Node, Operation
from kilnc.compiler.graph.rewriter import Rule
from kilnc.compiler.graph.rewrites.algebra import constant_operand, scalar_factor
from kilnc.compiler.ops.reductions import Axes


def _factors(node: Node, graph: Graph, root: bool = True) -> tuple[list[Node], float]:
    """A product as its operands that are not numbers, and the product of those that are."""
    if node.scalar is not None:
        return [], node.scalar
    if root or graph.has_one_consumer(node):
        if parts := scalar_factor(node):
            operands, scale = _factors(parts[0], graph, False)
            return operands, scale * parts[1]
        if node.is_a(ops.multiply):
            (left, a), (right, b) = (_factors(source, graph, False) for source in node.inputs)
            return left + right, a * b
    return [node], 1.0


def recognize_gelu(node: Operation, graph: Graph) -> Node | None:
    """x * (erf(x / sqrt(2)) + 1) * 0.5, in any order  ->  gelu(x)"""
    if not node.is_a(ops.multiply) or not node.dtype.is_float:
        return None
    operands, scale = _factors(node, graph)
    for x, step in (operands, operands[::-1]) if len(operands) == 2 and scale == 0.5 else ():
        curve, one = constant_operand(step, ops.add) or (step, step)
        if one.scalar == 1 and curve.is_a(ops.erf) and x.shape == node.shape:
            source, factor = scalar_factor(curve.inputs[0]) or (None, 0.0)
            if source is x and math.isclose(factor, math.sqrt(0.5), rel_tol=2e-7):
                return apply(ops.gelu, x)
    return None


def recognize_hard_swish(node: Operation, graph: Graph) -> Node | None:
    """x * clip(x + 3, 0, 6) / 6  ->  x * hard_sigmoid(x), which needs no division."""
    if not node.is_a(ops.multiply, ops.divide) or node.dtype is not dtypes.float32:
        return None
    operands, scale = _factors(node, graph)
    is_sixth = len(operands) == 2 and math.isclose(scale, 1 / 6, rel_tol=2e-7)
    for x, gate in (operands, operands[::-1]) if is_sixth else ():
        for operator, number in (ops.minimum, 6), (ops.maximum, 0), (ops.add, 3):
            gate, operand = constant_operand(gate, operator) or (node, node)
            gate = gate if operand.scalar == number else node
        if gate is x and x.shape == node.shape:
            return apply(ops.multiply, x, apply(ops.hard_sigmoid, x, alpha=1 / 6, beta=0.5))
    return None


def recognize_mish(node: Operation, graph: Graph) -> Node | None:
    """Its factor tanh(softplus(x)) needs one exponential, and no logarithm."""
    if node.is_a(ops.tanh) and node.dtype is dtypes.float32 and node.inputs[0].is_a(ops.softplus):
        return apply(ops.tanh_of_softplus, *node.inputs[0].inputs)
    return None


def _reduction_of(node: Node, reducer: te.Reducer) -> tuple[Node, Axes] | None:
    """Narrow floats are reduced between two casts."""
    inner = node.inputs[0] if node.is_a(ops.cast) else node
    if not (isinstance(inner, Operation) and inner.is_a(ops.reduce)):
        return None
    source = inner.inputs[0]
    source = source.inputs[0] if inner is not node and source.is_a(ops.cast) else source
    is_match = inner["reducer"] is reducer and source.dtype == node.dtype
    return (source, inner["axes"]) if is_match else None


def _minus_its_maximum(node: Node, axes: Axes) -> Node | None:
    """`x`, if `node` is `x - max(x)`."""
    x, peak = node.inputs if node.is_a(ops.subtract) else (node, node)
    return x if _reduction_of(peak, te.max) == (x, axes) else None


def recognize_softmax(node: Operation, graph: Graph) -> Node | None:
    """With s = x - max(x):  exp(s) / sum(exp(s))  ->  softmax(x), and likewise its logarithm."""
    if node.is_a(ops.divide):
        function, total = ops.softmax, node.inputs[1]
    elif node.is_a(ops.subtract) and node.inputs[1].is_a(ops.log):
        function, total = ops.log_softmax, node.inputs[1].inputs[0]
    else:
        return None
    weights, axes = _reduction_of(total, te.sum) or (node, ())
    if not weights.is_a(ops.exp) or (x := _minus_its_maximum(weights.inputs[0], axes)) is None:
        return None
    wanted = weights if node.is_a(ops.divide) else weights.inputs[0]
    return apply(function, x, axes=axes) if node.inputs[0] is wanted else None


RULES: list[Rule] = [recognize_gelu, recognize_hard_swish, recognize_mish, recognize_softmax]
