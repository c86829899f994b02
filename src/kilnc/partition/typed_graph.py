"""A `SourceModel` with the type of every value, and whether kilnc can compile each node.

kilnc's importer supplies both, with sizes as exact expressions. For a node that it refuses, the
types come from ONNX or another backend, and the node's outputs become new inputs of the importer.
The shapes that the file declares for such outputs are never used: they are often stale.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache

import numpy as np
import onnx
from onnx import helper, numpy_helper

from kilnc import te
from kilnc.base import dims
from kilnc.base.dims import Dim
from kilnc.base.errors import KilnError, ModelError, UnsupportedError
from kilnc.base.traversal import topological
from kilnc.compiler.graph import Input, Node, Operation
from kilnc.compiler.graph.bufferize.constants import ConstantEvaluator
from kilnc.compiler.job import Job
from kilnc.compiler.onnx import NeedsValues, protos
from kilnc.compiler.onnx.importer import Importer
from kilnc.compiler.onnx.inputs import input_shapes
from kilnc.compiler.onnx.operators import randomness
from kilnc.compiler.onnx.source import element_type
from kilnc.compiler.onnx.table import TABLE
from kilnc.compiler.onnx.values import type_of
from kilnc.partition.standalone_nodes import common_type, standalone, without_shape
from kilnc.runtime.backends import Backend, Settings, Site

_COMMON_OPSET = 17  # Every backend reads this version.
_MAX_INLINE = 256  # Elements of a weight whose values shape inference may need.


class TypedGraph:
    def __init__(self, job: Job, backends: Sequence[Backend], overridden: frozenset[str]) -> None:
        source, graph = job.source, job.source.proto.graph
        self.job, self.source, self.opsets = job, source, protos.opsets_of(source.proto)
        self.inputs = protos.required_inputs(source.proto)
        self.inputs += [info for info in graph.input if info.name in overridden]
        self.weights = {x.name: x for x in graph.initializer if x.name not in overridden}
        self.types = {
            name: helper.make_tensor_type_proto(x.data_type, x.dims)
            for name, x in self.weights.items()
        }
        self.static = set(self.weights)  # The values that depend only on weights and shapes.
        self._backends, self._sizes, self._counted = backends, dict[str, Dim](), set[Node]()
        self._declared = {info.name: info.type for info in (*graph.value_info, *graph.output)}
        self._importer = Importer(source, ConstantEvaluator(job.threads))
        shapes = input_shapes(self.inputs, job.shapes, job.typical)
        for info in self.inputs:
            self._add_input(info.name, info.type, shapes[info.name])
        # An output that is a weight gets a Constant node, so that some region produces it.
        nodes, self.producers = dict[str, onnx.NodeProto](), dict(source.producers)
        for name in filter(self.weights.__contains__, source.outputs):
            value, key = source.inline(self.weights.pop(name)), f"the weight {name!r}"
            nodes[key] = helper.make_node("Constant", [], [name], value=value)
            self.producers.setdefault(name, key)
        self.sites, self.work = dict[str, Site](), dict[str, int]()  # Keyed like `source.nodes`.
        for name, node in (nodes | source.nodes).items():
            self.sites[name], self.work[name] = self._visit(node), self._estimate_work(node)
        self._check_defined(source.outputs)

    def elements(self, name: str) -> int:
        """The typical number of elements of a value, or 0 if its shape is unknown."""
        node = self._importer.scope.known.get(name)
        return dims.typical(dims.product(node.shape)) if isinstance(node, Node) else 0

    def _check_defined(self, names: list[str]) -> None:
        if missing := [name for name in names if name not in self.types]:
            raise ModelError(f"{missing[0]!r} is used, but no input, weight or node provides it.")

    def _add_input(self, name: str, kind: onnx.TypeProto, shape: dims.Shape | None) -> None:
        """A value that kilnc cannot represent gets a type, but stays unknown to the importer."""
        self.types[name] = kind
        if shape is not None and kind.tensor_type.elem_type:
            self._sizes |= {str(size): size for size in shape}
            sizes = [size if isinstance(size, int) else str(size) for size in shape]
            self.types[name] = helper.make_tensor_type_proto(kind.tensor_type.elem_type, sizes)
            with suppress(UnsupportedError):
                dtype = element_type(kind.tensor_type.elem_type)
                self._importer.scope.known[name] = Input(name, shape, dtype)

    def _visit(self, node: onnx.NodeProto) -> Site:
        self._check_defined(protos.reads(node))
        refusal, original, node = self._import(node), node, standalone(node, self.source)
        is_loop = protos.operator_name(node) == "Loop"
        states = self._declare_states(node) if is_loop else {}
        if refusal:
            for name, kind in zip(filter(None, node.output), self._infer(node), strict=True):
                kind = max(states.get(name, kind), kind, key=_precision)
                self._add_input(name, kind, self._shape_of(kind))
        if is_loop:
            _restore_scan_shapes(node, original)
        inputs = [self.types.get(name) or onnx.TypeProto() for name in node.input]
        outputs = [self.types.get(name) or onnx.TypeProto() for name in node.output]
        opset = self.opsets.get(protos.domain_of(node), 0)
        return Site(node, protos.operator_name(node), opset, inputs, outputs, refusal)

    def _import(self, node: onnx.NodeProto) -> str:
        """Returns the reason for refusing the node, or an empty string."""
        known = self._importer.scope.known
        for name in protos.reads(node):
            if name not in known and name not in self.weights:
                return f"The type or rank of {name!r} is unknown or unsupported."
        try:
            self._importer.add(node)
        except NeedsValues as needed:
            return f"The value of {needed.names[0]!r} decides a shape or an axis."
        except KilnError as error:
            return str(error).partition("): ")[2] or str(error)
        for name in filter(None, node.output):
            self.types[name] = type_of(value := known[name])
            if isinstance(value, Node):
                self._sizes |= {str(size): size for size in value.shape}
                self._mark_if_static(name, value, node)
        return ""

    def _mark_if_static(self, name: str, value: Node, node: onnx.NodeProto) -> None:
        """A small folded constant becomes a weight, and so no longer depends on its producers."""
        numbers = [x.value for x in value.elements or () if isinstance(x, te.Const)]
        if value.elements is not None and len(numbers) == len(value.elements):
            array = np.array(numbers, value.dtype.carrier.numpy).view(value.dtype.numpy)
            array = array.reshape([*map(dims.typical, value.shape)])
            self.weights[name] = numpy_helper.from_array(array, name)
            self.static.add(name)
        elif node.op_type in ("Shape", "Size") or (
            self.static.issuperset(protos.reads(node)) and not is_random(node)
        ):
            self.static.add(name)

    def _estimate_work(self, node: onnx.NodeProto) -> int:
        values = (self._importer.scope.known.get(name) for name in node.output)
        roots = [value for value in values if isinstance(value, Node)]
        reached = topological(roots, lambda x: () if x in self._counted else x.inputs)
        self._counted |= (new := set(reached) - self._counted)
        products = (x.instance.multiply_adds for x in new if isinstance(x, Operation))
        return dims.typical(dims.total(products)) + sum(map(self.elements, node.output)) + 1

    def _shape_of(self, kind: onnx.TypeProto) -> dims.Shape | None:
        tensor = kind.tensor_type
        return tuple(map(self._size_of, tensor.shape.dim)) if tensor.HasField("shape") else None

    def _size_of(self, dim: onnx.TensorShapeProto.Dimension) -> Dim:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        if (name := dim.dim_param) not in self._sizes:
            name = te.unused_name("open", self._sizes)
            self._sizes[name] = dims.size(name)
        return self._sizes[name]

    def _declare_states(self, loop: onnx.NodeProto) -> dict[str, onnx.TypeProto]:
        """Declares in the body the shapes that its states keep, and gives them by output name.

        ONNX infers none. They start as the initial values', and are widened to a fixed point.
        """
        kinds = [self.types.get(name) or onnx.TypeProto() for name in loop.input[2:]]
        bodies = protos.subgraphs(loop)
        if not bodies or not len(bodies[0].input) - 2 == len(kinds) < len(bodies[0].output):
            return {}  # Not valid, as the backend will say.
        while True:
            for info, kind in zip(bodies[0].input[2:], kinds, strict=True):
                if protos.is_typed(kind):
                    info.type.CopyFrom(kind)
            model = self._model_around(loop)
            (body := onnx.GraphProto()).CopyFrom(bodies[0])
            own = {x.name for x in body.input} | {x.name for x in body.initializer}
            body.input.extend(x for x in model.graph.input if x.name not in own)
            body.initializer.extend(x for x in model.graph.initializer if x.name not in own)
            with suppress(Exception):
                body = onnx.shape_inference.infer_shapes(self.model_of(body)).graph
            passed = {info.name: info.type for info in (*body.output, *body.input)}
            results = (passed[info.name] for info in body.output[1:])
            if (widened := list(map(common_type, kinds, results))) == kinds:
                return dict(zip(loop.output, kinds, strict=False))
            kinds = widened

    def _infer(self, node: onnx.NodeProto) -> list[onnx.TypeProto]:
        """For each output, the first inferred type with a rank, or else the best without one."""
        answers: list[Sequence[onnx.TypeProto]] = []
        for answer in self._inferences(node):
            answers.append(answer)
            best = [max(kinds, key=_precision) for kinds in zip(*answers, strict=True)]
            if all(kind.tensor_type.HasField("shape") for kind in best):
                break
        return best

    def _model_around(self, node: onnx.NodeProto) -> onnx.ModelProto:
        names, reads = list(filter(None, node.output)), protos.reads(node)
        small = [x for x in map(self.weights.get, reads) if x and math.prod(x.dims) <= _MAX_INLINE]
        fed = [name for name in reads if name not in {x.name for x in small}]
        graph = onnx.GraphProto(
            name="node",
            node=[node],
            input=[helper.make_value_info(name, self.types[name]) for name in fed],
            output=[onnx.ValueInfoProto(name=name) for name in names],
            initializer=map(self.source.inline, small),
        )
        return self.model_of(graph)

    def _inferences(self, node: onnx.NodeProto) -> Iterator[Sequence[onnx.TypeProto]]:
        names, model = list(filter(None, node.output)), self._model_around(node)
        with suppress(Exception):
            yield [info.type for info in onnx.shape_inference.infer_shapes(model).graph.output]
        for backend in self._backends:
            with suppress(Exception):  # Each has exception classes of its own.
                if len(answer := backend.output_types(model)) == len(names):
                    yield answer
        yield [without_shape(self._declared.get(name) or onnx.TypeProto()) for name in names]
        # One run cannot show a rank that depends on data, but all such operators are in `TABLE`.
        for backend in self._backends if node.op_type not in TABLE else ():
            with suppress(Exception):
                yield self._infer_by_running(backend, model)

    def _infer_by_running(self, backend: Backend, model: onnx.ModelProto) -> list[onnx.TypeProto]:
        """One run shows element types and ranks, but not what the sizes depend on."""
        sources = {info.name: self._importer.tensor(info.name) for info in model.graph.input}
        feeds = {
            name: np.ones(list(map(dims.typical, x.shape)), x.dtype.numpy)
            for name, x in sources.items()
        }
        return [
            helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
            for x in backend.load(model, Settings(1))(feeds)
        ]

    def model_of(self, graph: onnx.GraphProto) -> onnx.ModelProto:
        """Declares the oldest equivalent operator sets, since backends lag behind ONNX."""
        versions = {"": min(self.opsets.get("", _COMMON_OPSET), _COMMON_OPSET)}
        for node in protos.all_nodes(graph.node):
            domain = protos.domain_of(node)
            since = _since_version(node.op_type, domain, self.opsets.get(domain, 1))
            versions[domain] = max(versions.get(domain, 0), since)
        opsets = list(itertools.starmap(helper.make_opsetid, versions.items()))
        version = max(helper.find_min_ir_version_for(opsets, ignore_unknown=True), 4)
        return onnx.ModelProto(ir_version=version, opset_import=opsets, graph=graph)


def _restore_scan_shapes(loop: onnx.NodeProto, original: onnx.NodeProto) -> None:
    """After no iteration, a backend has only these declarations to shape its empty results by."""
    first = len(loop.input) - 1
    for body, declared in zip(protos.subgraphs(loop), protos.subgraphs(original), strict=True):
        for info, given in zip(body.output[first:], declared.output[first:], strict=True):
            info.CopyFrom(given)


def is_random(node: onnx.NodeProto) -> bool:
    return any(x.op_type in randomness.NAMES for x in protos.all_nodes([node]))


@cache
def _since_version(operator: str, domain: str, version: int) -> int:
    try:
        return int(onnx.defs.get_schema(operator, version, domain).since_version)
    except onnx.defs.SchemaError:
        return version


def _precision(kind: onnx.TypeProto) -> tuple[bool, bool]:
    return kind.tensor_type.HasField("shape"), protos.is_typed(kind)
