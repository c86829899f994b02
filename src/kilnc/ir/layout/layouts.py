"""Buffer layouts: the map from a tensor's indices to offsets in memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kilnc.base import dims
from kilnc.base.dims import Dim, Shape
from kilnc.base.dtypes import DType
from kilnc.base.target import CACHE_LINE
from kilnc.ir.layout.tags import Tag


@dataclass(frozen=True)
class Layout:
    """A strided view, starting at `origin`, of a buffer of shape `extents` in format `tag`.

    Outside the view lie a row's padding, a halo of zeros, or a concatenation's other operands.
    """

    tag: Tag
    extents: Shape
    origin: Shape
    strides: tuple[int, ...] | None = None  # Explicit strides, which override the tag's.
    has_slack: bool = False  # A vector that begins inside the view may be read whole.
    # The slices of this many outer axes are staggered, by so many unused elements after each.
    stagger: tuple[int, int] = (0, 0)

    @staticmethod
    def dense(shape: Sequence[Dim], tag: Tag | None = None) -> Layout:
        return Layout(tag or Tag.plain(len(shape)), tuple(shape), (0,) * len(shape))

    @staticmethod
    def strided(shape: Sequence[Dim], strides: tuple[int, ...]) -> Layout:
        order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        return replace(Layout.dense(shape, Tag(tuple(order))), strides=strides)

    def view(self, start: Sequence[Dim]) -> Layout:
        """The layout of the part that begins at `start`."""
        origin = tuple([a + b for a, b in zip(self.origin, start, strict=True)])
        return Layout(self.tag, self.extents, origin, self.strides, self.has_slack, self.stagger)

    def staggered(self, axes: int, dtype: DType) -> Layout:
        """With a cache line after each slice of the outer `axes`, so they fall into other sets."""
        size = dims.product(self.tag.physical_shape(self.extents)[axes:]) * dtype.bytes
        if isinstance(size, int) and size % (4 * CACHE_LINE):
            return self  # They already do.
        return replace(self, stagger=(axes, CACHE_LINE // dtype.bytes))

    def map(self, change: Callable[[Dim], Dim]) -> Layout:
        """With `change` applied to each extent, and then to each coordinate of the origin."""
        extents, origin = tuple(map(change, self.extents)), tuple(map(change, self.origin))
        return Layout(self.tag, extents, origin, self.strides, self.has_slack, self.stagger)

    @property
    def elements(self) -> Dim:
        if self.strides:
            return 1 + self.offset([extent - 1 for extent in self.extents])
        shape, (axes, gap) = self.tag.physical_shape(self.extents), self.stagger
        return dims.product(shape) + gap * dims.product(shape[:axes])

    def bytes(self, dtype: DType) -> Dim:
        return self.elements * dtype.bytes

    def offset(self, indices: Sequence[Dim]) -> Dim:
        """Where `indices` lie, in elements from the start of the buffer."""
        return _offset(self, tuple(indices))

    def __str__(self) -> str:
        text = f"{self.strides or self.tag}[{', '.join(map(str, self.extents))}]"
        text += " with slack" * self.has_slack
        text += " staggered {} by {}".format(*self.stagger) * any(self.stagger)
        shifted = any(start != 0 for start in self.origin)
        return f"{text} from [{', '.join(map(str, self.origin))}]" if shifted else text


@dims.memoized(1 << 14)
def _offset(layout: Layout, indices: Shape) -> Dim:
    if layout.strides:
        return dims.total(at * step for at, step in zip(indices, layout.strides, strict=True))
    physical = layout.tag.to_physical(layout.view(indices).origin)
    shape, (axes, gap) = layout.tag.physical_shape(layout.extents), layout.stagger
    return dims.flatten(physical, shape) + gap * dims.flatten(physical[:axes], shape[:axes])
