"""A 3 x 3 convolution by Winograd's method, as three operators and one for the weights.

The image is cut into tiles of `size` x `size` outputs. In a transformed domain a tile needs one
product for each of `(size + 2)**2` points, where a direct convolution needs `9 * size**2`.
The transforms evaluate polynomials at a few small numbers, and interpolate back (Toom-Cook).

Tiles of size 2 are exact in integers: the weights' transform is doubled on each side, which makes
its factors whole, and the result is divided by 4.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache, reduce

from kilnc import te
from kilnc.base import dims
from kilnc.base.dims import Dim, Shape
from kilnc.te import Expr, Tensor

Matrix = list[list[Fraction]]

# Interpolation points, besides infinity. Points nearer to 1 in magnitude lose fewer digits.
_POINTS = {
    3: ("0", "1", "-1"),
    4: ("1/2", "-1/2", "3/2", "-3/2"),
    5: ("0", "2/3", "-2/3", "3/2", "-3/2"),
    6: ("1", "-1", "1/3", "-1/3", "2", "-2"),
    7: ("0", "1", "-1", "1/2", "-1/2", "2", "-2"),
}
TILE_SIZES = (2, 4)


def _polynomial_with_roots(roots: Sequence[Fraction], length: int) -> list[Fraction]:
    coefficients = [Fraction(1)]
    for root in roots:
        pairs = zip([Fraction(0), *coefficients], [*coefficients, Fraction(0)], strict=True)
        coefficients = [shifted - root * same for shifted, same in pairs]
    return coefficients + [Fraction(0)] * (length - len(coefficients))


@cache
def matrices(size: int, taps: int = 3) -> tuple[Matrix, Matrix, Matrix]:
    """The image, weight and result transforms: `result @ ((weights @ w) * (image @ x))`."""
    points = list(map(Fraction, _POINTS[size + taps - 2]))
    others = [[other for other in points if other != point] for point in points]
    image = [_polynomial_with_roots(roots, len(points) + 1) for roots in (*others, points)]
    weights = [
        [point**tap / math.prod(point - root for root in roots) for tap in range(taps)]
        for point, roots in zip(points, others, strict=True)
    ]
    weights.append([Fraction(tap == taps - 1) for tap in range(taps)])
    result = [[*(point**row for point in points), Fraction(row == size - 1)] for row in range(size)]
    return image, weights, result


def times(matrix: Matrix, row: Dim, vector: Sequence[Expr]) -> Expr:
    """One row of `matrix @ vector`. Once `row` is unrolled, only its nonzero terms are left."""

    def combination(factors: list[Fraction]) -> Expr:
        nonzero = [at for at, factor in enumerate(factors) if factor]
        nonzero.sort(key=lambda at: factors[at] != 1)  # A leading 1 saves a multiplication.
        number = float if vector[0].dtype.is_float else int
        return reduce(Expr.__add__, (vector[at] * number(factors[at]) for at in nonzero))

    return te.choose(row, list(map(combination, matrix)))


def _both_sides(
    matrix: Matrix, rest: Shape, element: Callable[[int, int, Shape], Expr], name: str
) -> Tensor:
    """`matrix @ square @ matrix.T` for each of `rest`, whose axes follow the square's two."""
    rows, columns = len(matrix), len(matrix[0])

    def left(p: Dim, q: Dim, *at: Dim) -> Expr:
        squares = [[element(i, j, at) for i in range(columns)] for j in range(columns)]
        return te.choose(q, [times(matrix, p, column) for column in squares])

    half = te.tabulate((rows, columns, *rest), left, "half")
    return te.tabulate(
        (rows, rows, *rest),
        lambda p, q, *at: times(matrix, q, [half[[p, j, *at]] for j in range(columns)]),
        name,
    )


def winograd_weights(weights: Tensor, *, size: int) -> Tensor:
    """`[filters, channels, 3, 3]` to `[p, q, channels, filters]`."""
    filters, channels = weights.shape[:2]
    matrix, rest = matrices(size)[1], (channels, filters)
    if weights.dtype.is_integer:
        matrix = [[2 * factor for factor in row] for row in matrix]
    return _both_sides(matrix, rest, lambda i, j, at: weights[at[1], at[0], i, j], "points")


def winograd_image(x: Tensor, *, size: int) -> Tensor:
    """`[batch, channels, height, width]` in whole tiles, to `[p, q, batch, y, x, channels]`."""
    batch, channels, height, width = x.shape
    rest = (batch, *(dims.maximum(extent - 2, 0) // size for extent in (height, width)), channels)

    def element(i: int, j: int, at: Shape) -> Expr:
        return x[at[0], at[3], at[1] * size + i, at[2] * size + j]

    return _both_sides(matrices(size)[0], rest, element, "points")


def winograd_result(products: Tensor, *, size: int, shape: Shape) -> Tensor:
    """`[p, q, batch, y, x, filters]` to `shape`, which is `[batch, filters, height, width]`."""
    tiles = _both_sides(
        matrices(size)[2], products.shape[2:], lambda i, j, at: products[[i, j, *at]], "tiles"
    )

    def element(n: Dim, c: Dim, h: Dim, w: Dim) -> Expr:
        total = tiles[h % size, w % size, n, h // size, w // size, c]
        return total if total.dtype.is_float else total >> 2

    return te.tabulate(shape, element, "result")


def winograd_strips(x: Tensor, weights: Tensor, *, size: int, shape: Shape) -> Tensor:
    """All three steps in one kernel, so that a few tiles at a time can pass through the cache."""
    image, channel = winograd_image(x, size=size), te.summed_index((0, x.shape[1]), "c")

    def element(p: Dim, q: Dim, n: Dim, y: Dim, x: Dim, f: Dim) -> Expr:
        return te.sum(image[p, q, n, y, x, channel] * weights[p, q, channel, f], channel)

    products = te.tabulate((*image.shape[:-1], shape[1]), element, "products")
    return winograd_result(products, size=size, shape=shape)
