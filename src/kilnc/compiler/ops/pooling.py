"""Sliding windows: their geometry, and pooling."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import add, mul

from kilnc import te
from kilnc.base import dims, dtypes
from kilnc.base.dims import Dim, Requirement, Shape
from kilnc.base.errors import ExpressionError
from kilnc.compiler.ops.shapes import padded_shape, replaced
from kilnc.te import Expr, Tensor

_MAX_WHOLE_WINDOW = 16  # A shorter one wastes little, and its loop keeps a constant extent.


def window_counts(
    space: Shape, window: Shape, strides: tuple[int, ...], dilations: tuple[int, ...]
) -> tuple[Shape, list[Requirement]]:
    """How many windows fit along each axis."""
    if min(*strides, *dilations, 1) < 1:
        raise ExpressionError(f"Strides {strides} and dilations {dilations} must be positive.")
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(window, dilations, strict=True)]
    axes = list(zip(space, spans, strides, strict=True))
    message = "A window of {} does not fit in an axis of {}, padding included."
    counts = tuple(dims.maximum((n - span) // stride + 1, 0) for n, span, stride in axes)
    return counts, [Requirement(dims.at_least(n, span), message, (span, n)) for n, span, _ in axes]


@dataclass(frozen=True)
class Window:
    """A sliding window. Each tuple has an entry per spatial axis; `before` and `after` are pads."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape
    overhang: bool = False  # Whether the last window may reach past the padding: ceil mode.
    is_padded: bool = False  # Whether a pool's operand already has the `margins` around its data.

    @property
    def margins(self) -> tuple[Shape, Shape]:
        """How far any window can reach before the data, and after it."""
        return self.before, tuple(map(add, self.after, (stride - 1 for stride in self.strides)))

    def space_of(self, x: Tensor) -> Shape:
        """The extents of the data in a pool's operand."""
        axes = zip(x.shape[2:], *self.margins, strict=True)
        return tuple(extent - (low + high) * self.is_padded for extent, low, high in axes)

    def pooled_counts(self, space: Shape) -> tuple[Shape, list[Requirement]]:
        """As `counts`, but a window may be larger than the padded input, as in ONNX Runtime.

        That rounds `(room - span) / stride` towards zero. So a window that is too large by less
        than a stride still gives one element, and by less than two strides, none.
        """
        counts, requirements = list(self.counts(space)[0]), []
        for axis, (extent, stride) in enumerate(zip(space, self.strides, strict=True)):
            span = (self.size[axis] - 1) * self.dilations[axis] + 1
            pads = self.before[axis] + self.after[axis]
            least = max(span - 2 * stride + 1, 0)
            message = "A window of {} is too large for an axis of {}, padding included."
            fits = dims.at_least(extent + pads, least)
            requirements.append(Requirement(fits, message, (span, extent + pads)))
            if self.overhang or stride == 1 or dims.at_least(1 + pads, span).always:
                continue
            requirements.append(Requirement(dims.at_least(extent, 1), "Cannot pool an empty axis."))
            reaches = dims.at_least(dims.maximum(extent, 1) + pads + stride, span + 1).flag
            counts[axis] = dims.maximum(counts[axis], reaches)
        return tuple(counts), requirements

    def counts(self, space: Shape) -> tuple[Shape, list[Requirement]]:
        slack = [(stride - 1) * self.overhang for stride in self.strides]
        room = padded_shape(space, self.before, self.after, slack)
        counts, requirements = window_counts(room, self.size, self.strides, self.dilations)
        if self.overhang:  # But no window may start beyond the data.
            starts = map(dims.ceil_div, padded_shape(space, self.before), self.strides)
            counts = tuple(map(dims.minimum, counts, starts))
        return counts, requirements

    def always_meets(self, space: Shape) -> bool:
        """Whether each window has an element of the input, and no gaps."""
        axes = zip(self.size, self.before, self.after, space, strict=True)
        margins: list[Dim] = []
        for size, low, high, extent in axes:
            margins += [size - 1 - low, size - 1 - high]
            if self.overhang or not dims.is_nonnegative(size - 1 - low - high):
                margins.append(extent - 1)  # Otherwise an empty axis has no windows.
        return set(self.dilations) == {1} and dims.Condition.of(margins).always

    def taps(self) -> list[Dim]:
        return [te.summed_index((0, size), "tap") for size in self.size]

    def taps_near(self, position: Shape, space: Shape) -> tuple[list[Dim], list[Dim]]:
        """Reduction indices, and their taps. A long window is cut to the length of the input."""
        if self.is_padded:
            return (taps := self.taps()), taps
        indices, taps = [], []
        for axis, (size, dilation) in enumerate(zip(self.size, self.dilations, strict=True)):
            length: Dim = size
            if size > _MAX_WHOLE_WINDOW or isinstance(space[axis], int):
                length = dims.minimum(size, dims.ceil_div(space[axis], dilation))
            outside = dims.ceil_div(
                self.before[axis] - position[axis] * self.strides[axis], dilation
            )
            indices.append(te.summed_index((0, length), "tap"))
            taps.append(indices[-1] + dims.minimum(dims.maximum(outside, 0), size - length))
        return indices, taps

    def positions(self, position: Shape, taps: list[Dim]) -> Iterator[Dim]:
        for axis, tap in enumerate(taps):
            yield (
                position[axis] * self.strides[axis] + tap * self.dilations[axis] - self.before[axis]
            )


def _pool(x: Tensor, window: Window, reducer: te.Reducer, outside: float, name: str) -> Tensor:
    counts, requirements = window.pooled_counts(space := window.space_of(x))

    def element(*at: Dim) -> Expr:
        indices, taps = window.taps_near(at[2:], space)
        source = list(window.positions(at[2:], taps))
        is_inside = dims.inside(source, space)
        if window.is_padded:
            source, is_inside = list(map(add, source, window.before)), dims.ALWAYS
        elif reducer is te.max and window.always_meets(space):
            # A maximum can take the nearest element twice, which needs no branch.
            clamped = (
                dims.minimum(dims.maximum(i, 0), n - 1) for i, n in zip(source, space, strict=True)
            )
            source, is_inside = list(clamped), dims.ALWAYS
        value = x[[*at[:2], *source]].astype(dtypes.accumulator(x.dtype))
        return reducer(te.where(is_inside, value, outside), indices)

    return te.tabulate((*x.shape[:2], *counts), element, name, requirements)


def max_pool(x: Tensor, *, window: Window) -> Tensor:
    peaks = _pool(x, window, te.max, x.dtype.lowest, "peaks")
    return te.tabulate(peaks.shape, lambda *at: peaks[at].astype(x.dtype), "max_pool")


def max_pool_positions(x: Tensor, peaks: Tensor, *, window: Window, column_major: bool) -> Tensor:
    """The flat index in `x` of each window's first maximum, given the maxima `peaks`."""
    step, space = -1 if column_major else 1, x.shape[2:]

    def element(*at: Dim) -> Expr:
        indices, taps = window.taps_near(at[2:], space)
        source = list(window.positions(at[2:], taps))
        value, nowhere = x[[*at[:2], *source]], dtypes.int64.highest
        position = dims.flatten([*at[:2], *source[::step]], [*x.shape[:2], *space[::step]])
        found = te.where(te.equal(value, peaks[at]) | te.isnan(value), position, nowhere)
        return te.min(te.where(dims.inside(source, space), found, nowhere), indices)

    return te.tabulate(peaks.shape, element, "max_pool_positions")


def sum_pool(x: Tensor, *, window: Window) -> Tensor:
    """The sum of each window, in the accumulator type."""
    return _pool(x, window, te.sum, 0, "sum_pool")


def overlap_windows(columns: Tensor, *, window: Window, space: Shape) -> Tensor:
    """col2im: sums `[batch, channels, *taps, *windows]` back into an image."""

    def element(image: Dim, channel: Dim, *position: Dim) -> Expr:
        taps, counts = window.taps(), columns.shape[2 + len(position) :]
        firsts = window.positions((0,) * len(position), taps)
        distances = [index - first for index, first in zip(position, firsts, strict=True)]
        windows = list(map(dims.floordiv, distances, window.strides))
        remainders = dims.total(map(dims.mod, distances, window.strides))
        exists = dims.inside(windows, counts) & dims.at_least(0, remainders)
        return te.sum(te.where(exists, columns[[image, channel, *taps, *windows]], 0), taps)

    return te.tabulate((*columns.shape[:2], *space), element, "overlap_windows")


def neighbours_sum(x: Tensor, *, axis: int, size: int) -> Tensor:
    """The sum of the `size` elements around each element. An even size reaches further forward."""

    def element(*at: Dim) -> Expr:
        others = [at[axis] + tap - (size - 1) // 2 for tap in range(size)]
        terms = (
            te.where(dims.inside([index], [x.shape[axis]]), x[replaced(at, axis, index)], 0)
            for index in others
        )
        return reduce(add, terms)

    return te.tabulate(x.shape, element, "neighbours_sum")


def average_pool(
    x: Tensor, *, window: Window, count_padding: bool, count_overhang: bool = False
) -> Tensor:
    sums = _pool(x, window, te.sum, 0, "sums")

    def taps_inside(axis: int, index: Dim) -> Dim:
        if count_overhang:
            return window.size[axis]
        start = index * window.strides[axis] - window.before[axis]
        low = -window.before[axis] if count_padding else 0
        high = window.space_of(x)[axis] + (window.after[axis] if count_padding else 0)
        first = dims.maximum(dims.ceil_div(low - start, window.dilations[axis]), 0)
        end = dims.minimum(dims.ceil_div(high - start, window.dilations[axis]), window.size[axis])
        return end - first

    def counts_along(axis: int) -> Tensor:
        def count(index: Dim) -> Expr:
            return te.cast(taps_inside(axis, index), sums.dtype)

        return te.tabulate((sums.shape[2 + axis],), count, "counts")

    # On planes the count differs from lane to lane, so each axis's counts are stored.
    tables = [counts_along(axis) for axis in range(x.rank - 2) if window.is_padded]

    def element(*at: Dim) -> Expr:
        count: Expr | Dim = dims.product(taps_inside(*pair) for pair in enumerate(at[2:]))
        if tables and not isinstance(count, int):
            count = reduce(mul, (table[index] for table, index in zip(tables, at[2:], strict=True)))
        return (sums[at] / count).astype(x.dtype)

    return te.tabulate(sums.shape, element, "average_pool")
