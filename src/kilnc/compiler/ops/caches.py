"""KV caches: tensors that grow along one axis from call to call."""

from __future__ import annotations

from kilnc import te
from kilnc.base import dims, dtypes
from kilnc.base.dims import Dim, Shape
from kilnc.base.dtypes import DType
from kilnc.compiler.ops.shapes import replaced
from kilnc.ir.layout import Layout
from kilnc.te import Expr, Tensor


def cache(*, number: int, shape: Shape, dtype: DType, layout: Layout) -> Tensor:
    """A stream's buffer, which has room for this call's entries already. It runs no kernel."""
    return te.placeholder(shape, dtype)


def append(cache: Tensor, new: Tensor, *, axis: int) -> Tensor:
    """Writes `new` over the end of `cache`, in place."""
    start = cache.shape[axis] - new.shape[axis]

    def change(*at: Dim) -> tuple[Expr, Expr]:
        return cache[replaced(at, axis, start + at[axis])], new[at]

    return te.updated(new.shape, change, "append")


def append_ragged(past: Tensor, starts: Tensor, new: Tensor, *, axis: int, length: Dim) -> Tensor:
    """For each `b`: the first `starts[b]` entries of `past[b]`, then `new[b]`, and then zeros."""

    def entry(x: Tensor, at: Shape, index: Expr | Dim, holds: Expr, otherwise: Expr | int) -> Expr:
        extent = x.shape[axis]
        inside = te.clip(index, 0, te.index_value(dims.maximum(extent - 1, 0)))
        value = x[[*at[:axis], inside, *at[axis + 1 :]]]
        return te.where(dims.at_least(extent, 1), te.where(holds, value, otherwise), otherwise)

    def element(*at: Dim) -> Expr:
        position = te.index_value(at[axis])
        since = position - starts[at[0]].astype(dtypes.int64)
        later = entry(new, at, since, (since >= 0) & (since < new.shape[axis]), 0)
        return entry(past, at, position, since < 0, later)

    return te.tabulate(replaced(new.shape, axis, length), element, "append_ragged")


def checked_position(x: Tensor, *, extent: Dim) -> Tensor:
    """`x`, which fails the call unless it lies in `[0, extent)`."""

    def element(*at: Dim) -> Expr:
        return te.index_value(te.lookup(x[at], extent, wraps=False)).astype(x.dtype)

    return te.tabulate(x.shape, element, "checked_position")
