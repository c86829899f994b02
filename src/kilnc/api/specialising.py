"""Models that one artifact cannot serve, because a fed *value* changes what must be compiled.

That is an input that holds a shape or an axis, or one that replaces a default which was folded
into the weights. Both are rare outside ONNX's own tests.
"""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping

import onnx

from kilnc import frontend
from kilnc.dtypes import Array
from kilnc.errors import ArtifactError, InputError, ModelError
from kilnc.frontend.inputs import Shapes, declared_shape, make_inputs
from kilnc.frontend.protos import node_name
from kilnc.frontend.source import element_type
from kilnc.job import Job
from kilnc.runtime import Model, NativeModel, Region, TensorSpec
from kilnc.runtime.arguments import as_array, bind_sizes, check_names, quoted
from kilnc.runtime.model import Feeds

_MOST_SPECIALISATIONS = 16

# From the values that decide shapes, and the optional inputs that are fed.
Build = Callable[[Mapping[str, Array], frozenset[str]], Model]


class SpecialisingModel(Model):
    def __init__(self, job: Job, build: Build, default: Model | None, deciding: list[str]) -> None:
        """`default` serves calls that feed no optional input, unless some input is `deciding`."""
        proto = job.source.proto
        self._build, self.default, self._deciding = build, default, deciding
        self._optional = frontend.optional_inputs(proto)
        self._compiled: OrderedDict[Hashable, Model] = OrderedDict()
        self._lock = threading.Lock()
        self._infos = {info.name: info for info in proto.graph.input}
        if default:
            self.inputs, self.outputs, self.placement = (
                default.inputs,
                default.outputs,
                default.placement,
            )
        else:
            self.inputs = tuple(_specs(frontend.required_inputs(proto), job.shapes))
            self.outputs = tuple(map(_declared, proto.graph.output))
            self.placement = [Region("native", tuple(map(node_name, proto.graph.node)))]
        self.threads = job.target.threads

    def run(self, feeds: Feeds) -> dict[str, Array]:
        check_names(feeds, self.inputs, self._optional)
        overridden = frozenset(name for name in self._optional if name in feeds)
        if self.default and not overridden:
            return self.default.run(feeds)
        with self._lock:
            model = self._specialised(feeds, overridden)
        return model.run({spec.name: feeds[spec.name] for spec in model.inputs})

    def _specialised(self, feeds: Feeds, overridden: frozenset[str]) -> Model:
        specs = [spec for spec in self.inputs if spec.name in self._deciding]
        specs += _specs([self._infos[name] for name in self._deciding if name in overridden], {})
        values = {spec.name: as_array(feeds[spec.name], spec) for spec in specs}
        bind_sizes(specs, [array.shape for array in values.values()])
        key = overridden, tuple((name, array.tobytes()) for name, array in values.items())
        if key not in self._compiled:
            try:
                self._compiled[key] = model = self._build(values, overridden)
            except frontend.NeedsValues as needed:
                self._deciding += needed.names
                return self._specialised(feeds, overridden)
            except ModelError as error:
                raise InputError(
                    f"With these values of {quoted(values or overridden)}: {error}"
                ) from None
            self.placement = model.placement
            if len(self._compiled) > _MOST_SPECIALISATIONS:
                self._compiled.popitem(last=False)
        self._compiled.move_to_end(key)
        return self._compiled[key]

    @property
    def natives(self) -> list[NativeModel]:
        return self.default.natives if self.default else []

    def save(self, path: str | os.PathLike[str]) -> None:
        if self.default is None:
            raise ArtifactError(f"Cannot save this model. {needs_values_message(self._deciding)}")
        self.default.save(path)


def needs_values_message(names: list[str]) -> str:
    return (
        f"The value of input {quoted(names)} decides a shape or an axis, so it is compiled anew "
        "for each value. Make that input a constant in the ONNX file."
    )


def _specs(infos: list[onnx.ValueInfoProto], shapes: Shapes) -> list[TensorSpec]:
    return [TensorSpec.of(node.name, node.dtype, node.shape) for node in make_inputs(infos, shapes)]


def _declared(info: onnx.ValueInfoProto) -> TensorSpec:
    dtype = element_type(info.type.tensor_type.elem_type or onnx.TensorProto.FLOAT)
    return TensorSpec(info.name, dtype.numpy, tuple(declared_shape(info) or ()))
