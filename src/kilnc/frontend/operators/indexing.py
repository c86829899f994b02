"""Operators that index with data, or find indices in it."""

from __future__ import annotations

from kilnc import dims, dtypes, ops, te
from kilnc.frontend.context import Context
from kilnc.frontend.operators.shapes import reshaped
from kilnc.frontend.table import axis_of, operator
from kilnc.graph import Node, apply, known


@operator("Gather")
def gather(data: Node, indices: Node, *, context: Context, axis: int = 0) -> Node:
    axis = axis_of(axis, data.rank)
    if indices.scalar is None or not indices.dtype.is_integer:
        return apply(ops.gather, data, indices, axis=axis)
    # One known index is a slice, which later passes can see through.
    extent, index = data.shape[axis], int(indices.scalar)
    start = extent + index if index < 0 else index
    message = "The index {} is out of range for an axis of size {}."
    context.require(dims.Requirement(dims.inside([start], [extent]), message, (index, extent)))
    picked = apply(ops.slice_axis, data, axis=axis, start=start, length=1)
    return reshaped(picked, ops.replaced(data.shape, axis, *indices.shape))


@operator("GatherElements", since=11)
def gather_elements(data: Node, indices: Node, *, axis: int = 0) -> Node:
    return apply(ops.gather_elements, data, indices, axis=axis_of(axis, data.rank))


@operator("GatherND", since=11)
def gather_nd(data: Node, indices: Node, *, batch_dims: int = 0) -> Node:
    return apply(ops.gather_nd, data, indices, batch_axes=batch_dims)


@operator("CumSum", since=11)
def cumulative_sum(
    x: Node, along: Node, *, context: Context, exclusive: int = 0, reverse: int = 0
) -> Node:
    (given,) = context.integers(along)
    axis = axis_of(given, x.rank)

    def facing(y: Node) -> Node:
        length = y.shape[axis]
        return (
            apply(ops.slice_axis, y, axis=axis, start=length - 1, length=length, step=-1)
            if reverse
            else y
        )

    return facing(apply(ops.cumulative_sum, facing(x), axis=axis, exclusive=bool(exclusive)))


@operator("NonZero", since=9)
def nonzero(x: Node, *, context: Context) -> Node:
    shape = x.shape or (1,)
    flags = apply(ops.cast, reshaped(x, (dims.product(shape),)), dtype=dtypes.bool_)
    ones = apply(ops.cast, flags, dtype=dtypes.int64)
    count = context.define_size(apply(ops.reduce, ones, axes=(0,), reducer=te.sum))
    positions = apply(ops.positions_of_steps, apply(ops.cumulative_sum, ones, axis=0), length=count)

    def column(sizes: list[dims.Dim]) -> Node:
        return known(list(map(te.index_value, sizes)), (len(shape), 1), dtypes.int64)

    strides = column([dims.product(shape[axis + 1 :]) for axis in range(len(shape))])
    return apply(ops.remainder, apply(ops.divide, positions, strides), column(list(shape)))
