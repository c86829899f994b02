"""`Signature`: what data has to know about the model that it is for."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from kilnc.base import dtypes
from kilnc.base.errors import InputError
from kilnc.compiler.onnx import SourceModel, required_inputs
from kilnc.compiler.onnx.inputs import declared_shape
from kilnc.compiler.onnx.source import element_type
from kilnc.compiler.onnx.state import state_pairs
from kilnc.compression.data.samples import Arrays
from kilnc.compression.graph.network import Network
from kilnc.runtime import Model, TensorSpec
from kilnc.runtime.models.streams import first_shape


@dataclass(frozen=True)
class Signature:
    types: dict[str, dtypes.DType]  # By input.
    shapes: dict[str, Sequence[int | str] | None]  # As declared.
    source: SourceModel | None = None  # A compiled model has none.

    @staticmethod
    def of_source(source: SourceModel, pinned: Collection[str] = ()) -> Signature:
        infos = [info for info in required_inputs(source.proto) if info.name not in pinned]
        types = {info.name: element_type(info.type.tensor_type.elem_type) for info in infos}
        return Signature(types, {info.name: declared_shape(info) for info in infos}, source)

    @staticmethod
    def of_model(model: Model) -> Signature:
        types = {spec.name: dtypes.as_dtype(spec.dtype) for spec in model.inputs}
        return Signature(types, {spec.name: spec.shape for spec in model.inputs})

    def extent(self, name: str, axis: int) -> int | None:
        """An input's dimension, if it is fixed."""
        shape = self.shapes.get(name) or ()
        return size if axis < len(shape) and isinstance(size := shape[axis], int) else None

    @property
    def classes(self) -> int | None:
        """The last dimension of the first output, if it is fixed."""
        shape = self.source and declared_shape(self.source.proto.graph.output[0])
        return shape[-1] if shape and isinstance(shape[-1], int) else None

    def empty_state(self) -> Arrays:
        """A decoder's KV cache before its first token."""
        pairs: dict[str, str] = {}
        with suppress(InputError):
            pairs = state_pairs(self.source.proto, "auto") if self.source else {}
        if not (self.source and pairs):
            return {}
        tensors = Network(self.source, 1).tensors
        names = *pairs, *pairs.values()
        specs = {x: TensorSpec.of(x, tensors[x].dtype, tensors[x].shape) for x in names}
        return {
            past: np.zeros(first_shape(specs[past], specs[present], {}, 1), specs[past].dtype)
            for past, present in pairs.items()
        }
