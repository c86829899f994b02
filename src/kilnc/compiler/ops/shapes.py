"""Data movement: views, concatenation, padding, and tensors made from sizes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Literal

from kilnc import te
from kilnc.base import dims
from kilnc.base.dims import Dim, Requirement, Shape
from kilnc.base.dtypes import DType
from kilnc.base.errors import ExpressionError
from kilnc.compiler.ops.broadcasting import broadcast_indices, broadcast_shapes
from kilnc.te import Expr, Tensor


def replaced(values: Shape, axis: int, *new: Dim) -> Shape:
    return (*values[:axis], *new, *values[axis + 1 :])


def padded_shape(shape: Shape, *pads: Sequence[Dim]) -> Shape:
    return tuple(map(dims.total, zip(shape, *pads, strict=True)))


def copy(x: Tensor) -> Tensor:
    """Unlike the views below, this always gets a buffer of its own."""
    return te.tabulate(x.shape, lambda *at: x[at], "copy")


def anchored(x: Tensor) -> Tensor:
    """As an operator's second stage, this makes it set the order of its kernel's loops."""
    return te.tabulate(x.shape, lambda *at: x[at], "anchored")


def reshape(x: Tensor, *, shape: Shape) -> Tensor:
    before, after = dims.product(x.shape), dims.product(shape)
    fits = Requirement(
        dims.equal(before, after), "Cannot reshape {} elements to {}.", (before, after)
    )
    # Unchanged trailing axes are kept out of the index arithmetic: a division by a sum of dynamic
    # dimensions, such as a KV cache's length plus the new tokens', would not simplify away.
    old, new = x.rank, len(shape)
    while min(old, new) > 1 and x.shape[old - 1] == shape[new - 1]:
        old, new = old - 1, new - 1

    def element(*at: Dim) -> Expr:
        return x[[*dims.unflatten(dims.flatten(at[:new], shape[:new]), x.shape[:old]), *at[new:]]]

    return te.tabulate(shape, element, "reshape", [fits])


def conform(x: Tensor, *, shape: Shape, noun: str) -> Tensor:
    """`x`, which must have `shape`. That replaces its own dynamic dimensions."""
    if x.rank != len(shape):
        raise ExpressionError(f"The {noun} must have shape {shape}, not {x.shape}.")
    requirements = [
        Requirement(dims.equal(*sizes), f"Axis {axis} of the {noun} must be {{}}, not {{}}.", sizes)
        for axis, sizes in enumerate(zip(shape, x.shape, strict=True))
    ]
    return te.tabulate(shape, lambda *at: x[at], "conform", requirements)


def transpose(x: Tensor, *, order: tuple[int, ...]) -> Tensor:
    if sorted(order) != list(range(x.rank)):
        raise ExpressionError(f"{list(order)} is not a permutation of {x.rank} axes.")
    return te.tabulate(
        [x.shape[axis] for axis in order],
        lambda *at: x[[at[order.index(axis)] for axis in range(x.rank)]],
        "transpose",
    )


def slice_axis(x: Tensor, *, axis: int, start: Dim, length: Dim, step: int = 1) -> Tensor:
    """The caller ensures that the slice lies inside `x`."""
    return te.tabulate(
        replaced(x.shape, axis, length),
        lambda *at: x[replaced(at, axis, start + at[axis] * step)],
        "slice",
    )


def expand(x: Tensor, *, shape: Shape) -> Tensor:
    shape, requirements = broadcast_shapes(x.shape, shape)
    return te.tabulate(
        shape, lambda *at: x[broadcast_indices(at, shape, x.shape)], "expand", requirements
    )


def tile(x: Tensor, *, repeats: Shape) -> Tensor:
    shape = [extent * count for extent, count in zip(x.shape, repeats, strict=True)]
    return te.tabulate(shape, lambda *at: x[list(map(dims.mod, at, x.shape))], "tile")


def repeat(x: Tensor, *, counts: Shape) -> Tensor:
    """Repeats each element `counts[axis]` times along each axis, like `np.repeat`."""
    shape = [extent * count for extent, count in zip(x.shape, counts, strict=True)]
    return te.tabulate(shape, lambda *at: x[list(map(dims.floordiv, at, counts))], "repeat")


def diagonal(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    """Axis i of `x` is indexed by axis `axes[i]` of the result."""
    shape = [x.shape[axes.index(axis)] for axis in range(max(axes) + 1)]
    requirements = [
        Requirement(dims.equal(*sizes), "A diagonal needs equal sizes, not {} and {}.", sizes)
        for sizes in zip(x.shape, (shape[axis] for axis in axes), strict=True)
    ]
    return te.tabulate(shape, lambda *at: x[[at[axis] for axis in axes]], "diagonal", requirements)


def concat(*pieces: Tensor, axis: int) -> Tensor:
    """A piece of length 0 may have any other dimensions, as an empty KV cache often has."""
    if len(ranks := {piece.rank for piece in pieces}) > 1:
        raise ExpressionError(f"Cannot concatenate tensors of different ranks: {sorted(ranks)}.")
    message = f"Only axis {axis} may differ in a concatenation, but another has {{}} and {{}}."
    # The other dimensions come from the pieces least likely to be empty, static where possible.
    filled = [x for x in pieces if isinstance(x.shape[axis], int) and x.shape[axis]] or pieces
    model = tuple(
        next((size for size in sizes if isinstance(size, int)), sizes[0])
        for sizes in zip(*(piece.shape for piece in reversed(filled)), strict=True)
    )
    requirements = [
        Requirement(dims.equal(a * is_filled, b * is_filled), message, (a, b))
        for piece in pieces
        for is_filled in [dims.minimum(piece.shape[axis], 1)]
        for a, b in zip(replaced(model, axis), replaced(piece.shape, axis), strict=True)
    ]
    starts = list(accumulate((piece.shape[axis] for piece in pieces), initial=0))

    def element(at: Shape, low: int, high: int) -> Expr:
        if high - low == 1:
            return pieces[low][replaced(at, axis, at[axis] - starts[low])]
        middle = (low + high) // 2
        beyond = dims.at_least(at[axis], starts[middle])
        return te.where(beyond, element(at, middle, high), element(at, low, middle))

    shape = replaced(model, axis, starts[-1])
    return te.tabulate(shape, lambda *at: element(at, 0, len(pieces)), "concat", requirements)


def pad(x: Tensor, value: Tensor, *, before: Shape, after: Shape) -> Tensor:
    def element(*at: Dim) -> Expr:
        source = [index - margin for index, margin in zip(at, before, strict=True)]
        return te.where(dims.inside(source, x.shape), x[source], value[()])

    return te.tabulate(padded_shape(x.shape, before, after), element, "pad")


def extend(
    x: Tensor, *, before: Shape, after: Shape, mode: Literal["edge", "reflect", "wrap"]
) -> Tensor:
    """Pads with the tensor's own elements."""

    def source(index: Dim, margin: Dim, extent: Dim, size: Dim) -> Dim:
        index -= margin
        if size == extent and margin == 0:
            return index
        if mode == "edge":
            return dims.minimum(dims.maximum(index, 0), extent - 1)
        if mode == "wrap":
            return index % extent
        period = dims.maximum(2 * extent - 2, 1)
        return dims.minimum(index % period, period - index % period)

    shape = padded_shape(x.shape, before, after)
    requirements = [
        Requirement(dims.at_least(n, dims.minimum(size, 1)), f"Cannot {mode}-pad an empty axis.")
        for n, size in zip(x.shape, shape, strict=True)
    ]

    def element(*at: Dim) -> Expr:
        indices = list(map(source, at, before, x.shape, shape))
        if mode != "reflect" or indices[-1:] == list(at[-1:]):
            return x[indices]
        # Margins shorter than the row need no division, which is slow by a dynamic length.
        last, distance = x.shape[-1] - 1, dims.maximum(at[-1] - before[-1], before[-1] - at[-1])
        folds_once = dims.at_least(last, before[-1]) & dims.at_least(last, after[-1])
        near = x[[*indices[:-1], dims.minimum(distance, 2 * last - distance)]]
        return te.where(folds_once, near, x[indices])

    return te.tabulate(shape, element, "extend", requirements)


def triangle(x: Tensor, *, upper: bool, diagonal: Dim) -> Tensor:
    def element(*at: Dim) -> Expr:
        above = at[-1] - at[-2] - diagonal
        return te.where(dims.at_least(above if upper else -above, 0), x[at], 0)

    return te.tabulate(x.shape, element, "triangle")


def literal(*, elements: tuple[Expr, ...], shape: Shape, dtype: DType) -> Tensor:
    """A small tensor of expressions in sizes, such as another tensor's shape."""
    options = elements or (te.const(0, dtype),)
    return te.tabulate(shape, lambda *at: te.choose(dims.flatten(at, shape), options), "literal")


def arange(*, length: Dim) -> Tensor:
    return te.tabulate((length,), te.index_value, "arange")
