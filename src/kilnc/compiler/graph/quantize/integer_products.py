"""Contractions of quantized tensors, computed in integers. Every sum is exact.

    dequantize(a) @ dequantize(w)  ->  float((a - a_zero) @ (w - w_zero)) * (a_scale * w_scale)

The byte dot instruction takes its operands as they are, a uint8 and an int8 on x86 and two int8 on
Arm, and a zero-point compensation is added to its sums. Without it, or between two activations,
operands are centred in 16 bits: x86's older instruction for bytes saturates, unless the weights
have only 7 bits, as ONNX Runtime's quantizer makes them with `reduce_range`: see `small_weights`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kilnc import te
from kilnc.base import dims
from kilnc.base.dtypes import DType, float32, int7, int8, int16, int32, uint8
from kilnc.base.target import WORD, Target
from kilnc.compiler import ops
from kilnc.compiler.graph.folding import apply, known
from kilnc.compiler.graph.nodes import Graph, Node, Operation, constant
from kilnc.compiler.graph.quantize.small_weights import small_type
from kilnc.compiler.graph.rewriter import Rule
from kilnc.compiler.graph.rewrites.winograd import pays_in_integers

_MAX_DEPTH = int32.highest // 255**2  # A longer sum might overflow, where floats would not.


@dataclass(frozen=True)
class _Quantized:
    values: Node
    scale: Node  # These two are scalars, or have the rank of the values.
    zero: Node

    def varies_along(self, axes: tuple[int, ...]) -> bool:
        parameters = (x for x in (self.scale, self.zero) if x.rank)
        return any(x.shape[axis] != 1 for x in parameters for axis in axes)

    def stored_as_int16(self) -> Node:
        def centre(x: Node) -> Node:
            return apply(ops.dequantize, x, constant(1, int16), self.zero)

        return centre(self.values) if self.zero.rank else _below_views(self.values, centre)

    def flipped(self) -> _Quantized:
        values = _below_views(self.values, lambda x: apply(ops.flip_sign, x))
        return _Quantized(values, self.scale, apply(ops.flip_sign, self.zero))


def _below_views(node: Node, convert: Callable[[Node], Node]) -> Node:
    """Converts below any views, so that the conversion fuses into the producer's kernel."""
    if (
        isinstance(node, Operation)
        and not node.is_constant
        and (node.is_simple_view or node.is_a(ops.pad))
    ):
        return node.with_inputs(_below_views(source, convert) for source in node.inputs)
    return convert(node)


def _quantized(node: Node) -> _Quantized | None:
    """The bytes that `node` stands for, seen through views and zero padding."""
    if not isinstance(node, Operation):
        return None
    if node.is_a(ops.dequantize):
        is_bytes = node.inputs[0].dtype in (int8, uint8) and node.inputs[0].shape == node.shape
        return _Quantized(*node.inputs) if is_bytes else None
    pads = node.is_a(ops.pad) and node.inputs[1].scalar == 0
    if not (pads or node.is_simple_view) or not (inner := _quantized(node.inputs[0])):
        return None
    if not (scale := _for_view(inner.scale, node)) or not (zero := _for_view(inner.zero, node)):
        return None
    return _Quantized(node.with_inputs([inner.values, *[inner.zero] * pads]), scale, zero)


def _for_view(values: Node, view: Operation) -> Node | None:
    """Scales or zero points for what `view` is a view of, rearranged for `view` itself."""
    if dims.product(values.shape) == 1:
        return apply(ops.reshape, values, shape=())
    if view.is_a(ops.slice_axis) and values.shape[view["axis"]] == 1:
        return values
    if view.is_a(ops.slice_axis, ops.transpose):
        return apply(view.operator, values, **dict(view.attributes))
    source = view.inputs[0].shape
    if view.is_a(ops.reshape) and source == (1, *view.shape):
        return apply(ops.reshape, values, shape=values.shape[1:])
    return None


def _summed_axes(product: Operation) -> tuple[int, ...]:
    """The reduced axes of the right operand."""
    rank = product.inputs[1].rank
    return (rank - 2,) if product.is_a(ops.matmul) else tuple(range(1, rank))


def _depth(product: Operation) -> dims.Dim:
    return dims.product(product.inputs[1].shape[axis] for axis in _summed_axes(product))


def _operands(node: Operation) -> tuple[_Quantized, _Quantized] | None:
    """The quantized operands, if their scales and zero points factor out of the sum."""
    if not node.is_a(ops.matmul, ops.convolve) or node.is_constant:
        return None
    if node.dtype is not node.inputs[0].dtype:  # It is an integer product already.
        return None
    left, right = map(_quantized, node.inputs)
    fits = node.dtype is int32 or (
        node.dtype is float32 and dims.limits(_depth(node))[1] <= _MAX_DEPTH
    )
    if not (left and right and fits):
        return None
    fixed = (-1,) if node.is_a(ops.matmul) else tuple(range(node.rank))
    varies = left.varies_along(fixed) or right.varies_along(_summed_axes(node))
    return None if varies else (left, right)


def integer_product_rule(target: Target) -> Rule:
    def use_integers(node: Operation, graph: Graph) -> Node | None:
        if not (operands := _operands(node)):
            return None
        left, right = operands
        if _suits_bytes(node, right, target):
            wanted = target.byte_dot.operands[0] if target.byte_dot else uint8
            left = left if left.values.dtype is wanted else left.flipped()
            right = right if right.values.dtype is int8 else right.flipped()
            sums = _compensated(node, left, right, int8)
        elif small := _small_type(node, right.values, target):
            left = left if left.values.dtype is uint8 else left.flipped()
            sums = _compensated(node, left, right, small)
        else:
            sums = _product(node, left.stored_as_int16(), right.stored_as_int16(), int16)
        if node.dtype is int32:
            return sums
        scale = apply(ops.multiply, left.scale, _per_column(node, right.scale))
        return apply(ops.multiply, apply(ops.cast, sums, dtype=float32), scale)

    return use_integers


def _suits_bytes(node: Operation, right: _Quantized, target: Target) -> bool:
    if target.dots and not target.byte_dot:
        return False
    if node.is_a(ops.convolve):  # Each group would need sums of its own for the weights' zero.
        return node["groups"] == 1 or right.zero.scalar == (right.zero.dtype is uint8) * 128
    return right.values.is_constant or right.values.rank == 2


def _small_type(node: Operation, weights: Node, target: Target) -> DType | None:
    """Winograd's convolution is faster still, and needs 16 bits."""
    is_grouped = node.is_a(ops.convolve) and node["groups"] > 1
    if is_grouped or not target.dots_on([int7]) or pays_in_integers(node, target):
        return None
    return small_type(weights, _summed_axes(node))


def _compensated(node: Operation, left: _Quantized, right: _Quantized, stored: DType) -> Node:
    """sum((a - y) * (w - z))  =  sum(a * w) + y * (depth * z - sum(w)) - z * sum(a)"""
    weights, axes = right.values, _summed_axes(node)
    sums = _product(node, left.values, weights, stored)
    y, z = (apply(ops.cast, side.zero, dtype=int32) for side in (left, right))
    z = _per_column(node, z)
    if y.scalar != 0:
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(weights.shape))
        table = apply(ops.reshape, apply(ops.compensation, weights, axes=axes), shape=kept)
        table = _per_column(node, table)
        if z.scalar != 0:
            depth = known([te.index_value(_depth(node)).astype(int32)], (), int32)
            table = apply(ops.add, table, apply(ops.multiply, z, depth))
        sums = apply(ops.add, sums, apply(ops.multiply, table, y))
    if z.scalar != 0:
        shape = tuple(size if axis in axes else 1 for axis, size in enumerate(weights.shape))
        ones = apply(ops.expand, constant(np.int8(1)), shape=shape)
        totals = _product(node, left.values, ones, stored)
        sums = apply(ops.subtract, sums, apply(ops.multiply, totals, z))
    return sums


def _per_column(product: Operation, values: Node) -> Node:
    """Reshapes the weights' per-channel `values` to broadcast with the product."""
    if product.is_a(ops.matmul) or not values.rank:
        return values
    return apply(ops.reshape, values, shape=values.shape[:-1])


def _product(like: Operation, left: Node, right: Node, stored: DType) -> Node:
    """The integer sums. `stored` is the type in which the instruction takes `right`."""
    if like.is_a(ops.convolve) and like["groups"] == 1:
        left, right = _with_whole_words(left, right)
    right = apply(ops.cast, right, dtype=stored)
    return apply(like.operator, left, right, **dict(like.attributes), widen=True)


def _with_whole_words(image: Node, weights: Node) -> tuple[Node, Node]:
    """Pads channels to whole 32-bit words. The last channel repeats, and meets weights of zero."""
    none: dims.Shape = (0,) * image.rank
    more = ops.replaced(none, 1, -weights.shape[1] % (WORD // weights.dtype.bytes))
    if more == none or 0 in weights.shape:
        return image, weights
    weights = apply(ops.pad, weights, constant(0, weights.dtype), before=none, after=more)

    def extended(x: Node) -> Node:
        if isinstance(x, Operation) and x.is_a(ops.pad) and x.shape[1] == x.inputs[0].shape[1]:
            return x.with_inputs([extended(x.inputs[0]), x.inputs[1]])
        return apply(ops.extend, x, before=none, after=more, mode="edge")

    return extended(image), weights
