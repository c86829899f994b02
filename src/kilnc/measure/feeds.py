"""Made-up inputs to time a model on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from kilnc.base import dims
from kilnc.base.dtypes import Array
from kilnc.base.errors import InputError
from kilnc.runtime import Model, TensorSpec
from kilnc.runtime.arguments.dimensions import bind_dimensions
from kilnc.runtime.arguments.inputs import check_names


def made_up_feeds(model: Model, shapes: Mapping[str, Sequence[int]]) -> dict[str, Array]:
    return made_up_arrays(model.inputs, shapes)


def made_up_arrays(
    inputs: Sequence[TensorSpec], shapes: Mapping[str, Sequence[int]]
) -> dict[str, Array]:
    """Floats are normal and integers are one, which suits token ids and masks alike."""
    shaped = [spec for spec in inputs if spec.name in shapes]
    check_names({**dict.fromkeys(spec.name for spec in inputs), **shapes}, inputs)
    sizes = bind_dimensions(shaped, [shapes[spec.name] for spec in shaped])
    random = np.random.default_rng(0)

    def made_up(spec: TensorSpec) -> Array:
        shape = [
            sizes.setdefault(size, dims.typical_size(axis, len(spec.shape)))
            if isinstance(size, str)
            else size
            for axis, size in enumerate(spec.shape)
        ]
        is_float = "float" in spec.dtype.name
        try:
            return np.asarray(
                random.standard_normal(shape) if is_float else np.ones(shape), spec.dtype
            )
        except (MemoryError, ValueError):
            raise InputError(
                f"Input {spec.name!r} of shape {tuple(shape)} does not fit in memory. "
                "Give a smaller shape."
            ) from None

    return {spec.name: made_up(spec) for spec in inputs}


def describe(arrays: Mapping[str, Array]) -> str:
    return ", ".join(f"{name} {array.dtype}{list(array.shape)}" for name, array in arrays.items())
