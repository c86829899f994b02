"""Attention's weighted mean, and the block mask that tells it which keys to skip."""

from __future__ import annotations

import math

from kilnc import te
from kilnc.base import dims, dtypes
from kilnc.base.dims import Dim, Requirement
from kilnc.compiler.ops.broadcasting import broadcast_indices, broadcast_shapes
from kilnc.te import Expr, Tensor

_MASK_TILE = 16, 32  # Queries and keys to one element of a block mask.
_HIDING_BIAS = -1e9  # To outweigh this, scores would have to be too large to have any fraction.


def attend(
    scores: Tensor, values: Tensor, visible: Tensor | None = None, *, or_zero: bool = False
) -> Tensor:
    """`softmax(scores) @ values`, divided after the product so that keys can come in blocks.

    Keys count for nothing where the block mask `visible` is false. With `or_zero`, a query whose
    softmax is NaN gets zeros.
    """
    batch, requirements = broadcast_shapes(scores.shape[:-2], values.shape[:-2])
    rows, keys, lengths = scores.shape[:-1], scores.shape[-1], (scores.shape[-1], values.shape[-2])
    message = "Cannot multiply {} columns by {} rows."
    requirements.append(Requirement(dims.equal(*lengths), message, lengths))
    first, second, third = (te.summed_index((0, keys)) for _ in range(3))
    peak = te.tabulate(rows, lambda *at: te.largest(scores[[*at, first]], first), "peak")

    def weight(*at: Dim) -> Expr:
        shifted = te.apply("sub", scores[at], peak[at[:-1]], strict=True)
        value = te.exp_negative(shifted)
        if visible is not None:
            tile = broadcast_indices(at[:-2], rows[:-1], visible.shape[:-2])
            row = at[-2] // _MASK_TILE[0] if visible.shape[-2] != 1 else 0
            value = te.where(visible[[*tile, row, at[-1] // _MASK_TILE[1]]], value, 0)
        return value.astype(values.dtype) if values.dtype is dtypes.bfloat16 else value

    weights = te.tabulate(scores.shape, weight, "weights")
    total = te.tabulate(
        rows, lambda *at: te.sum(weights[[*at, second]].astype(scores.dtype), second), "total"
    )

    def row_of(at: dims.Shape) -> list[Dim]:
        return [*broadcast_indices(at[:-2], batch, rows[:-1]), at[-2]]

    def product(*at: Dim) -> Expr:
        value = values[[*broadcast_indices(at[:-2], batch, values.shape[:-2]), third, at[-1]]]
        share = weights[[*row_of(at), third]]
        return te.sum(share.astype(scores.dtype) * value.astype(scores.dtype), third)

    mixed = te.tabulate((*batch, rows[-1], values.shape[-1]), product, "mixed", requirements)

    def element(*at: Dim) -> Expr:
        divisor = total[row_of(at)]
        if or_zero:
            return te.where(divisor > 0, mixed[at] * (1 / divisor), 0)
        return 1 / (divisor + (1 - dims.minimum(keys, 1))) * mixed[at]  # No keys give zeros.

    return te.tabulate(mixed.shape, element, "attend")


def visible_tiles(bias: Tensor) -> Tensor:
    """A block mask: whether a tile of an additive mask leaves any query a key with some weight."""
    *batch, queries, keys = bias.shape
    key = te.summed_index((0, keys))
    best = te.tabulate(bias.shape[:-1], lambda *at: te.max(bias[[*at, key]], key), "best")
    height, width = _MASK_TILE if queries != 1 else (1, _MASK_TILE[1])

    def element(*at: Dim) -> Expr:
        down, across = te.summed_index((0, height), "query"), te.summed_index((0, width), "key")
        row = [*at[:-2], dims.minimum(at[-2] * height + down, queries - 1)]
        column = at[-1] * width + across
        lead = te.where(dims.inside([column], [keys]), bias[[*row, column]] - best[row], -math.inf)
        return ~(te.max(lead, [down, across]) < _HIDING_BIAS)

    shape = (*batch, dims.ceil_div(queries, height), dims.ceil_div(keys, width))
    return te.tabulate(shape, element, "visible")
