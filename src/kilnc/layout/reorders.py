"""The reorder, as a tensor expression."""

from __future__ import annotations

from kilnc import dims, te
from kilnc.dims import Dim
from kilnc.layout.tags import Tag


def reorder(source: te.Tensor, *, tag: Tag) -> te.Tensor:
    """The physical image of `source` in format `tag`: its axes are the tag's, its padding zero."""

    def element(*physical: Dim) -> te.Expr:
        indices = tag.to_logical(physical)
        return te.strict(te.where(dims.inside(indices, source.shape), source[indices], 0))

    return te.tabulate(tag.physical_shape(source.shape), element, name="reorder")
