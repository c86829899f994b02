"""Quantized operators, imported in QDQ form. A graph rewrite later finds the integer products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kilnc import te
from kilnc.base import dims, dtypes
from kilnc.base.errors import ModelError, UnsupportedError
from kilnc.compiler import ops
from kilnc.compiler.graph import Constant, Input, Node, apply, constant
from kilnc.compiler.onnx import blockwise
from kilnc.compiler.onnx.attributes import axis_of
from kilnc.compiler.onnx.builders import cast, decoded, per_channel, reshaped, sliced
from kilnc.compiler.onnx.context import Context
from kilnc.compiler.onnx.operators import contractions
from kilnc.compiler.onnx.source import element_type
from kilnc.compiler.onnx.table import operator
from kilnc.ir.layout.elements import CODES, Integer

_MIN_ROW = 32  # Elements that are worth reducing by themselves.


def uniform(values: Node) -> Node | None:
    """The scalar that all of `values` equal, if any. Files often repeat a zero per channel."""
    if dims.product(values.shape) == 1:
        return reshaped(values, ())
    if isinstance(values, Constant) and (array := values.read().ravel()).size:
        return constant(array[0], values.dtype) if (array == array[0]).all() else None
    return None


def _broadcast(values: Node, x: Node, axis: int, context: Context, block: int = 0) -> Node:
    """Scales or zero points as a scalar, or else in a shape that broadcasts with `x`."""
    if scalar := uniform(values):
        return scalar
    may_be_scalar = values.rank == 1 and not block and not isinstance(values.shape[0], int)
    if may_be_scalar and not -x.rank <= axis < x.rank:
        return reshaped(values, ())
    axis = axis_of(axis, x.rank)
    extent = x.shape[axis]
    if may_be_scalar:
        values = apply(ops.expand, values, shape=(extent,))
    if values.rank != (x.rank if block else 1):
        raise ModelError(f"Scales or zero points of shape {values.shape} do not fit {x.shape}.")
    count = values.shape[axis if block else 0]
    needed = dims.ceil_div(extent, block or 1)
    message = "There are {} scales or zero points along an axis that needs {}."
    context.require(dims.equal(count, needed), message, count, needed)
    if not block:
        return reshaped(values, ops.replaced((1,) * x.rank, axis, extent))
    column = reshaped(values, ops.replaced(values.shape, axis, count, 1))
    blocks = apply(ops.expand, column, shape=ops.replaced(values.shape, axis, count, block))
    repeated = reshaped(blocks, ops.replaced(values.shape, axis, count * block))
    return sliced(repeated, axis, 0, extent)


def _for_matrix(values: Node, x: Node, axis: int, context: Context) -> Node:
    """As `_broadcast`, but a matrix's parameters may also vary along its batch axes."""
    if values.rank <= 1:
        return _broadcast(values, x, axis, context)
    return uniform(values) or reshaped(values, (1,) * (x.rank - values.rank) + values.shape)


def _quantized(x: Node, scale: Node, zero: Node, saturate: bool = True) -> Node:
    if isinstance(element := CODES.get(zero.dtype), Integer):
        wide = _quantized(x, scale, decoded(zero))
        low, high = (
            constant(n, wide.dtype) for n in (element.number.lowest, element.number.highest)
        )
        return cast(apply(ops.minimum, apply(ops.maximum, wide, low), high), zero.dtype)
    if element:
        steps = cast(apply(ops.divide, cast(x, scale.dtype), scale), dtypes.float32)
        if zero.scalar != 0:  # Adding a zero would lose the sign of -0.
            steps = apply(ops.add, steps, decoded(zero))
        return cast(steps, zero.dtype, saturate)
    if not zero.dtype.is_integer or zero.dtype.bits > 16:
        raise UnsupportedError(f"kilnc quantizes to 8- and 16-bit integers, not {zero.dtype}.")
    return apply(ops.quantize, cast(x, scale.dtype), scale, zero)


def _dequantized(x: Node, scale: Node, zero: Node) -> Node:
    x, zero = decoded(x), decoded(zero)
    if x.dtype.is_integer:  # Rewrites take the operand of `dequantize` for an integer.
        return apply(ops.dequantize, x, scale, zero)
    centred = apply(ops.subtract, x, zero)
    return cast(apply(ops.multiply, centred, cast(scale, x.dtype)), scale.dtype)


@operator("QuantizeLinear", since=10)
def quantize_linear(
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    context: Context,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Node:
    zero = zero or constant(0, element_type(output_dtype) if output_dtype else dtypes.uint8)
    dtype = element_type(precision) if precision else scale.dtype
    scale = cast(scale, dtype if dtype.is_float else dtypes.float32)
    scale, zero = (_broadcast(values, x, axis, context, block_size) for values in (scale, zero))
    return _quantized(x, scale, zero, bool(saturate))


@operator("DequantizeLinear", since=10)
def dequantize_linear(
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    context: Context,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Node:
    zero = _zero_point(zero, x)
    scale = cast(scale, element_type(output_dtype)) if output_dtype else decoded(scale)
    if bits := _packable_bits(x, scale, zero, axis, block_size):
        zero = uniform(zero) or zero
        return blockwise.from_codes(x, scale, zero, axis_of(axis, x.rank), bits, block_size)
    scale, zero = (_broadcast(values, x, axis, context, block_size) for values in (scale, zero))
    return _dequantized(x, scale, zero)


def _packable_bits(x: Node, scale: Node, zero: Node, axis: int, block: int) -> int | None:
    """The bits of each code, if `x` holds weights whose blocks fill whole words."""
    bits = blockwise.code_bits(x)
    if not (bits and block > 0 and block * bits % 32 == 0 and x.is_constant and scale.is_constant):
        return None
    axis = axis_of(axis, x.rank)
    blocks = ops.replaced(x.shape, axis, dims.ceil_div(x.shape[axis], block))
    return bits if scale.shape == blocks and zero.shape in ((), blocks) else None


@operator("DynamicQuantizeLinear", since=11)
def dynamic_quantize_linear(x: Node) -> list[Node]:
    has_rows = x.rank > 1 and dims.limits(x.shape[-1])[1] >= _MIN_ROW
    has_rows &= not isinstance(x, Input)  # Which is dense, so that its rows join at no cost.
    rows = x if has_rows else reshaped(x, (1, dims.product(x.shape)))
    by_row = apply(ops.reaches, rows)
    extremes = apply(ops.reduce, by_row, axes=tuple(range(rows.rank - 1)), reducer=te.largest)
    both = apply(ops.relu, reshaped(extremes, (2,)))
    below, above = (reshaped(sliced(both, 0, side, 1), ()) for side in (0, 1))
    step = apply(ops.divide, apply(ops.add, below, above), constant(255, x.dtype))
    is_flat = apply(ops.equal, step, constant(0, x.dtype))
    scale = apply(ops.where, is_flat, constant(1, x.dtype), step)
    zero = apply(ops.quantize, below, scale, constant(0, dtypes.uint8))
    return [apply(ops.quantize, x, scale, zero), scale, zero]


def _zero_point(zero: Node | None, x: Node) -> Node:
    if not (x.dtype.is_integer or x.dtype.is_code):
        raise ModelError(f"A quantized input must hold integers or 8-bit floats, not {x.dtype}.")
    if zero and zero.dtype is not x.dtype:
        raise ModelError(f"The zero point must be {x.dtype} like its tensor, not {zero.dtype}.")
    return zero or constant(0, x.dtype)


def _centred(x: Node, zero: Node | None, axis: int, context: Context) -> Node:
    zero = _for_matrix(_zero_point(zero, x), x, axis, context)
    one = constant(1, dtypes.float32 if decoded(x).dtype.is_float else dtypes.int32)
    return _dequantized(x, one, zero)


def _requantized(sums: Node, scales: Sequence[Node], scale: Node, zero: Node) -> Node:
    """Works in float32 even for float16 scales, since the sums would overflow float16."""
    left, right, scale = (cast(x, dtypes.float32) for x in (*scales, scale))
    factor = apply(ops.divide, apply(ops.multiply, left, right), scale)
    steps = apply(ops.multiply, cast(sums, dtypes.float32), factor)
    return _quantized(steps, constant(1, dtypes.float32), zero)


@operator("MatMulInteger", since=10)
def matmul_integer(
    a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None, *, context: Context
) -> Node:
    a, b = _centred(a, a_zero, -2, context), _centred(b, b_zero, -1, context)
    if a.dtype is not b.dtype:  # QLinearMatMul may pair an 8-bit float with an integer.
        a, b = cast(a, dtypes.float32), cast(b, dtypes.float32)
    return contractions.matmul(a, b)


@operator("QLinearMatMul", since=10)
def qlinear_matmul(
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    scale: Node,
    zero: Node,
    *,
    context: Context,
) -> Node:
    sums = matmul_integer(a, b, a_zero, b_zero, context=context)
    scales = _for_matrix(a_scale, sums, -2, context), _for_matrix(b_scale, sums, -1, context)
    return _requantized(sums, scales, *(_for_matrix(x, sums, -2, context) for x in (scale, zero)))


@operator("ConvInteger", since=10, attributes_of=contractions.conv)
def conv_integer(
    x: Node,
    weights: Node,
    x_zero: Node | None = None,
    weights_zero: Node | None = None,
    *,
    context: Context,
    **window: Any,
) -> Node:
    operands = _centred(x, x_zero, 1, context), _centred(weights, weights_zero, 0, context)
    return contractions.conv(*operands, **window)


@operator("QLinearConv", since=10, attributes_of=contractions.conv)
def qlinear_conv(
    x: Node,
    x_scale: Node,
    x_zero: Node,
    weights: Node,
    weights_scale: Node,
    weights_zero: Node,
    scale: Node,
    zero: Node,
    bias: Node | None = None,
    *,
    context: Context,
    **window: Any,
) -> Node:
    sums = conv_integer(x, weights, x_zero, weights_zero, context=context, **window)
    sums = apply(ops.add, sums, per_channel(bias, sums)) if bias else sums
    scales = reshaped(x_scale, ()), _broadcast(weights_scale, sums, 1, context)
    return _requantized(sums, scales, reshaped(scale, ()), reshaped(zero, ()))
