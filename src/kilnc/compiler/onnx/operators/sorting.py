"""TopK, Unique and NonMaxSuppression. A sequential kernel finds indices, and gathers follow."""

from __future__ import annotations

from functools import partial

from kilnc import te
from kilnc.base import dims, dtypes
from kilnc.base.dims import Dim
from kilnc.base.errors import ModelError
from kilnc.compiler import ops
from kilnc.compiler.graph import Node, apply, constant
from kilnc.compiler.onnx.attributes import axis_of
from kilnc.compiler.onnx.builders import (
    cast,
    filled,
    iota,
    move_axis,
    padded,
    raveled,
    reshaped,
    scaled,
    shifted,
    size_node,
    sliced,
)
from kilnc.compiler.onnx.context import Context
from kilnc.compiler.onnx.table import operator

take = partial(apply, ops.gather, axis=0)


def _order(x: Node, count: Dim, descending: bool = False) -> Node:
    """The indices of the first `count` elements, once the last axis is sorted."""
    *batch, length = x.shape
    rows = reshaped(x, (dims.product(batch), length))
    minima = apply(ops.chunk_minima, apply(ops.sort_key, rows, descending=descending))
    order = apply(ops.argsort, rows, minima, count=count, descending=descending)
    return reshaped(order, (*batch, count))


def _placed(values: Node, positions: Node) -> Node:
    """The vector that has `values` at `positions`, which are a permutation."""
    zeros = filled(0, values.shape, values.dtype)
    return apply(ops.scatter_elements, zeros, positions, values, axis=0)


def _enumerate_runs(lengths: Node, context: Context) -> tuple[Node, Node]:
    """For runs of these lengths: where each ends, and for each of their elements, its run."""
    total = context.define_size(apply(ops.reduce, lengths, axes=(0,), reducer=te.sum))
    ends = apply(ops.cumulative_sum, lengths, axis=0)
    return ends, apply(ops.positions_of_steps, ends, length=total)


@operator("TopK")
def top_k(
    x: Node,
    k_input: Node | None = None,
    *,
    context: Context,
    axis: int = -1,
    k: Dim = 0,
    largest: int = 1,
    sorted: int = 1,
) -> list[Node]:
    axis, (k,) = axis_of(axis, x.rank), context.shape(k_input) if k_input else (k,)
    extent, message = x.shape[axis], "k is {}, but the axis has only {} elements."
    context.require(dims.at_least(extent, k), message, k, extent)
    order = _order(move_axis(x, axis, x.rank - 1), k, bool(largest))
    positions = move_axis(order, x.rank - 1, axis)
    return [apply(ops.gather_elements, x, positions, axis=axis), positions]


@operator("Unique", since=11)
def unique(x: Node, *, context: Context, axis: int | None = None, sorted: int = 1) -> list[Node]:
    """Sorting makes equal slices neighbours. The first of each run is its first occurrence."""
    x, axis = (raveled(x), 0) if axis is None else (x, axis_of(axis, x.rank))
    length, width = x.shape[axis], dims.product(ops.replaced(x.shape, axis))
    rows = reshaped(apply(ops.sort_key, move_axis(x, axis, 0)), (length, width))
    order = _order(raveled(rows), length) if width == 1 else apply(ops.lexicographic_order, rows)
    numbers = iota((length,), 0)
    previous = take(order, apply(ops.maximum, shifted(numbers, -1), size_node(0)))
    differs = apply(ops.not_, apply(ops.equal, take(rows, order), take(rows, previous)))
    changes = raveled(apply(ops.reduce, differs, axes=(1,), reducer=te.max))
    begins = cast(apply(ops.or_, changes, apply(ops.equal, numbers, size_node(0))), dtypes.int64)
    runs, starts = _enumerate_runs(begins, context)
    (count,) = starts.shape
    ends = sliced(padded(starts, [0], [1], size_node(length)), 0, 1, count)
    first, counts = take(order, starts), apply(ops.subtract, ends, starts)
    inverse = _placed(shifted(runs, -1), order)
    if not sorted:
        appearance = _order(first, count)
        first, counts = take(first, appearance), take(counts, appearance)
        inverse = take(_placed(iota((count,), 0), appearance), inverse)
    return [apply(ops.gather, x, first, axis=axis), first, inverse, counts]


@operator("NonMaxSuppression", since=10)
def non_max_suppression(
    boxes: Node,
    scores: Node,
    max_count: Node | None = None,
    max_overlap: Node | None = None,
    threshold: Node | None = None,
    *,
    context: Context,
    center_point_box: int = 0,
) -> Node:
    if (boxes.rank, scores.rank) != (3, 3):
        raise ModelError(f"Boxes {boxes.shape} and scores {scores.shape} must both have rank 3.")
    images, classes, length = scores.shape
    for actual, needed in zip(boxes.shape, (images, length, 4), strict=True):
        message = "The boxes have a dimension of {} where the scores need {}."
        context.require(dims.equal(actual, needed), message, actual, needed)
    boxes = cast(reshaped(boxes, (images, length, 4)), dtypes.float32)
    first, second = (sliced(boxes, 2, start, 2) for start in (0, 2))
    if center_point_box:
        corners = (apply(side, first, scaled(second, 0.5)) for side in (ops.subtract, ops.add))
    else:
        corners = (apply(side, first, second) for side in (ops.minimum, ops.maximum))
    kept = apply(
        ops.suppress_overlaps,
        apply(ops.concat, *corners, axis=2),
        cast(scores, dtypes.float32),
        reshaped(max_count or size_node(0), ()),
        *(reshaped(x or constant(0, dtypes.float32), ()) for x in (max_overlap, threshold)),
        has_threshold=threshold is not None,
    )
    counts = raveled(sliced(kept, 2, 0, 1))
    ends, rows = _enumerate_runs(counts, context)
    ranks = apply(ops.subtract, iota(rows.shape, 0), take(apply(ops.subtract, ends, counts), rows))
    places = apply(ops.add, apply(ops.multiply, rows, size_node(1 + length)), shifted(ranks, 1))
    columns = [apply(part, rows, size_node(classes)) for part in (ops.divide, ops.remainder)]
    columns.append(take(raveled(kept), places))
    return apply(ops.concat, *(reshaped(x, (*x.shape, 1)) for x in columns), axis=1)
