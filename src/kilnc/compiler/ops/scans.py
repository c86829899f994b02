"""Prefix sums and searches in them, both hierarchical in blocks."""

from __future__ import annotations

from operator import add, mul

from kilnc import te
from kilnc.base import dims, dtypes
from kilnc.base.dims import Dim
from kilnc.compiler.ops.shapes import replaced
from kilnc.te import Expr, Tensor

_BLOCK = 64
_LEVELS = 2


def cumulative_sum(
    x: Tensor, *, axis: int, exclusive: bool = False, product: bool = False, levels: int = _LEVELS
) -> Tensor:
    reducer, join = (te.prod, mul) if product else (te.sum, add)
    length, dtype = x.shape[axis], dtypes.accumulator(x.dtype)
    blocked = levels > 0 and dims.limits(length)[1] > 2 * _BLOCK

    def partial(at: dims.Shape, start: Dim, stop: Dim) -> Expr:
        k = te.summed_index((0, _BLOCK if blocked else length))
        term = x[replaced(at, axis, start + k)].astype(dtype)
        return reducer(te.where(dims.at_least(stop, start + k + 1), term, int(product)), k)

    def within_block(*at: Dim) -> Expr:
        return partial(at, at[axis] // _BLOCK * _BLOCK if blocked else 0, at[axis] + 1 - exclusive)

    within = te.tabulate(x.shape, within_block, "within")
    if not blocked:
        return te.tabulate(x.shape, lambda *at: within[at].astype(x.dtype), "cumulative_sum")
    blocks = replaced(x.shape, axis, dims.ceil_div(length, _BLOCK))
    totals = te.tabulate(blocks, lambda *at: partial(at, at[axis] * _BLOCK, length), "totals")
    before = cumulative_sum(totals, axis=axis, exclusive=True, product=product, levels=levels - 1)

    def element(*at: Dim) -> Expr:
        total: Expr = join(within[at], before[replaced(at, axis, at[axis] // _BLOCK)])
        return total.astype(x.dtype)

    return te.tabulate(x.shape, element, "cumulative_sum")


def positions_of_steps(counts: Tensor, *, length: Dim) -> Tensor:
    """searchsorted: where a prefix sum that ends at `length` first exceeds 0, 1, 2, ..."""
    (size,) = counts.shape
    position = te.tabulate((length,), lambda j: 0, "start")
    for level in range(_LEVELS, -1, -1):
        stride = _BLOCK**level
        steps = dims.ceil_div(size, stride)
        steps = steps if level == _LEVELS else dims.minimum(steps, _BLOCK)
        position = _skip_ahead(counts, position, stride, steps)
    return position


def _skip_ahead(counts: Tensor, position: Tensor, stride: int, steps: Dim) -> Tensor:
    last = te.index_value(counts.shape[0] - 1)

    def passed(j: Dim) -> Expr:
        k = te.summed_index((0, steps))
        end = te.minimum(position[j] + ((k + 1) * stride - 1), last)
        return te.sum((counts[end] <= j).astype(dtypes.int64), k)

    skipped = te.tabulate(position.shape, passed, "skipped")
    return te.tabulate(position.shape, lambda j: position[j] + skipped[j] * stride, "position")
