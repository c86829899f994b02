"""Validation of a `Reorder`'s arguments, at construction and at each call."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from kilnc.api.reorder.kernels import DeclaredDims, Dims, Strides
from kilnc.base import dims, dtypes
from kilnc.base.dtypes import Array
from kilnc.base.errors import ExpressionError, InputError, UnsupportedError
from kilnc.ir.layout import ELEMENTS, MAX_AXES, Element, Groups, Layout, Tag, resolve_tag
from kilnc.runtime.arguments.inputs import untyped_view
from kilnc.runtime.gpu import Device, DeviceArray, borrow
from kilnc.runtime.gpu.arrays import AnyArray
from kilnc.runtime.native.memory import aligned_bytes

_MAX_ELEMENTS = 1 << 56  # So that offsets in bytes cannot overflow.


def _is_count(value: object, minimum: int = 0) -> bool:
    return isinstance(value, int | np.integer) and type(value) is not bool and int(value) >= minimum


def _as_list(given: object) -> list[Any]:
    is_flat = isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.ndim == 1)
    return list(given) if is_flat else []  # type: ignore[call-overload]


def _counts(name: str, given: object, length: int, minimum: int) -> Dims:
    values = _as_list(given)
    if len(values) != length or not all(
        _is_count(x, minimum) and x < _MAX_ELEMENTS for x in values
    ):
        raise InputError(f"{name} must be {length} whole numbers from {minimum} up, not {given!r}.")
    return tuple(map(int, values))


def checked_dims(given: object) -> DeclaredDims:
    sizes = _as_list(given)
    if not 0 < len(sizes) <= MAX_AXES or not all(x is None or _is_count(x) for x in sizes):
        raise ExpressionError(
            f"dims must be 1 to {MAX_AXES} sizes, each a whole number from 0 up or None, "
            f"not {given!r}."
        )
    return tuple(None if size is None else int(size) for size in sizes)


def bound_dims(declared: DeclaredDims, given: object) -> Dims:
    if given is None and None in declared:
        raise InputError(f"dims {declared} are dynamic. Pass dims= to the call or to sizes().")
    if given is None:
        return declared  # type: ignore[return-value]
    shape = _counts("dims", given, len(declared), 0)
    if any(fixed not in (None, size) for fixed, size in zip(declared, shape, strict=True)):
        raise InputError(f"The reorder was created for dims {declared}, not {shape}.")
    return shape


def checked_text(name: str, given: object) -> str:
    if not isinstance(given, str):
        raise ExpressionError(f"{name} must be a string, not {given!r}.")
    return given.strip()


def checked_factor(name: str, given: object) -> float:
    if not isinstance(given, Real) or not abs(float(given)) <= float(np.finfo(np.float32).max):
        raise ExpressionError(f"{name} must be a number that f32 can hold, not {given!r}.")
    return float(given)


def checked_groups(name: str, mask: Any, tile: object, rank: int) -> Groups:
    """The group size along each axis, or 0 where values do not vary. No mask means every axis."""
    mask = (1 << rank) - 1 if mask is None else mask
    if not _is_count(mask) or mask >> rank:
        raise ExpressionError(
            f"The mask of {name} has a bit for each of {rank} dimensions, so it must be from 0 to "
            f"{(1 << rank) - 1}, not {mask!r}."
        )
    sizes = (1,) * rank
    if tile is not None:
        if rank < 2:
            raise ExpressionError(f"Groups of {name} need at least two dimensions, not {rank}.")
        sizes = sizes[2:] + _counts(f"The groups of {name}", tile, 2, 1)
    return tuple(size if mask >> axis & 1 else 0 for axis, size in enumerate(sizes))


def parameter_count(name: str, groups: Groups, shape: Dims) -> int:
    varying = [(size, group) for size, group in zip(shape, groups, strict=True) if group]
    for size, group in varying:
        if size % group:
            raise InputError(f"Groups of {group} {name} do not divide a dimension of {size}.")
    return math.prod(size // group for size, group in varying)


def checked_parameters(counts: Mapping[str, int], **given: Any) -> dict[str, Array]:
    """The call's scales and zero points. `counts` has the length of each that has a mask."""
    found = {}
    for name, value in given.items():
        is_scale = name.endswith("scales")
        if name not in counts and (
            value is None or (type(value) is int and not value and not is_scale)
        ):
            continue
        mask = f"{name.removesuffix('s')}_mask"
        if name not in counts and is_scale:
            raise InputError(f"{name} was given, but the reorder was created with no {mask}.")
        count = counts.get(name, 1)
        values = np.empty(0) if value is None else _numbers(name, value, is_scale)
        if values.size != count:
            reason = f"for its {mask}" if name in counts else f"as the reorder has no {mask}"
            raise InputError(f"{name} has {values.size} values, but needs {count} {reason}.")
        if name in counts or values.any():
            found[name] = values
    return found


def _numbers(name: str, given: Any, is_scale: bool) -> Array:
    try:
        array = untyped_view(given, name) if hasattr(given, "__dlpack__") else np.asarray(given)
        if array.dtype.kind in "biufV":
            with np.errstate(all="ignore"):
                values = np.require(array, np.float32 if is_scale else np.int32, ("C", "A"))
            if is_scale or values is array or (values == array).all():
                return values
    except (TypeError, ValueError):
        pass
    raise InputError(f"{name} must be {'numbers' if is_scale else '32-bit integers'}.")


def new_buffer(size: int, cleared: bool = False) -> Array:
    try:
        buffer = aligned_bytes(size)
    except MemoryError:
        raise InputError(f"The reorder needs {size} bytes, which do not fit in memory.") from None
    if cleared:
        buffer[:] = 0
    return buffer


@dataclass(frozen=True)
class MemoryDescriptor:
    """The layout and element type of the source (`src`) or the destination (`dst`)."""

    name: str
    tag: Tag
    type: str
    strides: Strides

    @staticmethod
    def of(name: str, tag: object, dtype: object, strides: object, rank: int) -> MemoryDescriptor:
        known = {element.dtype.name: short for short, element in ELEMENTS.items()}
        spelled = checked_text(f"{name[0]}dt", dtype).lower()
        if (short := known.get(spelled, spelled)) not in ELEMENTS:
            raise UnsupportedError(f"Unknown type {dtype!r}. Use one of: {', '.join(ELEMENTS)}.")
        if strides is not None:
            return MemoryDescriptor(
                name, Tag.plain(rank), short, _counts(f"{name}_strides", strides, rank, 0)
            )
        return MemoryDescriptor(
            name, resolve_tag(checked_text(f"{name[0]}tag", tag), rank), short, None
        )

    def __str__(self) -> str:
        layout = f"with strides {self.strides}" if self.strides else self.tag
        return f"{self.type} {layout}"

    @cached_property
    def element(self) -> Element:
        return ELEMENTS[self.type]

    @cached_property
    def is_packed(self) -> bool:
        return self.element.bits < 8

    def elements(self, shape: Dims) -> int:
        layout = (
            Layout.strided(shape, self.strides) if self.strides else Layout.dense(shape, self.tag)
        )
        count = 0 if 0 in shape else dims.typical(layout.elements)
        if max(count, *shape) > _MAX_ELEMENTS or math.prod(shape) > _MAX_ELEMENTS:
            raise InputError(f"A tensor of dims {shape} does not fit in memory.")
        return count

    def bytes(self, shape: Dims) -> int:
        return self._bytes_of(self.elements(shape))

    def table_bytes(self, shape: Dims, kept: Groups) -> int:
        sizes = zip(self.tag.axes, self.tag.physical_shape(shape), strict=True)
        return dtypes.int32.bytes * dims.typical(dims.product(n for axis, n in sizes if kept[axis]))

    def _bytes_of(self, elements: int) -> int:
        return (elements * self.element.bits + 7) // 8

    def check_strides(self, shape: Dims) -> None:
        span = 1
        for step, size in sorted(zip(self.strides or (), shape, strict=False)):
            if size > 1 and step < span and 0 not in shape:
                raise InputError(
                    f"With {self.name}_strides {self.strides}, elements of {shape} overlap."
                )
            span += step * (size - 1)

    def buffer(self, given: Any, shape: Dims, size: int, device: Device | None) -> AnyArray:
        """`given` as flat bytes. A strided buffer may include the gap after its last row."""
        name, dtype = "src" if self.name == "src" else "out", self.element.dtype
        on_device = borrow(given, device, name, is_written=name == "out") if device else None
        array = on_device or untyped_view(given, name)
        is_typed = not self.is_packed and array.dtype == dtype.numpy
        is_raw = array.dtype == np.uint8 or (self.type == "bf16" and array.dtype == np.uint16)
        if not (is_typed or is_raw):
            typed = "with two elements per byte" if self.is_packed else f"or {dtype}"
            raise InputError(f"{name} must be raw uint8, {typed}, not {array.dtype}.")
        if array.nbytes != size and not size < array.nbytes <= self._max_bytes(shape):
            raise InputError(
                f"{name} has {array.nbytes} bytes, but {shape} as {self} needs {size}."
            )
        if isinstance(array, DeviceArray):
            return array[:]
        if name == "out" and (not array.flags.writeable or isinstance(given, np.generic)):
            raise InputError("out is read-only. Pass a writable array.")
        if not array.flags.c_contiguous:
            raise InputError(
                f"{name} must be contiguous, in its tag's order. Use np.ascontiguousarray, or "
                f"{self.name}_strides."
            )
        return array.reshape(-1).view(np.uint8)

    def _max_bytes(self, shape: Dims) -> int:
        rows = (size * step for size, step in zip(shape, self.strides or (), strict=False))
        return self._bytes_of(max(rows, default=0))
