"""Compiling again at run time, for a call whose shapes the model's declarations do not describe.

That is where one dimension name has different lengths, a scalar is fed with axes, or an input
declares no rank. Lengths stay dynamic, so each such fault costs one compile.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import replace

import onnx

from kilnc.base.dtypes import Array
from kilnc.base.errors import ArtifactError, InputError, ModelError, UnsupportedError
from kilnc.compiler.graph.bufferize.constants import ConstantEvaluator
from kilnc.compiler.job import Job
from kilnc.compiler.kernel import compiling
from kilnc.compiler.onnx import (
    SourceModel,
    declarations,
    import_model,
    optional_inputs,
    read_source,
    required_inputs,
)
from kilnc.compiler.onnx.protos import node_name
from kilnc.compiler.onnx.source import file_stamp
from kilnc.partition.specialization import declared_spec
from kilnc.runtime import Model, NativeModel, Region
from kilnc.runtime.arguments.inputs import Misdeclared, check_names, untyped_view
from kilnc.runtime.models.model import Feeds

_MAX_KEPT_BYTES = 1 << 24  # A larger file is read again when it is needed, which is seldom.
_MAX_COMPILES = 16


def may_be_misdeclared(job: Job) -> bool:
    inputs = job.source.proto.graph.input
    return bool(declarations.axes_by_name(inputs) or declarations.open_ranks(inputs))


def shapes_of(feeds: Feeds | None) -> dict[str, tuple[int, ...]]:
    """Of the feeds that are arrays."""
    return {
        name: tuple(x.shape if hasattr(x, "shape") else untyped_view(x, f"Input {name!r}").shape)
        for name, x in (feeds.items() if isinstance(feeds, Mapping) else ())
        if hasattr(x, "shape") or hasattr(x, "__dlpack__")
    }


class Recompiler:
    def __init__(self, job: Job, compile_job: Callable[[Job], Model]) -> None:
        source, self._compile_job = job.source, compile_job
        self._inputs = [copy.deepcopy(info) for info in source.proto.graph.input]
        self._shared = declarations.axes_by_name(self._inputs)
        self._is_scalar = declarations.open_ranks(self._inputs)
        self._is_kept = not job.stamp or job.stamp[0] <= _MAX_KEPT_BYTES
        proto = source.proto if self._is_kept else onnx.ModelProto()
        self._job = job.with_source(
            replace(source, proto=proto, path=source.path and source.path.absolute())
        )
        self._separated: frozenset[str] = frozenset()
        self._compiled: dict[Hashable, Model] = {}
        self.widest: Model | None = None

    def run(self, feeds: Feeds, out: Feeds | None = None) -> dict[str, Array]:
        shapes = shapes_of(feeds)
        separated = self._separated | declarations.contradicted(self._shared, shapes)
        ranks = tuple(
            tuple(is_scalar and size == 1 for size in shapes.get(name, ()))
            for name, is_scalar in self._is_scalar.items()
        )
        if (model := self._compiled.get(key := (separated, ranks))) is None:
            with compiling():  # A separate lock might stay held forever in a forked child.
                model = self._compiled.get(key) or self._compile(shapes, separated)
                self._compiled[key], self._separated = model, separated
                if len(self._compiled) > _MAX_COMPILES:
                    del self._compiled[next(iter(self._compiled))]
                # One that takes a vector for a scalar would refuse the calls that are as declared.
                is_reranked = any(shapes.get(x) for x, scalar in self._is_scalar.items() if scalar)
                if self._is_unranked or not is_reranked:
                    self.widest = model
        return model.run(feeds, out)

    def compiled(self) -> list[Model]:
        return list(self._compiled.values())

    @property
    def _is_unranked(self) -> bool:
        return not all(self._is_scalar.values())

    def _compile(self, shapes: dict[str, tuple[int, ...]], separated: frozenset[str]) -> Model:
        inputs = declarations.fitted_inputs(self._inputs, shapes, separated)
        source = declarations.with_inputs(self._source(), inputs, self._job.pinned)
        fed = {x.name: shapes[x.name] for x in required_inputs(source.proto) if x.name in shapes}
        try:
            with suppress(
                UnsupportedError
            ):  # A mistaken call should not have to wait for a compile.
                import_model(source, fed, ConstantEvaluator(1), may_specialize=False)
            return self._compile_job(self._job.with_source(source))
        except ModelError as error:
            given = ", ".join(f"{name!r} {shape}" for name, shape in fed.items())
            raise Misdeclared(f"{error} The inputs' shapes are: {given}.") from None

    def _source(self) -> SourceModel:
        source = self._job.source
        if self._is_kept or source.path is None:
            return source
        if file_stamp(source.path) != self._job.stamp:
            raise InputError(
                f"These shapes are not as {source.label} declares them, and it cannot be compiled "
                "for them now: the file has changed or is gone. Compile it with such `feeds`."
            )
        return read_source(source.path)


class UnrankedModel(Model):
    """A model with an input of no declared rank. It is compiled by the first call at each rank."""

    def __init__(self, job: Job, recompiler: Recompiler, problem: str) -> None:
        proto, self._problem = job.source.proto, problem
        self._recompiler: Recompiler = recompiler
        self._optional = [*optional_inputs(proto), *job.pinned]
        self.inputs = tuple(map(declared_spec, required_inputs(proto)))
        self.outputs = tuple(map(declared_spec, proto.graph.output))
        self.placement = [Region("native", tuple(map(node_name, proto.graph.node)))]
        self.threads, self.metadata, self.pinned = job.threads, job.metadata, job.pinned

    def run(self, feeds: Feeds, out: Feeds | None = None) -> dict[str, Array]:
        check_names(feeds, self.inputs, self._optional)
        for spec in self.inputs:
            if not hasattr(given := feeds[spec.name], "shape"):
                untyped_view(given, f"Input {spec.name!r}")  # Raises unless it is an array.
        results = self._recompiler.run(feeds, out)
        self.placement = (self._recompiler.widest or self).placement
        return results

    @property
    def natives(self) -> list[NativeModel]:
        return self._recompiler.widest.natives if self._recompiler.widest else []

    def _storable(self) -> Model:
        if self._recompiler.widest is None:
            remedy = "To keep its lengths dynamic, pass `feeds` instead, or run the model first."
            raise ArtifactError(f"{self._problem} {remedy}")
        return self._recompiler.widest._storable()
