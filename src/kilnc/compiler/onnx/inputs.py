"""The shapes of a model's inputs: as declared, and as narrowed by the `shapes` argument."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping, Sequence
from numbers import Integral

import onnx

from kilnc import te
from kilnc.base import dims
from kilnc.base.dims import Dim, Shape
from kilnc.base.errors import InputError, UnsupportedError, unknown
from kilnc.compiler.graph import Input
from kilnc.compiler.onnx.limits import check_tensor
from kilnc.compiler.onnx.source import element_type

Shapes = Mapping[str, Sequence[int]]
_Declared = dict[str, list[int | str] | None]


class UnknownRank(InputError):
    """An input declares no shape, so the model can only be compiled once a call shows its rank."""


def declared_shape(info: onnx.ValueInfoProto) -> list[int | str] | None:
    """Dynamic dimensions by name. An anonymous one is named after its input and axis."""
    if not info.type.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else dim.dim_param
        if dim.dim_param not in ("", "?", "None", "-1")
        else f"{info.name}_{axis}"
        for axis, dim in enumerate(info.type.tensor_type.shape.dim)
    ]


def input_shapes(
    infos: Sequence[onnx.ValueInfoProto], shapes: Shapes, typical: Mapping[str, int] | None = None
) -> dict[str, Shape | None]:
    """Each input's shape, or None if even its rank is unknown."""
    declared = {info.name: declared_shape(info) for info in infos}
    sizes: dict[int | str, Dim] = {**_fixed_sizes(declared, shapes)}  # type: ignore[dict-item]
    for shape in filter(None, declared.values()):
        for axis, name in enumerate(shape):
            if isinstance(name, int):
                sizes[name] = name
            elif name not in sizes:
                taken = (symbol.name for symbol in dims.symbols(sizes.values()))
                sizes[name] = dims.size(
                    te.unused_name(re.sub(r"\W", "_", name), taken),
                    (typical or {}).get(name) or dims.typical_size(axis, len(shape)),
                )
    return {
        name: None if shape is None else tuple(sizes[size] for size in shape)
        for name, shape in declared.items()
    }


def make_inputs(
    infos: Sequence[onnx.ValueInfoProto], shapes: Shapes, typical: Mapping[str, int] | None = None
) -> list[Input]:
    inputs, known = [], input_shapes(infos, shapes, typical)
    for info in infos:
        if not info.type.HasField("tensor_type"):
            kind = info.type.WhichOneof("value")
            raise UnsupportedError(f"Input {info.name!r} must be a tensor, not {kind}.")
        shape = known[info.name] or ()
        try:
            inputs.append(Input(info.name, shape, element_type(info.type.tensor_type.elem_type)))
        except UnsupportedError as error:
            raise UnsupportedError(f"Input {info.name!r}: {error}") from None
        check_tensor(f"Input {info.name!r}", shape, inputs[-1].dtype)
    if unranked := [name for name, shape in known.items() if shape is None]:
        raise UnknownRank(f"Input {unranked[0]!r} has no declared shape. Give it in `shapes`.")
    return inputs


def checked_shapes(shapes: Shapes, argument: str = "shapes") -> dict[str, tuple[int, ...]]:
    if not isinstance(shapes, Mapping):
        raise InputError(
            f"`{argument}` must be a dictionary such as {{'x': (1, 128)}}, not {shapes!r}."
        )
    checked = {}
    for name, given in shapes.items():
        try:
            checked[name] = tuple(map(operator.index, given))
        except TypeError:
            checked[name] = (-1,)
        if min(checked[name], default=0) < 0:
            raise InputError(f"The shape of {name!r} must be whole numbers, not {given!r}.")
    return checked


def checked_points(
    infos: Sequence[onnx.ValueInfoProto], at: Sequence[Shapes] | Shapes | None
) -> tuple[Shapes, ...]:
    """The `at` argument as a list of shapes, each of which fits the inputs."""
    listed = at if isinstance(at, list | tuple) else [] if at is None else [at]
    points = tuple(checked_shapes(point, "at") for point in listed)  # type: ignore[arg-type]
    for name, shape in (item for point in points for item in point.items()):
        _fixed_sizes({info.name: declared_shape(info) for info in infos}, {name: shape}, "at")
    return points


def _fixed_sizes(declared: _Declared, shapes: Shapes, argument: str = "shapes") -> dict[str, int]:
    """The dynamic dimensions that `shapes` fixes. Also fills in shapes that `declared` lacks."""
    fixed: dict[str, int] = {}
    for name, shape in checked_shapes(shapes).items():
        if name not in declared:
            raise InputError(f"Cannot apply `{argument}`. {unknown('input', name, declared)}")
        if (expected := declared[name]) is None:
            expected = declared[name] = list(shape)
        fits = len(expected) == len(shape) and all(
            (fixed.setdefault(size, extent) if isinstance(size, str) else size) == extent
            for size, extent in zip(expected, shape, strict=True)
        )
        if not fits:
            text = ", ".join(f"{x}={fixed[x]}" if x in fixed else str(x) for x in expected)
            raise InputError(f"Input {name!r} has shape ({text}), so it cannot be {shape}.")
    return fixed


def with_fixed_dimensions(proto: onnx.ModelProto, sizes: Mapping[str, int]) -> onnx.ModelProto:
    """A copy whose inputs have these dynamic dimensions fixed."""
    (fixed := onnx.ModelProto()).CopyFrom(proto)
    for dim in (dim for info in fixed.graph.input for dim in info.type.tensor_type.shape.dim):
        if (name := dim.dim_param) in sizes:
            if not (isinstance(sizes[name], Integral) and 0 <= sizes[name] < 1 << 62):
                raise InputError(f"Dimension {name!r} must be a whole number, not {sizes[name]!r}.")
            dim.dim_value = sizes[name]
    return fixed
