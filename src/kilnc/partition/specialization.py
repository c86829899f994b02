"""Models that are compiled again at run time, because an input's *value* changes the program.

Such an input holds a shape or an axis, or overrides a default that was folded into the weights.
Both are rare outside ONNX's own tests. What is saved is one compile that serves all values.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import cached_property

import onnx

from kilnc.base.dtypes import Array
from kilnc.base.errors import ArtifactError, InputError, ModelError, UnsupportedError
from kilnc.compiler.job import Job
from kilnc.compiler.kernel import compiling
from kilnc.compiler.onnx import NeedsValues, optional_inputs, required_inputs
from kilnc.compiler.onnx.inputs import Shapes, declared_shape, make_inputs
from kilnc.compiler.onnx.protos import node_name
from kilnc.compiler.onnx.source import element_type
from kilnc.runtime import Model, NativeModel, Region, TensorSpec
from kilnc.runtime.arguments.dimensions import bind_dimensions
from kilnc.runtime.arguments.inputs import Misdeclared, as_array, check_names, quoted
from kilnc.runtime.arguments.pinned import check_pinned
from kilnc.runtime.models.loading import load_native
from kilnc.runtime.models.model import Feeds
from kilnc.runtime.models.streams import Stream

_MAX_SPECIALIZATIONS = 16

# Compiles for the values of the inputs that decide shapes, and the optional inputs that are fed.
Compile = Callable[[Mapping[str, Array], frozenset[str]], Model]


class SpecializingModel(Model):
    def __init__(self, job: Job, build: Compile, default: Model | None, deciding: list[str]):
        """`default` serves calls that feed no optional input, unless some input is `deciding`."""
        proto = job.source.proto
        self._job, self._build, self.default, self._deciding = job, build, default, deciding
        self._optional = optional_inputs(proto)
        self._compiled: OrderedDict[Hashable, Model] = OrderedDict()
        self.metadata, self.pinned, self.state = job.metadata, job.pinned, job.state
        self._infos = {info.name: info for info in proto.graph.input}
        if default:
            self.inputs, self.outputs = default.inputs, default.outputs
            self.placement = default.placement
        else:
            self.inputs = tuple(_specs(required_inputs(proto), job.shapes))
            self.outputs = tuple(map(declared_spec, proto.graph.output))
            self.placement = [Region("native", tuple(map(node_name, proto.graph.node)))]
        self.threads = job.threads

    def run(self, feeds: Feeds, out: Feeds | None = None) -> dict[str, Array]:
        try:
            return self._run(feeds, out)
        except Misdeclared as error:
            return self._run_misdeclared(error, feeds, out)

    def stream(self) -> Stream:
        return self.default.stream() if self.default else super().stream()

    def _run(self, feeds: Feeds, out: Feeds | None) -> dict[str, Array]:
        check_names(feeds, self.inputs, [*self._optional, *self.pinned])
        overridden = frozenset(name for name in self._optional if name in feeds)
        if self.default and not overridden:
            return self.default.run(feeds, out)
        check_pinned(feeds, self.pinned)
        model = self._specialized(feeds, overridden)
        return model.run({spec.name: feeds[spec.name] for spec in model.inputs}, out)

    def _specialized(self, feeds: Feeds, overridden: frozenset[str]) -> Model:
        specs = [spec for spec in self.inputs if spec.name in self._deciding]
        specs += _specs([self._infos[name] for name in self._deciding if name in overridden], {})
        values = {spec.name: as_array(feeds[spec.name], spec) for spec in specs}
        bind_dimensions(specs, [array.shape for array in values.values()])
        key = overridden, tuple((name, array.tobytes()) for name, array in values.items())
        with suppress(KeyError):
            self._compiled.move_to_end(key)
            return self._compiled[key]
        with compiling():  # A separate lock might stay held forever in a forked child.
            try:
                model = self._compiled.get(key) or self._build(values, overridden)
            except NeedsValues as needed:
                self._deciding = list(dict.fromkeys(self._deciding + needed.names))
                return self._specialized(feeds, overridden)
            except ModelError as error:
                names = quoted(values or overridden)
                raise InputError(f"With these values of {names}: {error}") from None
            self._compiled[key], self.placement = model, model.placement
            if len(self._compiled) > _MAX_SPECIALIZATIONS:
                self._compiled.popitem(last=False)
        return model

    @property
    def natives(self) -> list[NativeModel]:
        return self.default.natives if self.default else []

    def _parts(self) -> list[Model]:
        return [*filter(None, [self.default]), *list(self._compiled.values())]

    def _storable(self) -> Model:
        widest = super()._storable()
        return (self.default or self._general) if widest is self else widest

    @cached_property
    def _general(self) -> Model:
        """Native code that reads the deciding inputs as data."""
        try:
            return load_native(self._job.run(may_specialise=False).artifact, self.threads)
        except UnsupportedError as refusal:
            message = f"No single compile serves this model. {refusal}"
            raise ArtifactError(f"{message} {needs_values_message(self._deciding)}") from None


def needs_values_message(names: list[str]) -> str:
    return (
        f"The value of input {quoted(names)} decides a shape or an axis, so the model is "
        f"recompiled for each value. Pin it with values={{{names[0]!r}: ...}}, "
        f"or with --value {names[0]}=... in a command."
    )


def _specs(infos: list[onnx.ValueInfoProto], shapes: Shapes) -> list[TensorSpec]:
    return [TensorSpec.of(node.name, node.dtype, node.shape) for node in make_inputs(infos, shapes)]


def declared_spec(info: onnx.ValueInfoProto) -> TensorSpec:
    dtype = element_type(info.type.tensor_type.elem_type or onnx.TensorProto.FLOAT)
    return TensorSpec(info.name, dtype.numpy, tuple(declared_shape(info) or ()))
