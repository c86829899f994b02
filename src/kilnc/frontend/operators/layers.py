"""Matrix products, convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence

from kilnc import dims, ops
from kilnc.dims import Shape
from kilnc.errors import ModelError
from kilnc.frontend.operators.maths import scaled
from kilnc.frontend.operators.reductions import along_channels
from kilnc.frontend.operators.shapes import padded, reshaped, transpose
from kilnc.frontend.table import operator
from kilnc.graph import Node, apply


@operator("MatMul")
def matmul(a: Node, b: Node) -> Node:
    """A vector is a matrix of one row or column, whose extra axis the result loses again."""
    if min(a.rank, b.rank) == 0:
        raise ModelError("Cannot multiply a scalar as a matrix.")
    left = reshaped(a, (1, *a.shape)) if a.rank == 1 else a
    right = reshaped(b, (*b.shape, 1)) if b.rank == 1 else b
    product = apply(ops.matmul, left, right)
    *batch, rows, columns = product.shape
    return reshaped(product, [*batch, *[rows] * (a.rank > 1), *[columns] * (b.rank > 1)])


@operator("Gemm", since=7)
def gemm(
    a: Node,
    b: Node,
    c: Node | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    if b.rank != 2:
        raise ModelError(f"Its second operand must be a matrix, not of shape {b.shape}.")
    if transA and a.rank > 1:
        a = transpose(a, perm=(*range(a.rank - 2), a.rank - 1, a.rank - 2))
    product = scaled(matmul(a, transpose(b) if transB else b), alpha)
    return apply(ops.add, product, scaled(c, beta)) if c and beta else product


def _window(
    space: Shape,
    size: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    auto_pad: str,
    overhang: bool = False,
) -> ops.Window:
    rank = len(space)
    strides, dilations = tuple(strides or [1] * rank), tuple(dilations or [1] * rank)
    pads = tuple(pads if pads and auto_pad in ("NOTSET", "") else [0] * 2 * rank)
    if {len(size), len(strides), len(dilations), len(pads) / 2} != {rank} or min(*pads, *size) < 0:
        raise ModelError(f"Its window, strides, dilations and pads do not fit {rank} spatial axes.")
    if auto_pad in ("NOTSET", ""):
        return ops.Window(tuple(size), strides, dilations, pads[:rank], pads[rank:], overhang)
    if auto_pad not in ("VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ModelError(f"{auto_pad!r} is not a way to pad.")
    totals = [
        dims.maximum(
            (dims.ceil_div(extent, stride) - 1) * stride + (taps - 1) * gap + 1 - extent, 0
        )
        * (auto_pad != "VALID")
        for extent, taps, stride, gap in zip(space, size, strides, dilations, strict=True)
    ]
    less, more = (tuple((total + odd) // 2 for total in totals) for odd in (0, 1))
    before, after = (more, less) if auto_pad == "SAME_LOWER" else (less, more)
    return ops.Window(tuple(size), strides, dilations, before, after)


@operator("Conv")
def conv(
    x: Node,
    weights: Node,
    bias: Node | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Node:
    size = kernel_shape or [dims.evaluate(extent, {}) for extent in weights.shape[2:]]
    window = _window(x.shape[2:], size, strides, dilations, pads, auto_pad)
    x = padded(x, (0, 0, *window.before), (0, 0, *window.after))
    result = apply(
        ops.convolve, x, weights, strides=window.strides, dilations=window.dilations, groups=group
    )
    return apply(ops.add, result, along_channels(bias, result)) if bias else result


@operator("MaxPool")
def max_pool(
    x: Node,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    storage_order: int = 0,
    strides: Sequence[int] = (),
) -> Node:
    window = _window(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, bool(ceil_mode))
    return apply(ops.max_pool, x, window=window)


@operator("AveragePool")
def average_pool(
    x: Node,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Node:
    window = _window(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, bool(ceil_mode))
    return apply(ops.average_pool, x, window=window, count_padding=bool(count_include_pad))
