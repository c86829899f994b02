"""Operators that create, reshape, slice, pad and concatenate tensors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from itertools import accumulate

import onnx

from kilnc.base import dims, dtypes
from kilnc.base.dims import Dim
from kilnc.base.errors import ModelError
from kilnc.compiler import ops
from kilnc.compiler.graph import Node, apply, constant
from kilnc.compiler.onnx.attributes import axes_of, axis_of, check_option, choose
from kilnc.compiler.onnx.builders import (
    cast,
    iota,
    padded,
    reshaped,
    size_node,
    sliced,
    split_elements,
    squeezed,
)
from kilnc.compiler.onnx.context import Context
from kilnc.compiler.onnx.source import element_type
from kilnc.compiler.onnx.table import operator

_UNBOUNDED = 2**31 - 1  # Exporters write "to the end" as the largest 32- or 64-bit integer.


@operator("EyeLike", since=9)
def eye_like(x: Node, *, dtype: int = 0, k: int = 0) -> Node:
    rows, columns = (iota(x.shape, axis) for axis in range(x.rank))
    ones = apply(ops.equal, apply(ops.subtract, columns, rows), constant(k, dtypes.int64))
    return cast(ones, element_type(dtype) if dtype else x.dtype)


@operator("Constant")
def constant_node(
    *,
    context: Context,
    value: onnx.TensorProto | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Node:
    if value is not None:
        return context.source.constant(value)
    if value_float is not None or value_floats is not None:
        return constant(value_floats if value_float is None else value_float, dtypes.float32)
    return constant(value_ints if value_int is None else value_int, dtypes.int64)


@operator("ConstantOfShape", since=9)
def constant_of_shape(
    shape: Node, *, context: Context, value: onnx.TensorProto | None = None
) -> Node:
    element = constant(0, dtypes.float32) if value is None else context.source.constant(value)
    return apply(ops.expand, reshaped(element, ()), shape=context.shape(shape))


@operator("Shape")
def shape_of(x: Node, *, start: int = 0, end: int | None = None) -> Node:
    sizes = x.shape[start:end]
    return size_node(*sizes, shape=(len(sizes),))


@operator("Size")
def size_of(x: Node) -> Node:
    return size_node(dims.product(x.shape))


@operator("Range", since=11)
def range_(start: Node, limit: Node, delta: Node, *, context: Context, stash_type: int = 1) -> Node:
    result = start.dtype
    dtype = dtypes.accumulator(result) if result.is_float else dtypes.int64
    start, limit, delta = (cast(reshaped(x, ()), dtype) for x in (start, limit, delta))
    span = apply(ops.subtract, limit, start)
    length = context.known_sizes(span) if dtype.is_integer and delta.scalar else None
    if length is not None and (step := int(delta.scalar or 0)):
        count = dims.maximum(dims.ceil_div(length[0] if step > 0 else -length[0], abs(step)), 0)
    else:
        steps = apply(ops.divide, *(cast(x, dtypes.float64) for x in (span, delta)))
        count = context.define_size(apply(ops.relu, apply(ops.ceil, steps)))
    positions = cast(apply(ops.arange, length=count), dtype)
    if delta.scalar != 1:
        positions = apply(ops.multiply, positions, delta)
    if start.scalar != 0:
        positions = apply(ops.add, positions, start)
    return cast(positions, result)


def _resolved_on_data(x: Node, shape: Node, allowzero: int, context: Context) -> Node:
    """A `Reshape`'s target, with code that replaces each 0 or -1 that is computed."""
    elements = [reshaped(element, (1,)) for element in split_elements(shape)]
    known = [context.known_sizes(element) for element in elements]

    def replaced(element: Node, number: int, size: Node) -> Node:
        return apply(ops.where, apply(ops.equal, element, size_node(number)), size, element)

    for axis, size in enumerate(() if allowzero else x.shape[: len(elements)]):
        if known[axis] in (None, [0]):
            elements[axis] = replaced(elements[axis], 0, size_node(size))
    if [-1] not in known:
        rest = apply(ops.absolute, reduce(partial(apply, ops.multiply), elements))
        inferred = apply(ops.divide, size_node(dims.product(x.shape)), rest)
        pairs = zip(elements, known, strict=True)
        elements = [element if size else replaced(element, -1, inferred) for element, size in pairs]
    return apply(ops.concat, *elements, axis=0)


def _copied_if_zero(x: Node, sizes: list[Dim], axis: int, context: Context) -> Dim:
    """A dimension of `x` is 0 only if `x` is empty. Another tensor's may ask for a copy."""
    size, own = sizes[axis], x.shape[axis]
    if size == 0:
        return own
    if dims.is_nonnegative(size - 1) or {*dims.symbols([size])} <= {*dims.symbols(x.shape)}:
        return size
    if dims.product(ops.replaced(tuple(sizes), axis, own)) == dims.product(x.shape):
        context.require(dims.equal(size * size, size * own), "Cannot reshape {} to {}.", own, size)
        return own
    context.require_nonnegative(size)
    return dims.maximum(size, own * dims.at_least(0, size).flag)


@operator("Reshape", since=5)
def reshape(x: Node, shape: Node, *, context: Context, allowzero: int = 0) -> Node:
    if (sizes := context.known_sizes(shape)) is None:
        target = _resolved_on_data(x, shape, allowzero, context) if shape.is_small else shape
        sizes = context.sizes(target)
    elif not allowzero:
        if 0 in sizes[x.rank :]:
            raise ModelError(f"The target shape {sizes} copies an axis that {x.shape} lacks.")
        copied = range(min(x.rank, len(sizes)))
        sizes[: x.rank] = [_copied_if_zero(x, sizes, axis, context) for axis in copied]
    if sizes.count(-1) > 1:
        raise ModelError(f"The target shape {sizes} has more than one -1.")
    for size in sizes:
        if size != -1:
            context.require_nonnegative(size)
    if -1 in sizes:
        rest = dims.product(size for size in sizes if size != -1)
        sizes[sizes.index(-1)] = dims.floordiv(dims.product(x.shape), rest)
    return reshaped(x, sizes)


@operator("Flatten")
def flatten(x: Node, *, axis: int = 1) -> Node:
    axis = axis if axis == x.rank else axis_of(axis, x.rank)
    return reshaped(x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@operator("Squeeze")
def squeeze(
    x: Node, axes_input: Node | None = None, *, context: Context, axes: Sequence[int] = ()
) -> Node:
    axes = context.integers(axes_input, "axes") if axes_input else axes
    dropped = axes_of(axes, x.rank) or [
        axis for axis, size in enumerate(x.shape) if context.decide(dims.equal(size, 1))
    ]
    for axis in dropped:
        size = x.shape[axis]
        context.require(dims.equal(size, 1), f"Cannot squeeze axis {axis} of size {{}}.", size)
    return squeezed(x, dropped)


@operator("Unsqueeze")
def unsqueeze(
    x: Node, axes_input: Node | None = None, *, context: Context, axes: Sequence[int] = ()
) -> Node:
    axes = context.integers(axes_input, "axes") if axes_input else axes
    shape = list(x.shape)
    for axis in axes_of(axes, x.rank + len(axes)):
        shape.insert(axis, 1)
    return reshaped(x, shape)


@operator("Transpose")
def transpose(x: Node, *, perm: Sequence[int] | None = None) -> Node:
    return apply(ops.transpose, x, order=tuple(reversed(range(x.rank)) if perm is None else perm))


@operator("Expand", since=8)
def expand(x: Node, shape: Node, *, context: Context) -> Node:
    return apply(ops.expand, x, shape=context.shape(shape))


@operator("Tile", since=6)
def tile(x: Node, repeats: Node, *, context: Context) -> Node:
    counts = context.shape(repeats)
    if len(counts) != x.rank or not dims.symbols(x.shape[-1:]) or counts[-1] == 1:
        return apply(ops.tile, x, repeats=counts)
    # As an axis of their own, the copies of a dynamic row are found without dividing.
    rows = apply(ops.tile, reshaped(x, (*x.shape[:-1], 1, x.shape[-1])), repeats=(*counts, 1))
    return reshaped(rows, (*rows.shape[:-2], dims.product(rows.shape[-2:])))


@operator("Concat", since=4)
def concat(*pieces: Node, axis: int) -> Node:
    pieces = tuple(piece for piece in pieces if piece.shape != (0,)) or pieces[:1]
    axis = axis_of(axis, pieces[0].rank)
    filled = [piece for piece in pieces if piece.shape[axis : axis + 1] != (0,)]
    return apply(ops.concat, *filled or pieces[:1], axis=axis)


@operator("Split", since=2)
def split_(
    x: Node,
    sizes: Node | None = None,
    *,
    context: Context,
    outputs: int,
    axis: int = 0,
    split: Sequence[Dim] = (),
    num_outputs: int = 0,
) -> list[Node]:
    axis = axis_of(axis, x.rank)
    extent, lengths = x.shape[axis], context.shape(sizes) if sizes else split
    if not lengths:
        part = dims.ceil_div(extent, outputs) if num_outputs else extent // outputs
        last = dims.maximum(extent - part * (outputs - 1), 0) if num_outputs else part
        lengths = [*[part] * (outputs - 1), last]
    starts: list[Dim] = list(accumulate(lengths, initial=0))
    message = "The parts add up to {}, but the axis has size {}."
    context.require(dims.equal(starts[-1], extent), message, starts[-1], extent)
    return [sliced(x, axis, start, length) for start, length in zip(starts, lengths, strict=False)]


def _slice_bound(index: Dim, extent: Dim, low: int, high: Dim) -> Dim:
    """A slice's bound, which counts from the end if negative, clamped to `low` and `high`."""
    if isinstance(index, int) and abs(index) >= _UNBOUNDED:
        return high if index > 0 else dims.minimum(low, high)
    negative = dims.minimum(dims.maximum(-index, 0), 1)
    return dims.minimum(dims.maximum(index + negative * extent, low), high)


def _slice(
    x: Node, starts: Sequence[Dim], ends: Sequence[Dim], axes: Sequence[int], steps: Sequence[int]
) -> Node:
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        if step == 0:
            raise ModelError(f"The step along axis {axis} cannot be 0.")
        axis = axis_of(axis, x.rank)
        extent = x.shape[axis]
        high = extent if step > 0 else extent - 1
        start = _slice_bound(start, extent, 0, high)
        end = _slice_bound(end, extent, -(step < 0), high)
        step = max(min(step, _UNBOUNDED), -_UNBOUNDED)
        length = dims.maximum(dims.ceil_div(end - start if step > 0 else start - end, abs(step)), 0)
        x = apply(ops.slice_axis, x, axis=axis, start=start, length=length, step=step)
    return x


@operator("Slice")
def slice_by_attributes(
    x: Node, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] = ()
) -> Node:
    return _slice(x, starts, ends, axes, ())


@operator("Slice", since=10)
def slice_(
    x: Node,
    starts: Node,
    ends: Node,
    axes: Node | None = None,
    steps: Node | None = None,
    *,
    context: Context,
) -> Node:
    bounds = (context.sizes(node, signed=True) for node in (starts, ends))
    options = (context.integers(node, "axes and steps") if node else () for node in (axes, steps))
    return _slice(x, next(bounds), next(bounds), next(options), next(options))


@operator("Pad", since=2)
def pad(
    x: Node,
    pads_input: Node | None = None,
    filler: Node | None = None,
    axes: Node | None = None,
    *,
    context: Context,
    mode: str = "constant",
    pads: Sequence[Dim] = (),
    value: float = 0.0,
) -> Node:
    pads = context.sizes(pads_input, signed=True) if pads_input else pads
    named = [axis_of(a, x.rank) for a in context.integers(axes, "axes")] if axes else range(x.rank)
    before: list[Dim] = [0] * x.rank
    after = before.copy()
    for axis, first, last in zip(named, pads[: len(named)], pads[len(named) :], strict=True):
        # A negative pad crops, before any padding is added.
        start = dims.maximum(-first, 0)
        length = x.shape[axis] - start - dims.maximum(-last, 0)
        if mode == "constant" and not dims.is_nonnegative(length):
            before[axis], after[axis] = first, last  # The crop may reach into the other pad.
            length = x.shape[axis] + first + last
        context.require(dims.at_least(length, 0), f"`pads` crop axis {axis} to size {{}}.", length)
        if (before[axis], after[axis]) != (0, 0):
            continue
        x = sliced(x, axis, start, dims.maximum(length, 0))
        before[axis], after[axis] = dims.maximum(first, 0), dims.maximum(last, 0)
    if mode == "constant":
        return padded(x, before, after, filler or constant(value, x.dtype))
    check_option("mode", mode, ("constant", "edge", "reflect", "wrap"))
    return apply(ops.extend, x, before=tuple(before), after=tuple(after), mode=mode)


@operator("Trilu", since=14)
def trilu(x: Node, k: Node | None = None, *, context: Context, upper: int = 1) -> Node:
    (diagonal,) = context.sizes(k, signed=True) if k else (0,)
    return apply(ops.triangle, x, upper=bool(upper), diagonal=diagonal)


@operator("DepthToSpace")
def depth_to_space(x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    batch, channels, height, width = x.shape
    depth, block = channels // blocksize**2, (blocksize, blocksize)
    order = choose("mode", mode, {"DCR": (0, 3, 4, 1, 5, 2), "CRD": (0, 1, 4, 2, 5, 3)})
    split = (*block, depth) if mode == "DCR" else (depth, *block)
    blocks = transpose(reshaped(x, (batch, *split, height, width)), perm=order)
    return reshaped(blocks, (batch, depth, height * blocksize, width * blocksize))


@operator("SpaceToDepth")
def space_to_depth(x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    batch, channels, height, width = x.shape
    height, width = height // blocksize, width // blocksize
    blocks = reshaped(x, (batch, channels, height, blocksize, width, blocksize))
    order = choose("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    return reshaped(transpose(blocks, perm=order), (batch, channels * blocksize**2, height, width))
