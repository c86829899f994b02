"""Resize, one axis at a time, and GridSample."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial, reduce

from kilnc import te
from kilnc.base import dims, dtypes
from kilnc.base.dims import Dim
from kilnc.base.errors import ModelError
from kilnc.compiler import ops
from kilnc.compiler.graph import Node, apply, constant
from kilnc.compiler.onnx.attributes import axis_of, check_option, choose, static_size
from kilnc.compiler.onnx.builders import cast, reshaped, shifted, size_node, split_elements, widened
from kilnc.compiler.onnx.context import Context
from kilnc.compiler.onnx.table import operator

_CUBIC = -0.75  # ONNX's default coefficient.
_MAX_EXACT_DENOMINATOR = 64  # Up to this, length * scale is exact in float32.
# Coordinate and rounding modes with which an integer scale only repeats each element.
_REPEATING = (
    ("asymmetric", "floor"),
    *(
        (mode, f"round_prefer_{way}")
        for mode in ("half_pixel", "pytorch_half_pixel")
        for way in ("floor", "ceil")
    ),
)


@dataclass(frozen=True)
class _Axis:
    index: int
    length: Dim
    scale: Node  # In float32 like other runtimes, so that ties between neighbours break alike.
    span: tuple[float, float] = (0, 1)  # The region of interest.


def _as_float(size: Dim) -> Node:
    return cast(size_node(size), dtypes.float32)


def _by_scales(x: Node, axes: Sequence[int], scales: Node, context: Context) -> list[_Axis]:
    found = []
    context.known_numbers(scales)  # Specializes the model on scales that are an input.
    for axis, scale in zip(axes, split_elements(reshaped(scales, (len(axes),))), strict=True):
        scale, extent = reshaped(cast(scale, dtypes.float32), ()), x.shape[axis]
        if scale.scalar is not None and not 0 < scale.scalar < math.inf:
            raise ModelError(f"A scale must be positive, not {scale.scalar}.")
        if scale.scalar and (exact := Fraction(scale.scalar)).denominator <= _MAX_EXACT_DENOMINATOR:
            length = extent * exact.numerator // exact.denominator
        else:
            length = context.define_size(apply(ops.multiply, _as_float(extent), scale))
        found.append(_Axis(axis, length, scale))
    return found


def _by_sizes(
    x: Node, axes: Sequence[int], sizes: Sequence[Dim], policy: str, context: Context
) -> list[_Axis]:
    scales = [_ratio(size, x.shape[axis]) for axis, size in zip(axes, sizes, strict=True)]
    joins = {"stretch": None, "not_larger": ops.minimum, "not_smaller": ops.maximum}
    if join := choose("keep_aspect_ratio_policy", policy, joins):
        scales = [reduce(partial(apply, join), scales)] * len(axes)
        lengths = (apply(ops.multiply, _as_float(x.shape[axis]), scales[0]) for axis in axes)
        sizes = [context.define_size(shifted(length, 0.5)) for length in lengths]
    return list(map(_Axis, axes, sizes, scales))


def _ratio(new: Dim, old: Dim) -> Node:
    if isinstance(whole := dims.divide_exactly(new, old), int):
        return _as_float(whole)
    return apply(ops.divide, _as_float(new), _as_float(old))


@operator("Resize", since=11)
def resize(
    x: Node,
    roi: Node | None = None,
    scales: Node | None = None,
    sizes: Node | None = None,
    *,
    context: Context,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = _CUBIC,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Node:
    axes = [axis_of(axis, x.rank) for axis in axes or range(x.rank)]
    mapping, dtype = coordinate_transformation_mode, x.dtype
    if sizes and scales and not isinstance(sizes.shape[0], int) and scales.shape != (0,):
        static_size(scales.shape[0], "length of `scales`, beside `sizes`,")
        sizes = None  # It must be empty, since `scales` is not.
    if sizes and sizes.shape != (0,):
        lengths = context.shape(reshaped(sizes, (len(axes),)))
        changes = _by_sizes(x, axes, lengths, keep_aspect_ratio_policy, context)
    elif scales:
        changes = _by_scales(x, axes, scales, context)
    else:
        raise ModelError("The node needs either a `scales` or a `sizes` input.")
    if crops := mapping == "tf_crop_and_resize":
        bounds = context.numbers(roi, "roi") if roi else [0] * len(axes) + [1] * len(axes)
        changes = [
            replace(axis, span=(bounds[at], bounds[at + len(axes)]))
            for at, axis in enumerate(changes)
        ]
    changes = [axis for axis in changes if axis.scale.scalar != 1 or axis.span != (0, 1)]
    if mode == "nearest" and (mapping, nearest_mode) in _REPEATING:
        factors = {axis.index: axis.scale.scalar for axis in changes}
        if all(factor and factor % 1 == 0 for factor in factors.values()):
            counts = tuple(int(factors.get(index) or 1) for index in range(x.rank))
            return apply(ops.repeat, x, counts=counts)
    if mode != "nearest":
        x = widened(x) if dtype.is_float else cast(x, dtypes.float64)
    masks = []
    # The last axis needs gathers, so it goes when the image is smallest: first, if that only grows.
    grows = all((axis.scale.scalar or 0) >= 1 for axis in changes)
    for axis in reversed(changes) if grows else changes:
        extent = x.shape[axis.index]
        geometry = {"extent": extent, "length": axis.length, "span": axis.span}
        positions = apply(ops.source_positions, axis.scale, mode=mapping, **geometry)
        if mode == "nearest":
            nearest = apply(ops.nearest_index, positions, extent=extent, rounding=nearest_mode)
            x = apply(ops.gather, x, nearest, axis=axis.index)
        else:
            cubic = choose("mode", mode, {"nearest": None, "linear": None, "cubic": cubic_coeff_a})
            kernel = ops.Filter(cubic)
            x = _filtered(x, axis, positions, kernel, bool(exclude_outside), bool(antialias))
        if crops:
            inside = apply(ops.is_inside, positions, extent=extent)
            masks.append(reshaped(inside, ops.replaced((1,) * x.rank, axis.index, axis.length)))
    for mask in masks:
        x = apply(ops.where, mask, x, constant(extrapolation_value, x.dtype))
    return cast(x if x.dtype is dtype or dtype.is_float else apply(ops.rint, x), dtype)


def _filtered(
    x: Node, axis: _Axis, positions: Node, kernel: ops.Filter, exclude: bool, antialias: bool
) -> Node:
    extent = x.shape[axis.index]
    widens = antialias and (axis.scale.scalar or 0) < 1
    reach = _widened_reach(kernel.reach, extent, axis) if widens else kernel.reach
    geometry = {"extent": extent, "kernel": kernel, "reach": reach, "exclude_outside": exclude}
    weights = apply(ops.tap_weights, positions, *[axis.scale] * widens, **geometry)
    if exclude or widens:
        weights = apply(ops.divide, weights, apply(ops.reduce, weights, axes=(1,), reducer=te.sum))
    floors = cast(apply(ops.floor, positions), dtypes.int32)
    return apply(ops.resample, x, floors, weights, axis=axis.index)


def _widened_reach(reach: int, extent: Dim, axis: _Axis) -> Dim:
    """At least `reach / scale`. Taps beyond the filter weigh 0."""
    if axis.scale.scalar:
        return math.ceil(reach / axis.scale.scalar)
    # However the length was rounded, it is at most `extent * scale + 1/2`.
    return dims.maximum(
        dims.ceil_div(2 * reach * extent, dims.maximum(2 * axis.length - 1, 1)), reach
    )


@operator("Upsample", since=9)
@operator("Resize", since=10)
def legacy_resize(x: Node, scales: Node, *, context: Context, mode: str = "nearest") -> Node:
    """Before opset 11, `nearest` rounds down when upsampling and up when downsampling."""
    known = context.known_numbers(scales)
    for rounding, pick in (("floor", max), ("ceil", min)) if known else [("floor", max)]:
        factors = constant([pick(scale, 1) for scale in known], dtypes.float32) if known else scales
        options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
        x = resize(x, None, factors, context=context, mode=mode.removeprefix("bi"), **options)  # type: ignore[arg-type]
    return x


@operator("Upsample", since=7)
def upsample(x: Node, *, context: Context, scales: Sequence[float], mode: str = "nearest") -> Node:
    return legacy_resize(x, constant(scales, dtypes.float32), context=context, mode=mode)


@operator("GridSample", since=16)
def grid_sample(
    x: Node,
    grid: Node,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Node:
    kernels = {"nearest": None, "linear": ops.Filter(), "cubic": ops.Filter(_CUBIC)}
    check_option("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    kernel, corners = choose("mode", mode.removeprefix("bi"), kernels), bool(align_corners)
    return apply(
        ops.grid_sample, x, grid, kernel=kernel, padding=padding_mode, align_corners=corners
    )
