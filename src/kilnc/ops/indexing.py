"""Operators that read their indices from data. Each index is checked where it is used."""

from __future__ import annotations

from kilnc import dims, te
from kilnc.dims import Dim, Requirement, Shape
from kilnc.errors import ExpressionError
from kilnc.te import Expr, Tensor


def _not_empty(extents: Shape, shape: Shape) -> list[Requirement]:
    """A kernel replaces a bad index by zero until it can stop, so there must be an element zero."""
    needed = dims.minimum(dims.product(shape), 1)
    message = "Cannot look anything up in an empty axis."
    return [Requirement(dims.at_least(extent, needed), message) for extent in extents]


def _not_beyond(sizes: Shape, extents: Shape) -> list[Requirement]:
    message = "The indices have size {} where the data has only {}."
    pairs = zip(sizes, extents, strict=True)
    return [
        Requirement(dims.at_least(extent, size), message, (size, extent)) for size, extent in pairs
    ]


def gather(data: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    end = axis + indices.rank
    shape = (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :])
    return te.tabulate(
        shape,
        lambda *at: data[[*at[:axis], indices[at[axis:end]], *at[end:]]],
        "gather",
        _not_empty((data.shape[axis],), shape),
    )


def gather_elements(data: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    if indices.rank != data.rank:
        raise ExpressionError(f"The indices have {indices.rank} axes, and the data {data.rank}.")
    others = [shape[:axis] + shape[axis + 1 :] for shape in (indices.shape, data.shape)]
    return te.tabulate(
        indices.shape,
        lambda *at: data[[*at[:axis], indices[at], *at[axis + 1 :]]],
        "gather_elements",
        _not_empty((data.shape[axis],), indices.shape) + _not_beyond(*others),
    )


def gather_nd(data: Tensor, indices: Tensor, *, batch_axes: int) -> Tensor:
    *outer, depth = indices.shape
    if not isinstance(depth, int) or batch_axes + depth > data.rank or batch_axes > len(outer):
        raise ExpressionError(f"Indices of shape {indices.shape} do not fit {data.rank} axes.")
    count = depth

    def element(*at: Dim) -> Expr:
        position = [indices[[*at[: len(outer)], axis]] for axis in range(count)]
        return data[[*at[:batch_axes], *position, *at[len(outer) :]]]

    shape = (*outer, *data.shape[batch_axes + depth :])
    requirements = _not_empty(data.shape[batch_axes : batch_axes + depth], shape)
    requirements += _not_beyond(indices.shape[:batch_axes], data.shape[:batch_axes])
    return te.tabulate(shape, element, "gather_nd", requirements)
