"""Contractions: the matrix product and convolution."""

from __future__ import annotations

from collections.abc import Callable

from kilnc import te
from kilnc.base import dims, dtypes
from kilnc.base.dims import Dim, Requirement, Shape
from kilnc.base.errors import ExpressionError
from kilnc.compiler.ops.broadcasting import broadcast_indices, broadcast_shapes
from kilnc.compiler.ops.pooling import window_counts
from kilnc.te import Expr, Tensor


def _contract(
    name: str,
    shape: Shape,
    factors: Callable[[Shape], tuple[Expr, Expr]],
    axes: list[Dim],
    requirements: list[Requirement],
    widen: bool,
) -> Tensor:
    """With `widen`, the sums of narrow floats or integers are left in 32 bits.

    The right operand may be a narrower float than the left.
    """
    left, right = factors((0,) * len(shape))
    dtype, wide = left.dtype, dtypes.accumulator(left.dtype)
    if widen and dtype.is_integer:
        wide = dtypes.int32
    elif right.dtype is not dtype and dtypes.accumulator(right.dtype) is not dtype:
        raise ExpressionError(f"Operands of types {dtype} and {right.dtype} do not match.")

    def element(*at: Dim) -> Expr:
        left, right = factors(at)
        return te.sum(left.astype(wide) * right.astype(wide), axes)

    sums = te.tabulate(shape, element, name, requirements)
    if widen or wide is dtype:
        return sums
    return te.tabulate(shape, lambda *at: sums[at].astype(dtype), "narrow")


def matmul(a: Tensor, b: Tensor, *, widen: bool = False) -> Tensor:
    """The matrix product of the last two axes. The other axes broadcast."""
    batch, requirements = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    depths = a.shape[-1], b.shape[-2]
    requirements.append(
        Requirement(dims.equal(*depths), "Cannot multiply {} columns by {} rows.", depths)
    )
    k = te.summed_index((0, depths[1]))

    def factors(at: Shape) -> tuple[Expr, Expr]:
        left, right = (broadcast_indices(at[:-2], batch, x.shape[:-2]) for x in (a, b))
        return a[[*left, at[-2], k]], b[[*right, k, at[-1]]]

    shape = (*batch, a.shape[-2], b.shape[-1])
    return _contract("matmul", shape, factors, [k], requirements, widen)


def convolve(
    x: Tensor,
    weights: Tensor,
    *,
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    groups: int = 1,
    by_image: bool = False,
    widen: bool = False,
) -> Tensor:
    """Convolves `[batch, channels, *space]`, unpadded, by `[filters, channels/groups, *window]`.

    With `by_image`, the weights have one more axis in front, and a set for each image.
    """
    if not x.rank == len(strides) + 2 == weights.rank - by_image:
        raise ExpressionError(f"Cannot convolve shape {x.shape} with weights {weights.shape}.")
    filters, depth, *window = weights.shape[-x.rank :]
    space, requirements = window_counts(x.shape[2:], tuple(window), strides, dilations)
    channels = x.shape[1], depth * groups
    message = "The input has {} channels, but the weights expect {}."
    requirements.append(Requirement(dims.equal(*channels), message, channels))
    message = "{} filters do not divide into {} groups."
    requirements.append(Requirement(dims.equal(filters % groups, 0), message, (filters, groups)))
    channel = te.summed_index((0, depth), "c")
    taps = [te.summed_index((0, size), "tap") for size in window]

    def factors(at: Shape) -> tuple[Expr, Expr]:
        image, output, *position = at
        group = output // (filters // groups or 1) if groups > 1 else 0
        axes = zip(position, strides, taps, dilations, strict=True)
        source = (index * stride + tap * dilation for index, stride, tap, dilation in axes)
        weight = weights[[image, output, channel, *taps][-weights.rank :]]
        return x[[image, group * depth + channel, *source]], weight

    shape = (x.shape[0], filters, *space)
    return _contract("convolve", shape, factors, [channel, *taps], requirements, widen)


def convolve_planes(
    x: Tensor, weights: Tensor, *, strides: tuple[int, ...], dilations: tuple[int, ...]
) -> Tensor:
    """A depthwise `convolve` for which layout assignment does not put the channels last."""
    return convolve(
        x, weights, strides=strides, dilations=dilations, groups=dims.typical(x.shape[1])
    )
