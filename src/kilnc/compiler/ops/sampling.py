"""Interpolation: resizing, and sampling at positions that are data."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add, and_, mul

from kilnc import te
from kilnc.base import dims, dtypes
from kilnc.base.dims import Dim, Requirement, Shape
from kilnc.base.errors import ExpressionError, unknown
from kilnc.compiler.ops.elementwise import elementwise
from kilnc.compiler.ops.indexing import require_nonempty
from kilnc.compiler.ops.pooling import Window
from kilnc.compiler.ops.shapes import anchored
from kilnc.te import Expr, Tensor


def _as_float(size: Dim, like: Expr) -> Expr:
    return te.index_value(size).astype(like.dtype)


def _clamped(index: Expr, extent: Dim) -> Expr:
    return te.clip(index.astype(dtypes.int32), 0, te.index_value(extent - 1).astype(dtypes.int32))


def _is_inside(position: Expr, extent: Dim) -> Expr:
    return (position >= 0) & (position <= _as_float(extent - 1, position))


@dataclass(frozen=True)
class Filter:
    """An interpolation filter: linear, or Keys's cubic with the coefficient `cubic`."""

    cubic: float | None = None

    @property
    def reach(self) -> int:
        """The number of taps on each side of the sampled position."""
        return 1 if self.cubic is None else 2

    def __call__(self, distance: Expr, scale: Expr | float = 1.0) -> Expr:
        """A `scale` below 1 widens the filter, for antialiasing."""
        x = abs(distance) * scale
        if (a := self.cubic) is None:
            return te.maximum(1 - x, 0)
        far = te.where(x < 2, (((x - 5) * x + 8) * x - 4) * a, 0)
        return te.where(x <= 1, (x * (a + 2) - (a + 3)) * x * x + 1, far)


def source_positions(
    scale: Tensor, *, extent: Dim, length: Dim, mode: str, span: tuple[float, float]
) -> Tensor:
    """Where each element of a resized axis lies in the original."""

    def element(index: Dim) -> Expr:
        factor = scale[()]
        x, old, new = (_as_float(size, factor) for size in (index, extent, length))
        centred, steps = (x + 0.5) / factor - 0.5, te.maximum(new - 1, 1)
        cropped = (old - 1) * span[0] + x * (span[1] - span[0]) * (old - 1) / steps
        positions = {
            "asymmetric": x / factor,
            "align_corners": x * (old - 1) / steps,
            "half_pixel": centred,
            "half_pixel_symmetric": old / 2 * (1 - new / (old * factor)) + centred,
            "pytorch_half_pixel": te.where(new > 1, centred, 0),
            "tf_half_pixel_for_nn": (x + 0.5) / factor,
            "tf_crop_and_resize": te.where(new > 1, cropped, (old - 1) * (sum(span) / 2)),
        }
        if mode not in positions:
            raise ExpressionError(unknown("coordinate transformation mode", mode, positions))
        return te.strict(positions[mode])

    return te.tabulate(
        (length,), element, "source_positions", require_nonempty((extent,), (length,))
    )


_ROUNDINGS: dict[str, Callable[[Expr], Expr]] = {
    "floor": te.floor,
    "ceil": te.ceil,
    "round_prefer_floor": lambda x: te.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: te.floor(x + 0.5),
}


@elementwise
def nearest_index(position: Expr, *, extent: Dim, rounding: str) -> Expr:
    if rounding not in _ROUNDINGS:
        raise ExpressionError(unknown("nearest mode", rounding, _ROUNDINGS))
    return _clamped(_ROUNDINGS[rounding](position), extent)


@elementwise
def is_inside(position: Expr, *, extent: Dim) -> Expr:
    return _is_inside(position, extent)


def tap_weights(
    positions: Tensor,
    scale: Tensor | None = None,
    *,
    extent: Dim,
    kernel: Filter,
    reach: Dim,
    exclude_outside: bool,
) -> Tensor:
    """The weights of `reach` taps on each side, as `[position, tap]`. They are not normalized."""

    def element(index: Dim, tap: Dim) -> Expr:
        position = positions[index]
        source = te.floor(position) + _as_float(tap + 1 - reach, position)
        weight = kernel(source - position, 1.0 if scale is None else te.minimum(scale[()], 1))
        return te.where(_is_inside(source, extent), weight, 0) if exclude_outside else weight

    return te.tabulate((positions.shape[0], 2 * reach), element, "tap_weights")


def resample(x: Tensor, floors: Tensor, weights: Tensor, *, axis: int) -> Tensor:
    """Weighted sums of the elements around each of the `floors`, with `tap_weights`."""
    taps = weights.shape[1]

    def element(*at: Dim) -> Expr:
        def term(tap: Dim) -> Expr:
            source = _clamped(floors[at[axis]] + tap + (1 - taps // 2), x.shape[axis])
            value = x[[*at[:axis], source, *at[axis + 1 :]]]
            return value * weights[at[axis], tap].astype(x.dtype)

        if isinstance(taps, int) and taps <= 4:
            return reduce(add, map(term, range(taps)))
        return te.sum(term(tap := te.summed_index((0, taps), "tap")), tap)

    return te.tabulate((*x.shape[:axis], *floors.shape, *x.shape[axis + 1 :]), element, "resample")


def _sample(
    x: Tensor, plane: Shape, neighbours: Sequence[list[tuple[Expr, Expr]]], zero_outside: bool
) -> Expr:
    """A weighted sum over all corners. `neighbours` has each axis's (position, weight) pairs."""

    def term(corner: tuple[tuple[Expr, Expr], ...]) -> Expr:
        positions, weights = zip(*corner, strict=True)
        value = x[[*plane, *map(_clamped, positions, x.shape[2:])]].astype(weights[0].dtype)
        if zero_outside:
            value = te.where(reduce(and_, map(_is_inside, positions, x.shape[2:])), value, 0)
        return reduce(mul, weights, value)

    return reduce(add, map(term, itertools.product(*neighbours))).astype(x.dtype)


def _around(position: Expr, kernel: Filter | None) -> list[tuple[Expr, Expr]]:
    if kernel is None:
        return [(te.rint(position), te.const(1, position.dtype))]
    sources = (te.floor(position) + offset for offset in range(1 - kernel.reach, kernel.reach + 1))
    return [(source, kernel(source - position)) for source in sources]


def grid_sample(
    x: Tensor, grid: Tensor, *, kernel: Filter | None, padding: str, align_corners: bool
) -> Tensor:
    """`grid` has positions from -1 to 1, the last axis first. With no kernel, the nearest wins."""

    def padded(position: Expr, extent: Dim) -> Expr:
        last = _as_float(extent - 1, position)
        if padding == "reflection":
            low, width = (0.0, last) if align_corners else (-0.5, last + 1)
            folded = te.fmod(abs(position - low), te.maximum(width * 2, 1))
            position = te.minimum(folded, width * 2 - folded) + low
        return position if padding == "zeros" else te.clip(position, 0, last)

    def neighbours(at: Shape, axis: int) -> list[tuple[Expr, Expr]]:
        given, extent = grid[[at[0], *at[2:], x.rank - 1 - axis]], x.shape[axis]
        given = given.astype(dtypes.accumulator(given.dtype)) + 1
        size = _as_float(extent, given)
        position = te.strict(given / 2 * (size - 1) if align_corners else (given * size - 1) / 2)
        if kernel is None or kernel.cubic is None:
            return _around(padded(position, extent), kernel)
        return [(padded(source, extent), weight) for source, weight in _around(position, kernel)]

    def element(*at: Dim) -> Expr:
        by_axis = [neighbours(at, axis) for axis in range(2, x.rank)]
        return _sample(x, at[:2], by_axis, padding == "zeros")

    shape = (*x.shape[:2], *grid.shape[1:-1])
    sizes = (grid.shape[0], x.shape[0]), (grid.shape[-1], x.rank - 2)
    message = "The grid has size {} where {} is needed."
    fits = [Requirement(dims.equal(*pair), message, pair) for pair in sizes]
    fits += require_nonempty(x.shape[2:], shape)
    return anchored(te.tabulate(shape, element, "grid_sample", fits))


def sample_taps(x: Tensor, offsets: Tensor, *, window: Window) -> Tensor:
    """Deformable im2col: each tap is moved by `offsets[batch, group, tap, axis, *position]`.

    Interpolates linearly, with zeros outside. Returns `[batch, channels, taps, *space]`.
    """
    batch, groups, taps, _, *space = offsets.shape

    def element(image: Dim, channel: Dim, tap: Dim, *at: Dim) -> Expr:
        group = channel // (x.shape[1] // groups)
        regular = window.positions(at, list(dims.unflatten(tap, window.size)))
        moved = (offsets[[image, group, tap, axis, *at]] + i for axis, i in enumerate(regular))
        return _sample(x, (image, channel), [_around(i, Filter()) for i in moved], True)

    shape = (batch, x.shape[1], taps, *space)
    return te.tabulate(shape, element, "sample_taps", require_nonempty(x.shape[2:], shape))
