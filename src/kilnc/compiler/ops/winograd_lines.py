"""Winograd's method along one axis, for any window and dilation: see `winograd.py`.

A tile has 4 outputs, a dilation apart. A window of up to 5 taps takes `taps + 3` products for each
tile, where a direct convolution takes `4 * taps`. A longer one is cut into pieces of 4 taps. As
those are a tile apart, each meets the next tile's transform, and the products form a convolution
of their own. That also takes in the window's other axes.
"""

from __future__ import annotations

import math
from functools import reduce
from operator import add
from typing import NamedTuple

from kilnc import te
from kilnc.base import dims
from kilnc.base.dims import Dim, Shape
from kilnc.compiler.ops.pooling import window_counts
from kilnc.compiler.ops.shapes import anchored, replaced
from kilnc.compiler.ops.winograd import Matrix, matrices, times
from kilnc.te import Expr, Tensor

_TILE = 4
_MAX_WHOLE_TAPS = 5  # More interpolation points would lose more digits than 2-D tiles do.


class Line(NamedTuple):
    axis: int  # Among the spatial axes.
    taps: int
    dilation: int

    @property
    def piece(self) -> int:
        return self.taps if self.taps <= _MAX_WHOLE_TAPS else _TILE

    @property
    def pieces(self) -> int:
        return math.ceil(self.taps / self.piece)

    @property
    def points(self) -> int:
        return _TILE + self.piece - 1

    @property
    def matrices(self) -> tuple[Matrix, Matrix, Matrix]:
        return matrices(_TILE, self.piece)

    def tiles(self, outputs: Dim) -> Dim:
        return dims.ceil_div(outputs, _TILE * self.dilation) * self.dilation


def line_weights(weights: Tensor, matrix: Tensor, *, line: Line) -> Tensor:
    """`[filters, channels, *window]` to `[points, *pieces, channels, filters]`."""
    filters, channels, *window = weights.shape

    def element(point: Dim, *at: Dim) -> Expr:
        def term(offset: int) -> Expr:
            tap = at[line.axis] * line.piece + offset
            weight = weights[[at[-1], at[-2], *replaced(at[:-2], line.axis, tap)]]
            return te.where(dims.inside([tap], [line.taps]), weight, 0) * matrix[point, offset]

        return reduce(add, map(term, range(line.piece)))

    pieces = replaced(tuple(window), line.axis, line.pieces)
    return te.tabulate((line.points, *pieces, channels, filters), element, "line_weights")


def line_image(x: Tensor, *, line: Line, outputs: Dim) -> Tensor:
    """`[batch, channels, *space]` to `[points, batch, *tiles, channels]`.

    The last tile repeats the last element, which only discarded outputs and zero taps meet.
    """
    (batch, channels), space, step = x.shape[:2], x.shape[2:], line.dilation

    def element(point: Dim, image: Dim, *at: Dim) -> Expr:
        first = at[line.axis] // step * step * _TILE + at[line.axis] % step
        places = (dims.minimum(first + i * step, space[line.axis] - 1) for i in range(line.points))
        values = [x[[image, at[-1], *replaced(at[:-1], line.axis, place)]] for place in places]
        return times(line.matrices[0], point, values)

    tiles = replaced(space, line.axis, line.tiles(outputs) + (line.pieces - 1) * step)
    return anchored(te.tabulate((line.points, batch, *tiles, channels), element, "points"))


def line_products(
    image: Tensor, weights: Tensor, *, strides: tuple[int, ...], dilations: tuple[int, ...]
) -> Tensor:
    """A convolution for each point, to `[points, batch, *tiles, filters]`."""
    window = weights.shape[1:-2]
    space, _ = window_counts(image.shape[2:-1], window, strides, dilations)
    taps = [te.summed_index((0, size), "tap") for size in window]
    channel = te.summed_index((0, image.shape[-1]), "c")

    def element(point: Dim, batch: Dim, *at: Dim) -> Expr:
        axes = zip(at[:-1], strides, taps, dilations, strict=True)
        source = (index * stride + tap * dilation for index, stride, tap, dilation in axes)
        term = image[[point, batch, *source, channel]] * weights[[point, *taps, channel, at[-1]]]
        return te.sum(term, [*taps, channel])

    return te.tabulate((*image.shape[:2], *space, weights.shape[-1]), element, "products")


def line_result(products: Tensor, matrix: Tensor, *, line: Line, shape: Shape) -> Tensor:
    """To `shape`, which is `[batch, filters, *space]`."""
    step = line.dilation

    def element(image: Dim, output: Dim, *at: Dim) -> Expr:
        row = at[line.axis] // step % _TILE
        tile = replaced(
            at, line.axis, at[line.axis] // (step * _TILE) * step + at[line.axis] % step
        )
        terms = (products[[p, image, *tile, output]] * matrix[row, p] for p in range(line.points))
        return reduce(add, terms)

    return anchored(te.tabulate(shape, element, "result"))
