"""Quantization propagation: rules that keep tensors in bytes between layers.

A `quantize` moves up to the kernel that makes its operand, and its scale merges with the factors
that are there already. What is left of a layer's epilogue is one multiply-add and a rounding.
"""

from __future__ import annotations

from kilnc.base import dims
from kilnc.base.dtypes import float32, int8, int32
from kilnc.base.traversal import topological
from kilnc.compiler import ops
from kilnc.compiler.graph.folding import apply
from kilnc.compiler.graph.nodes import Constant, Graph, Node, Operation, constant
from kilnc.compiler.graph.operator_analysis import OperatorKind
from kilnc.compiler.graph.rewriter import Rule
from kilnc.compiler.graph.rewrites.algebra import constant_operand

_SUMS = (OperatorKind.CONTRACTION, OperatorKind.REDUCTION, OperatorKind.MULTI_STAGE)


def _is_ordinary(scale: Node) -> bool:
    """Whether `scale` is known to be positive, and far from overflowing when inverted or scaled."""
    low, high = _extremes(scale)
    return 1e-20 <= low <= high <= 1e20


def _extremes(scale: Node) -> tuple[float, float]:
    """The least and the greatest of `scale`. They are right only if both are positive."""
    if scale.scalar is not None:
        return scale.scalar, scale.scalar
    if isinstance(scale, Constant) and 0 not in scale.shape:
        return float(scale.read().min()), float(scale.read().max())
    if isinstance(scale, Operation) and scale.is_simple_view:
        return _extremes(scale.inputs[0])
    if scale.is_a(ops.multiply) and scale.is_constant:
        (low, high), (other_low, other_high) = map(_extremes, scale.inputs)
        return (low * other_low if low > 0 else 0), high * other_high
    return 0, 0


def store_unsigned(node: Operation, graph: Graph) -> Node | None:
    """dequantize(quantize(x)) through int8  ->  through uint8, which the dot instruction takes."""
    if not node.is_a(ops.dequantize) or node.is_constant:
        return None
    q, scale, zero = node.inputs
    if not isinstance(q, Operation) or not q.is_a(ops.quantize) or q.dtype is not int8:
        return None
    unsigned = q.with_inputs([*q.inputs[:2], apply(ops.flip_sign, q.inputs[2])])
    return node.with_inputs([unsigned, scale, apply(ops.flip_sign, zero)])


def cancel_round_trip(node: Operation, graph: Graph) -> Node | None:
    """quantize(dequantize(q))  ->  q, if both have the same scale and zero point."""
    if not node.is_a(ops.quantize) or not node.inputs[0].is_a(ops.dequantize):
        return None
    (_, scale, zero), (q, own_scale, own_zero) = node.inputs, node.inputs[0].inputs
    same = (scale.scalar, zero.scalar, q.dtype) == (own_scale.scalar, own_zero.scalar, node.dtype)
    exact = scale.dtype is float32 and None not in (scale.scalar, zero.scalar)
    return q if same and exact and _is_ordinary(scale) else None


def _for_source(values: Node, view: Operation) -> Node | None:
    """Scales that broadcast with `view`, rearranged to broadcast with what it is a view of."""
    if not values.rank:
        return values
    shape = (1,) * (view.rank - values.rank) + values.shape
    if view.is_a(ops.transpose):
        order = tuple(view["order"].index(axis) for axis in range(view.rank))
        return apply(ops.transpose, apply(ops.reshape, values, shape=shape), order=order)
    if view.is_a(ops.max_pool) and set(shape[2:]) == {1}:
        return values
    if view.is_a(ops.reshape) and shape[-1] == dims.product(shape):
        source = view.inputs[0].shape
        tails = (source[start:] for start in range(len(source)))
        if tail := next((tail for tail in tails if dims.product(tail) == shape[-1]), None):
            return apply(ops.reshape, values, shape=tail)
    return None


def quantize_early(node: Operation, graph: Graph) -> Node | None:
    """quantize(f(x))  ->  f(quantize(x)), where f only moves, joins or picks elements."""
    if not node.is_a(ops.quantize, ops.requantize) or node.is_constant:
        return None
    producer, *parameters = node.inputs
    if not isinstance(producer, Operation) or not graph.has_one_consumer(producer):
        return None
    rearranges = producer.is_simple_view and dims.product(producer.shape) == dims.product(
        producer.inputs[0].shape
    )
    picks = producer.is_a(ops.max_pool) and _is_ordinary(parameters[0])
    if not (rearranges or picks or producer.is_a(ops.concat, ops.pad)):
        return None
    pieces = (x for x in producer.inputs if not x.is_constant and not x.is_a(ops.dequantize))
    moved = [values for x in parameters if (values := _for_source(x, producer))]
    if len(moved) < len(parameters) or not all(map(graph.has_one_consumer, pieces)):
        return None
    return producer.with_inputs(apply(node.operator, x, *moved) for x in producer.inputs)


def gather_before_dequantizing(node: Operation, graph: Graph) -> Node | None:
    """gather(dequantize(table))  ->  dequantize(gather(table)), so the table stays small."""
    if not node.is_a(ops.gather) or not node.inputs[0].is_a(ops.dequantize):
        return None
    (table, indices), axis = node.inputs, node["axis"]

    def gathered(x: Node) -> Node:
        if x.rank and x.shape[axis] != table.shape[axis]:
            return apply(ops.reshape, x, shape=ops.replaced(x.shape, axis, *[1] * indices.rank))
        return node.with_inputs([x, indices]) if x.rank else x

    return apply(ops.dequantize, *map(gathered, table.inputs))


def multiply_by_reciprocal(node: Operation, graph: Graph) -> Node | None:
    """quantize(x, s)  ->  requantize(x, 1 / s), if a sum has made x's last bit inexact."""
    if not node.is_a(ops.quantize) or node.is_constant or node.inputs[0].dtype is not float32:
        return None
    x, scale, zero = node.inputs
    sources = (part for part in topological([x]) if isinstance(part, Operation))
    if not x.rank or not any(part.kind in _SUMS and not part.is_constant for part in sources):
        return None
    if scale.scalar is not None and not _is_ordinary(scale):
        return None
    return apply(ops.requantize, x, apply(ops.reciprocal, scale), zero)


def merge_factors(node: Operation, graph: Graph) -> Node | None:
    """requantize(x * c, f)  ->  requantize(x, c * f)"""
    if not node.is_a(ops.requantize) or not node.inputs[1].is_constant:
        return None
    product, factor, zero = node.inputs
    if not graph.has_one_consumer(product) or not (
        parts := constant_operand(product, ops.multiply)
    ):
        return None
    return node.with_inputs([parts[0], apply(ops.multiply, parts[1], factor), zero])


def drop_relu(node: Operation, graph: Graph) -> Node | None:
    """requantize(relu(x))  ->  requantize(x), if all that is negative saturates at zero anyway."""
    if not node.is_a(ops.requantize) or not node.inputs[0].is_a(ops.relu):
        return None
    relu, factor, zero = node.inputs
    if (
        not graph.has_one_consumer(relu)
        or not _is_ordinary(factor)
        or zero.scalar != zero.dtype.lowest
    ):
        return None
    return node.with_inputs([relu.inputs[0], factor, zero])


def _scaled(node: Node, factor: Node, graph: Graph) -> Node | None:
    """`node * factor`, if that takes no more work at run time than `node` does."""
    if node.is_constant:
        return node if node.scalar == 0 else apply(ops.multiply, node, factor)
    if node.is_a(ops.dequantize) and node.inputs[1].is_constant:
        q, scale, zero = node.inputs
        centred = apply(ops.cast, apply(ops.dequantize, q, constant(1, int32), zero), dtype=float32)
        return apply(ops.multiply, centred, apply(ops.multiply, scale, factor))
    if not isinstance(node, Operation) or not graph.has_one_consumer(node):
        return None
    if parts := constant_operand(node, ops.multiply):
        return apply(ops.multiply, parts[0], apply(ops.multiply, parts[1], factor))
    if node.is_a(ops.add, ops.subtract, ops.relu, ops.minimum, ops.maximum):
        operands = [part for x in node.inputs if (part := _scaled(x, factor, graph))]
        return node.with_inputs(operands) if len(operands) == len(node.inputs) else None
    return None


def distribute_factor(node: Operation, graph: Graph) -> Node | None:
    """requantize(sums * m + b, f)  ->  requantize(sums * (m * f) + b * f, 1)"""
    if not node.is_a(ops.requantize):
        return None
    x, factor, zero = node.inputs
    if factor.scalar == 1 or not _is_ordinary(factor) or not (steps := _scaled(x, factor, graph)):
        return None
    return node.with_inputs([steps, constant(1, float32), zero])


def add_stored_operand_first(node: Operation, graph: Graph) -> Node | None:
    """x + dequantize(q)  ->  dequantize(q) + x. The sum fuses into x's producer."""
    if not node.is_a(ops.add) or [x.is_a(ops.dequantize) for x in node.inputs] != [False, True]:
        return None
    return None if node.inputs[1].is_constant else node.with_inputs(node.inputs[::-1])


# These change no result. They come before products are made integer.
EXACT_RULES: list[Rule] = [
    store_unsigned,
    cancel_round_trip,
    gather_before_dequantizing,
    add_stored_operand_first,
    quantize_early,
]
# These come after. Distributing is last, since a factor that is spread out can move no further.
ROUNDING_RULES: list[Rule] = [
    multiply_by_reciprocal,
    merge_factors,
    drop_relu,
    quantize_early,
    distribute_factor,
]
