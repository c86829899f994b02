"""Sliding windows: their geometry, and pooling."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from kilnc import dims, dtypes, te
from kilnc.dims import Dim, Requirement, Shape
from kilnc.errors import ExpressionError
from kilnc.te import Expr, Tensor


def window_counts(
    space: Shape, window: Shape, strides: tuple[int, ...], dilations: tuple[int, ...]
) -> tuple[Shape, list[Requirement]]:
    """How many windows fit along each axis."""
    if min(*strides, *dilations, 1) < 1:
        raise ExpressionError(f"Strides {strides} and dilations {dilations} must be positive.")
    spans = [(size - 1) * gap + 1 for size, gap in zip(window, dilations, strict=True)]
    axes = list(zip(space, spans, strides, strict=True))
    message = "A window of {} does not fit in an axis of {}, padding included."
    return (
        tuple(dims.maximum((extent - span) // stride + 1, 0) for extent, span, stride in axes),
        [
            Requirement(dims.at_least(extent, span), message, (span, extent))
            for extent, span, _ in axes
        ],
    )


@dataclass(frozen=True)
class Window:
    """One entry for each axis after the batch and the channels."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape
    overhang: bool = False  # Whether a last window may reach past the padding.

    def padded(self, space: Shape) -> Shape:
        return tuple(map(dims.total, zip(space, self.before, self.after, strict=True)))

    def counts(self, space: Shape) -> tuple[Shape, list[Requirement]]:
        slack = [(stride - 1) * self.overhang for stride in self.strides]
        room = tuple(
            extent + extra for extent, extra in zip(self.padded(space), slack, strict=True)
        )
        counts, requirements = window_counts(room, self.size, self.strides, self.dilations)
        if self.overhang:  # But no window may start beyond the data.
            starts = map(
                dims.ceil_div, map(dims.total, zip(space, self.before, strict=True)), self.strides
            )
            counts = tuple(map(dims.minimum, counts, starts))
        return counts, requirements

    def taps(self) -> list[Dim]:
        return [te.summed_index((0, size), "tap") for size in self.size]

    def positions(self, place: Shape, taps: list[Dim]) -> Iterator[Dim]:
        for axis, tap in enumerate(taps):
            yield place[axis] * self.strides[axis] + tap * self.dilations[axis] - self.before[axis]


def _pool(x: Tensor, window: Window, reducer: te.Reducer, outside: float, name: str) -> Tensor:
    counts, requirements = window.counts(x.shape[2:])

    def element(*at: Dim) -> Expr:
        taps = window.taps()
        source = list(window.positions(at[2:], taps))
        value = x[[*at[:2], *source]].astype(dtypes.accumulator(x.dtype))
        return reducer(te.where(dims.inside(source, x.shape[2:]), value, outside), taps)

    return te.tabulate((*x.shape[:2], *counts), element, name, requirements)


def max_pool(x: Tensor, *, window: Window) -> Tensor:
    peaks = _pool(x, window, te.max, x.dtype.lowest, "peaks")
    return te.tabulate(peaks.shape, lambda *at: peaks[at].astype(x.dtype), "max_pool")


def average_pool(x: Tensor, *, window: Window, count_padding: bool) -> Tensor:
    sums = _pool(x, window, te.sum, 0, "sums")

    def taps_inside(axis: int, index: Dim) -> Dim:
        start = index * window.strides[axis] - window.before[axis]
        low = -window.before[axis] if count_padding else 0
        high = x.shape[2 + axis] + (window.after[axis] if count_padding else 0)
        first = dims.maximum(dims.ceil_div(low - start, window.dilations[axis]), 0)
        return (
            dims.minimum(dims.ceil_div(high - start, window.dilations[axis]), window.size[axis])
            - first
        )

    def element(*at: Dim) -> Expr:
        count = dims.product(taps_inside(axis, index) for axis, index in enumerate(at[2:]))
        return (sums[at] / count).astype(x.dtype)

    return te.tabulate(sums.shape, element, "average_pool")
