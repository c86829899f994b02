"""Models that one artifact cannot serve, because a fed *value* changes what must be compiled.

That is an input that holds a shape or an axis, or one that replaces a default which was folded
into the weights. Both are rare outside ONNX's own tests.
"""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Hashable

import onnx

from kilnc import frontend
from kilnc.api.job import Job
from kilnc.dtypes import Array
from kilnc.errors import ArtifactError, InputError, ModelError
from kilnc.frontend.importer import node_name
from kilnc.frontend.inputs import declared_shape, make_inputs
from kilnc.frontend.source import element_type
from kilnc.runtime import Model, NativeModel, Region, TensorSpec
from kilnc.runtime.arguments import as_array, bind_sizes, check_names, quoted
from kilnc.runtime.model import Feeds

_MOST_SPECIALISATIONS = 16


class SpecialisingModel(Model):
    def __init__(self, job: Job, default: NativeModel | None, deciding: list[str]) -> None:
        """`default` serves calls that feed no optional input, unless some input is `deciding`."""
        proto = job.source.proto
        self._job, self.default, self._deciding = job, default, deciding
        self._optional = frontend.optional_inputs(proto)
        self._compiled: OrderedDict[Hashable, NativeModel] = OrderedDict()
        self._lock = threading.Lock()
        required = make_inputs(frontend.required_inputs(proto), job.shapes)
        optional = make_inputs([i for i in proto.graph.input if i.name in self._optional], {})
        self._specs = {
            node.name: TensorSpec.of(node.name, node.dtype, node.shape)
            for node in required + optional
        }
        self.inputs = tuple(self._specs[node.name] for node in required)
        self.outputs = default.outputs if default else tuple(map(_declared, proto.graph.output))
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

    def _specialised(self, feeds: Feeds, overridden: frozenset[str]) -> NativeModel:
        specs = [self._specs[name] for name in self._deciding if name in feeds]
        values = {spec.name: as_array(feeds[spec.name], spec) for spec in specs}
        bind_sizes(specs, [array.shape for array in values.values()])
        key = overridden, tuple((name, array.tobytes()) for name, array in values.items())
        if key not in self._compiled:
            try:
                artifact = self._job.run(values, overridden).artifact
            except frontend.NeedsValues as needed:
                self._deciding += needed.names
                return self._specialised(feeds, overridden)
            except ModelError as error:
                raise InputError(
                    f"With these values of {quoted(values or overridden)}: {error}"
                ) from None
            self._compiled[key] = NativeModel(artifact, self.threads)
            if len(self._compiled) > _MOST_SPECIALISATIONS:
                self._compiled.popitem(last=False)
        self._compiled.move_to_end(key)
        return self._compiled[key]

    def save(self, path: str | os.PathLike[str]) -> None:
        if self.default is None:
            raise ArtifactError(f"Cannot save this model. {needs_values_message(self._deciding)}")
        self.default.save(path)


def needs_values_message(names: list[str]) -> str:
    return (
        f"The value of input {quoted(names)} decides a shape or an axis, so it is compiled anew "
        "for each value. Make that input a constant in the ONNX file."
    )


def _declared(info: onnx.ValueInfoProto) -> TensorSpec:
    dtype = element_type(info.type.tensor_type.elem_type or onnx.TensorProto.FLOAT)
    return TensorSpec(info.name, dtype.numpy, tuple(declared_shape(info) or ()))
