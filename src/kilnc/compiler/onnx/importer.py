"""The importer: translates an ONNX graph, node by node, into kilnc's operator graph."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import onnx

from kilnc.base import dims
from kilnc.base.callbacks import weakly
from kilnc.base.dtypes import Array
from kilnc.base.errors import KilnError, ModelError, UnsupportedError, brief, unknown
from kilnc.compiler.graph import Graph, Node, constant
from kilnc.compiler.graph.bufferize.constants import ConstantEvaluator
from kilnc.compiler.onnx import functions
from kilnc.compiler.onnx.builders import reshaped
from kilnc.compiler.onnx.context import Context
from kilnc.compiler.onnx.flags import Undecided
from kilnc.compiler.onnx.inputs import Shapes, make_inputs
from kilnc.compiler.onnx.limits import MAX_NODES
from kilnc.compiler.onnx.old_opsets import upgrade
from kilnc.compiler.onnx.operators import contrib, quantized  # Also fills the operator table.
from kilnc.compiler.onnx.protos import (
    Opsets,
    attributes_of,
    domain_of,
    live_nodes,
    node_name,
    operator_name,
    opsets_of,
    required_inputs,
)
from kilnc.compiler.onnx.regions.branches import build_branch
from kilnc.compiler.onnx.source import SourceModel
from kilnc.compiler.onnx.table import OLDEST_IN_TABLE, TABLE, find_entry
from kilnc.compiler.onnx.values import AnyRank, OptionalValue, Value

_MAX_FORKS = 128


@dataclass(frozen=True)
class ImportedModel:
    graph: Graph
    nodes: list[str]  # The names of the ONNX nodes.
    tensors: Mapping[str, Node]  # By their names in the model.


def is_quantized(proto: onnx.ModelProto) -> bool:
    modules = quantized, contrib.quantized, contrib.blockwise
    return any(
        entry.translate.__module__ in [x.__name__ for x in modules]
        for node in proto.graph.node
        for entry in TABLE.get(operator_name(node), ())
    )


def import_model(
    source: SourceModel,
    shapes: Shapes,
    evaluator: ConstantEvaluator,
    values: Mapping[str, Array] | None = None,
    overridden: frozenset[str] = frozenset(),
    may_specialize: bool = True,
    typical: Mapping[str, int] | None = None,
) -> ImportedModel:
    """Inputs in `values` become constants, as do optional inputs unless in `overridden`."""
    proto, values = source.proto, values or {}
    importer, nodes = Importer(source, evaluator, may_specialize), live_nodes(proto.graph)
    _check_operators(nodes, importer.scope.opsets)
    infos = required_inputs(proto) + [x for x in proto.graph.input if x.name in overridden]
    inputs = [node for node in make_inputs(infos, shapes, typical) if node.name not in values]
    known = importer.scope.known
    known |= {name: constant(array.copy()) for name, array in values.items()}
    known |= {node.name: node for node in inputs}
    names = [info.name for info in proto.graph.output]
    results = dict(zip(names, importer.run(nodes, names, any_rank=True), strict=True))
    ranks = {name: value.rank for name, value in results.items() if isinstance(value, AnyRank)}
    outputs = {
        name: value.node if isinstance(value, AnyRank) else _as_output(name, value)
        for name, value in results.items()
    }
    frame = importer.context.frame
    graph = Graph(tuple(inputs), outputs, frame.defined_sizes, tuple(frame.requirements), ranks)
    tensors = {name: x for name, x in (known | importer.forked).items() if isinstance(x, Node)}
    return ImportedModel(graph, list(map(node_name, proto.graph.node)), tensors)


def _as_output(name: str, value: Value) -> Node:
    if not isinstance(value, Node):
        kind = "an optional value" if isinstance(value, OptionalValue) else "a sequence"
        raise UnsupportedError(f"Output {name!r} is {kind}. kilnc returns only tensors.")
    return value


def _check_operators(nodes: list[onnx.NodeProto], opsets: Opsets) -> None:
    """Runs before any translation, so that one message lists every unsupported operator."""
    missing: dict[str, list[str]] = {}
    for node in nodes:
        if not (find_entry(node, opsets) or functions.has_body(node, opsets)):
            missing.setdefault(operator_name(node), []).append(node_name(node))
    if missing:
        lines = (
            f"\n  {name}: node {users[0]!r}" + (f" and {len(users) - 1} more" if users[1:] else "")
            for name, users in sorted(missing.items())
        )
        problem = "kilnc cannot compile these operators, so they need a fallback backend:"
        raise UnsupportedError(problem + "".join(lines))


@dataclass
class _Scope:
    """The named values of a graph, a subgraph or a function's body."""

    opsets: Opsets
    initializers: Mapping[str, onnx.TensorProto]
    outer: _Scope | None = None
    is_top: bool = False  # Its nodes are the model's own.
    known: dict[str, Value] = field(default_factory=dict)


class Importer:
    """Translates one node at a time. A refused node leaves the importer's state as it was."""

    def __init__(
        self, source: SourceModel, evaluator: ConstantEvaluator, may_specialize: bool = True
    ) -> None:
        self.context = Context(source, evaluator, weakly(self._translate_subgraph), may_specialize)
        self.scope = _Scope(opsets_of(source.proto), _initializers(source.proto.graph), None, True)
        self.forked: dict[str, Value] = {}  # The model's values after a fork, in its last outcome.
        self._inlined, self._forks = itertools.count(), itertools.count()

    def value(self, name: str) -> Value:
        scope: _Scope | None = self.scope
        while scope:
            if name not in scope.known and name in scope.initializers:
                scope.known[name] = self.context.source.constant(scope.initializers[name])
            if name in scope.known:
                return scope.known[name]
            scope = scope.outer
        raise ModelError(f"The value {name!r} is used, but no input, weight or node provides it.")

    def tensor(self, name: str) -> Node:
        return _as_output(name, self.value(name))

    def run(self, nodes: list[onnx.NodeProto], outputs: list[str], any_rank: bool) -> list[Any]:
        """Translates a graph. Where a rank is undecided, the rest is compiled for each outcome."""
        for position, node in enumerate(nodes):
            try:
                self.add(node)
            except Undecided as undecided:
                if next(self._forks) >= _MAX_FORKS:
                    problem = f"Ranks depend on the inputs in more than {_MAX_FORKS} places."
                    raise UnsupportedError(f"{problem} Give the inputs' `shapes`.") from None
                rest = partial(self._run_rest, nodes[position:], outputs, any_rank)
                results = build_branch(undecided.flag, rest, self.context, any_rank)
                self.context.register_nodes([*results, *self.context.frame.defined_sizes.values()])
                return results
        return [self.value(name) if name else None for name in outputs]

    def _run_rest(
        self, nodes: list[onnx.NodeProto], outputs: list[str], any_rank: bool, _: bool
    ) -> list[Any]:
        with self._entering(_Scope(self.scope.opsets, {}, self.scope, self.scope.is_top)) as scope:
            results = self.run(nodes, outputs, any_rank)
        self.forked |= scope.known if scope.is_top else {}
        return results

    @contextmanager
    def _entering(self, scope: _Scope) -> Iterator[_Scope]:
        outer, self.scope = self.scope, scope
        try:
            yield scope
        finally:
            self.scope = outer

    def add(self, node: onnx.NodeProto) -> None:
        """Translates `node`. What is inlined for it is attributed to the top-level node."""
        context, arguments = self.context, list[Value | None]()
        if self.scope.is_top:
            context.node_name, context.inner_name = node_name(node), ""
        elif next(self._inlined) > MAX_NODES:
            raise ModelError(f"Unrolling and inlining give more than {MAX_NODES:,} nodes.")
        elif self.scope.outer:  # Not in a function's body, whose names the user has never seen.
            context.inner_name = node_name(node)
        where = f"Node {node_name(node)!r} ({operator_name(node)})"
        sizes_before = len(context.frame.defined_sizes)
        try:
            with context.transaction():
                arguments = [self.value(name) if name else None for name in node.input]
                results = self._translate_for_joins(node, arguments)
                new_sizes = list(context.frame.defined_sizes.values())[sizes_before:]
                context.register_nodes([*results, *new_sizes])
        except Undecided:
            raise
        except UnsupportedError as error:
            raise UnsupportedError(f"{where}: {error}") from None
        except KilnError as error:
            raise ModelError(f"{where}: {error}") from None
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            types = ", ".join(map(_type_text, arguments))
            raise ModelError(
                f"{where}: The node is not valid with its attributes and the inputs {types} "
                f"({type(error).__name__}: {brief(error)}). If onnx.checker.check_model(model, "
                "full_check=True) accepts the model, this is a bug in kilnc."
            ) from error
        self.scope.known |= {x: y for x, y in zip(node.output, results, strict=False) if x}

    def _translate_for_joins(self, node: onnx.NodeProto, arguments: list[Any]) -> list[Any]:
        """A node that needs a static dimension, after branches that differ in it, goes in each."""
        context = self.context
        try:
            with context.transaction():
                return self._translate(node, arguments)
        except UnsupportedError as error:
            sizes = dims.symbols(size for x in arguments if isinstance(x, Node) for size in x.shape)
            size = next(filter(context.joins.__contains__, sizes), None)
            if size is None or isinstance(error, Undecided):
                raise
        flag, first, second = context.joins[size]

        def refined(value: Any, holds: bool) -> Any:
            if not isinstance(value, Node):
                return value
            known: dict[dims.Atom, dims.Dim] = {size: first if holds else second}
            return reshaped(value, (dims.substitute(extent, known) for extent in value.shape))

        def body(holds: bool) -> list[Any]:
            return self._translate_for_joins(node, [refined(x, holds) for x in arguments])

        return build_branch(flag, body, context)

    def _translate(self, node: onnx.NodeProto, arguments: list[Value | None]) -> list[Any]:
        opsets = self.scope.opsets
        if (entry := find_entry(node, opsets)) is None:
            body, body_opsets = functions.body_of(node, opsets, arguments)
            return self._inline(body, arguments, _Scope(body_opsets, {}))
        extras = {"context": self.context, "outputs": len(node.output)}
        attributes, opset = attributes_of(node), opsets.get("", 0)
        if not domain_of(node) and opset < OLDEST_IN_TABLE:
            arguments, attributes = upgrade(
                node.op_type, opset, arguments, attributes, self.context
            )
        for name in sorted(attributes.keys() - (entry.keywords.keys() - extras.keys())):
            defined = functions.defined_attributes(node, opsets)
            if defined is not None and name not in defined:
                raise ModelError(unknown("attribute", name, defined))
            raise UnsupportedError(f"kilnc does not support the attribute {name!r}.")
        attributes |= {key: value for key, value in extras.items() if key in entry.keywords}
        entry.check_call(len(arguments), attributes)
        translated = entry.translate(*arguments, **attributes)
        results = list(translated) if isinstance(translated, Sequence) else [translated]
        if missing := [name for name in node.output[len(results) :] if name]:
            raise UnsupportedError(f"kilnc cannot compute the optional output {missing[-1]!r}.")
        return results

    def _translate_subgraph(self, graph: onnx.GraphProto, arguments: Sequence[Any]) -> list[Any]:
        scope = _Scope(self.scope.opsets, _initializers(graph), self.scope)
        owner = self.context.inner_name
        try:
            return self._inline(graph, arguments, scope)
        finally:
            self.context.inner_name = owner

    def _inline(self, graph: onnx.GraphProto, arguments: Sequence[Any], scope: _Scope) -> list[Any]:
        scope.known |= {x.name: y for x, y in zip(graph.input, arguments, strict=False) if y}
        with self._entering(scope):
            return self.run(live_nodes(graph), [info.name for info in graph.output], any_rank=False)


def _initializers(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    return {tensor.name: tensor for tensor in graph.initializer}


def _type_text(value: Value | None) -> str:
    if isinstance(value, Node):
        return f"{value.dtype}{list(value.shape)}"
    return "a sequence" if value else "nothing"
