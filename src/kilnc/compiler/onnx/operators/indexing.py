"""Operators that index with data, or find indices in it."""

from __future__ import annotations

from functools import partial

from kilnc import te
from kilnc.base import dims, dtypes
from kilnc.compiler import ops
from kilnc.compiler.graph import Node, apply
from kilnc.compiler.graph.rewrites.scans import true_positions
from kilnc.compiler.onnx.attributes import axis_of, choose, static_size
from kilnc.compiler.onnx.builders import (
    cast,
    conformed,
    filled,
    flipped,
    iota,
    raveled,
    reshaped,
    size_node,
    sliced,
    split_elements,
)
from kilnc.compiler.onnx.context import Context
from kilnc.compiler.onnx.table import operator


@operator("Gather")
def gather(data: Node, indices: Node, *, context: Context, axis: int = 0) -> Node:
    axis = axis_of(axis, data.rank)
    if indices.scalar is None or not indices.dtype.is_integer:
        return apply(ops.gather, data, indices, axis=axis)
    # A constant scalar index is a slice, which later passes can see through.
    extent, index = data.shape[axis], int(indices.scalar)
    start = extent + index if index < 0 else index
    message = "The index {} is out of range for an axis of size {}."
    context.require(dims.inside([start], [extent]), message, index, extent)
    return reshaped(sliced(data, axis, start, 1), ops.replaced(data.shape, axis, *indices.shape))


@operator("GatherElements", since=11)
def gather_elements(data: Node, indices: Node, *, axis: int = 0) -> Node:
    return apply(ops.gather_elements, data, indices, axis=axis_of(axis, data.rank))


@operator("GatherND", since=11)
def gather_nd(data: Node, indices: Node, *, batch_dims: int = 0) -> Node:
    static_size(indices.shape[-1], "length of an index")
    return apply(ops.gather_nd, data, indices, batch_axes=batch_dims)


_JOINS = {"none": "", "add": "add", "mul": "mul", "max": "max", "min": "min", "mean": "add"}


def _scattered(
    scatter: ops.Operator,
    data: Node,
    indices: Node,
    updates: Node,
    reduction: str,
    **attributes: int,
) -> Node:
    join = choose("reduction", reduction, _JOINS)
    result = apply(scatter, data, indices, updates, join=join, **attributes)
    if reduction != "mean":
        return result
    ones = (filled(1, x.shape, dtypes.int64) for x in (data, updates))
    counts = cast(
        apply(scatter, next(ones), indices, next(ones), join=join, **attributes), data.dtype
    )
    if data.dtype.is_integer:  # The mean is rounded down, where a division would truncate.
        result = apply(ops.subtract, result, apply(ops.modulo, result, counts))
    return apply(ops.divide, result, counts)


@operator("Scatter", since=9)
@operator("ScatterElements", since=11)
def scatter_elements(
    data: Node, indices: Node, updates: Node, *, axis: int = 0, reduction: str = "none"
) -> Node:
    axis = axis_of(axis, data.rank)
    return _scattered(ops.scatter_elements, data, indices, updates, reduction, axis=axis)


@operator("ScatterND", since=11)
def scatter_nd(data: Node, indices: Node, updates: Node, *, reduction: str = "none") -> Node:
    depth = indices.rank - 1 + data.rank - updates.rank  # Known even if that dimension is dynamic.
    indices = conformed(indices, (*indices.shape[:-1], depth), "indices")
    return _scattered(ops.scatter_nd, data, indices, updates, reduction)


@operator("TensorScatter", since=24)
def tensor_scatter(
    cache: Node, update: Node, starts: Node | None = None, *, axis: int = -2, mode: str = "linear"
) -> Node:
    starts, axis = starts or filled(0, cache.shape[:1], dtypes.int64), axis_of(axis, cache.rank)
    return apply(ops.overwrite, cache, starts, update, axis=axis, wrap=mode == "circular")


@operator("ReverseSequence", since=10)
def reverse_sequence(x: Node, lengths: Node, *, batch_axis: int = 1, time_axis: int = 0) -> Node:
    return apply(ops.reverse_prefixes, x, lengths, axis=time_axis, batch_axis=batch_axis)


@operator("OneHot", since=9)
def one_hot(indices: Node, depth: Node, values: Node, *, context: Context, axis: int = -1) -> Node:
    indices, depth = (cast(x, dtypes.int64) for x in (indices, depth))
    axis, (count,) = axis_of(axis, indices.rank + 1), context.shape(depth)
    before, after = indices.shape[:axis], indices.shape[axis:]
    classes = iota((*before, count, *after), axis)
    distance = apply(ops.subtract, classes, reshaped(indices, (*before, 1, *after)))
    # A negative index counts from the end, so its distance is `count`.
    is_hot = apply(ops.or_, *(apply(ops.equal, distance, size_node(x)) for x in (0, count)))
    off, on = split_elements(reshaped(values, (2,)))
    return apply(ops.where, is_hot, on, off)


def _cumulative(
    product: bool, x: Node, along: Node, *, context: Context, exclusive: int = 0, reverse: int = 0
) -> Node:
    (axis,) = (axis_of(given, x.rank) for given in context.integers(along, "axis"))
    x = flipped(x, axis) if reverse else x
    x = apply(ops.cumulative_sum, x, axis=axis, exclusive=bool(exclusive), product=product)
    return flipped(x, axis) if reverse else x


operator("CumSum", since=11)(partial(_cumulative, False))
operator("CumProd", since=26)(partial(_cumulative, True))


@operator("Compress", since=9)
def compress(x: Node, condition: Node, *, context: Context, axis: int | None = None) -> Node:
    x = raveled(x) if axis is None else x
    # As in ONNX Runtime, the part of a condition that is beyond the axis is ignored.
    condition = raveled(condition)
    length = dims.minimum(condition.shape[0], x.shape[axis_of(axis or 0, x.rank)])
    positions = nonzero(sliced(condition, 0, 0, length), context=context)
    return gather(x, reshaped(positions, positions.shape[1:]), context=context, axis=axis or 0)


@operator("NonZero", since=9)
def nonzero(x: Node, *, context: Context) -> Node:
    shape = x.shape or (1,)
    if not (x.is_constant or x.is_small):  # Only tensor expressions fold.
        return true_positions(cast(x, dtypes.bool_), context.define_size)
    ones = cast(cast(raveled(x), dtypes.bool_), dtypes.int64)
    count = context.define_size(apply(ops.reduce, ones, axes=(0,), reducer=te.sum))
    positions = apply(ops.positions_of_steps, apply(ops.cumulative_sum, ones, axis=0), length=count)
    strides = [dims.product(shape[axis + 1 :]) for axis in range(len(shape))]
    divisors, extents = (size_node(*sizes, shape=(len(shape), 1)) for sizes in (strides, shape))
    return apply(ops.remainder, apply(ops.divide, positions, divisors), extents)
