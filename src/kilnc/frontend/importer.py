"""An ONNX graph as a graph of kilnc's own operators."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import onnx

from kilnc.dtypes import Array
from kilnc.errors import KilnError, ModelError, UnsupportedError
from kilnc.frontend import operators
from kilnc.frontend.context import Context
from kilnc.frontend.inputs import Shapes, make_inputs
from kilnc.frontend.source import Source
from kilnc.frontend.table import TABLE, Entry, find_entry
from kilnc.graph import Graph, Node, Operation, constant, topological
from kilnc.graph.constants import Evaluator

_OLDEST_OPSET = 7  # Before it, broadcasting had other rules.


@dataclass(frozen=True)
class Imported:
    graph: Graph
    nodes: list[str]
    tensors: Mapping[str, Node]  # By their names in the model.


def node_name(node: onnx.NodeProto) -> str:
    return node.name or next(iter(node.output), "")


def optional_inputs(proto: onnx.ModelProto) -> list[str]:
    """Inputs with a default value. Before IR version 4, every weight was listed as an input."""
    stored = {tensor.name for tensor in proto.graph.initializer}
    return [
        info.name for info in proto.graph.input if info.name in stored and proto.ir_version >= 4
    ]


def required_inputs(proto: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    stored = {tensor.name for tensor in proto.graph.initializer}
    return [info for info in proto.graph.input if info.name not in stored]


def opset_of(proto: onnx.ModelProto) -> int:
    return max((o.version for o in proto.opset_import if o.domain in ("", "ai.onnx")), default=0)


def is_quantized(proto: onnx.ModelProto) -> bool:
    return any(
        entry.translate.__module__ == operators.quantized.__name__
        for node in proto.graph.node
        for entry in TABLE.get(node.op_type, ())
    )


def import_model(
    source: Source,
    shapes: Shapes,
    evaluator: Evaluator,
    values: Mapping[str, Array] | None = None,
    overridden: frozenset[str] = frozenset(),
) -> Imported:
    """Inputs named in `values` become constants; optional ones named in `overridden` do not."""
    proto, values = source.proto, values or {}
    nodes = needed_nodes(proto.graph)
    entries = _find_entries(proto, nodes)
    infos = [
        *required_inputs(proto),
        *(info for info in proto.graph.input if info.name in overridden),
    ]
    inputs = [node for node in make_inputs(infos, shapes) if node.name not in values]
    stored = {tensor.name: tensor for tensor in proto.graph.initializer}
    known: dict[str, Node] = {name: constant(array.copy()) for name, array in values.items()}
    known |= {node.name: node for node in inputs}

    def value(name: str) -> Node:
        if name not in known and name in stored:
            known[name] = source.constant(stored[name])
        if name not in known:
            raise ModelError(f"{name!r} is used, but no input, weight or node provides it.")
        return known[name]

    context = Context(source, evaluator)
    for node, entry in zip(nodes, entries, strict=True):
        arguments = [value(name) if name else None for name in node.input]
        results = _translate(node, entry, arguments, context)
        known |= {name: result for name, result in zip(node.output, results, strict=False) if name}
    outputs = {info.name: value(info.name) for info in proto.graph.output}
    graph = Graph(tuple(inputs), outputs, context.defined_sizes, tuple(context.requirements))
    return Imported(graph, list(map(node_name, proto.graph.node)), known)


def needed_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Those that the outputs depend on, in an order in which they can run."""
    nodes = list(graph.node)
    producers = {name: at for at, node in enumerate(nodes) for name in node.output if name}

    def sources(names: Any) -> Iterator[int]:
        return (producers[name] for name in names if name in producers)

    roots = sources(info.name for info in graph.output)
    return [nodes[at] for at in topological(roots, lambda at: sources(nodes[at].input))]


def _find_entries(proto: onnx.ModelProto, nodes: list[onnx.NodeProto]) -> list[Entry]:
    version = opset_of(proto)
    if 0 < version < _OLDEST_OPSET:
        raise UnsupportedError(
            f"The model uses operator set {version}, and kilnc reads {_OLDEST_OPSET} and later. "
            "Convert it with onnx.version_converter."
        )
    entries: list[Entry] = []
    missing: dict[str, list[str]] = {}
    for node in nodes:
        standard = node.domain in ("", "ai.onnx")
        if standard and (entry := find_entry(node.op_type, version)):
            entries.append(entry)
        else:
            name = node.op_type if standard else f"{node.domain}.{node.op_type}"
            missing.setdefault(name, []).append(node_name(node))
    if missing:
        lines = (
            f"\n  {name}: node {users[0]!r}" + (f" and {len(users) - 1} more" if users[1:] else "")
            for name, users in sorted(missing.items())
        )
        raise UnsupportedError(
            "The model uses operators that kilnc cannot compile:" + "".join(lines)
        )
    return entries


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return tuple(value) if isinstance(value, list) else value


def _translate(
    node: onnx.NodeProto, entry: Entry, arguments: list[Node | None], context: Context
) -> list[Node]:
    context.node_name = name = node_name(node)
    where = f"Node {name!r} ({node.op_type})"
    wanted = max((at + 1 for at, output in enumerate(node.output) if output), default=0)
    extras = {"context": context, "outputs": len(node.output)}
    sizes_before = len(context.defined_sizes)
    try:
        attributes = {attribute.name: _attribute(attribute) for attribute in node.attribute}
        if unknown := sorted(set(attributes) - (entry.keywords - set(extras))):
            raise UnsupportedError(f"The attribute {unknown[0]!r} is not supported.")
        attributes |= {key: value for key, value in extras.items() if key in entry.keywords}
        translated = entry.translate(*arguments, **attributes)
        results = [translated] if isinstance(translated, Node) else list(translated)
        if len(results) < wanted:
            raise UnsupportedError(f"Its output {node.output[wanted - 1]!r} is not supported.")
        _adopt([*results, *list(context.defined_sizes.values())[sizes_before:]], context)
    except UnsupportedError as error:
        raise UnsupportedError(f"{where}: {error}") from None
    except KilnError as error:
        raise ModelError(f"{where}: {error}") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        types = ", ".join(f"{x.dtype}{list(x.shape)}" if x else "nothing" for x in arguments)
        raise ModelError(f"{where} is not valid for its attributes and inputs, {types}.") from error
    return results


def _adopt(results: list[Node], context: Context) -> None:
    """Name the nodes that a translation made after their origin, and note what they require."""

    def is_new(node: Node) -> bool:
        return isinstance(node, Operation) and not node.origins

    for node in list(topological(results, lambda node: node.inputs if is_new(node) else ())):
        if isinstance(node, Operation) and is_new(node):
            node.origins = (context.node_name,)
            for requirement in node.instance.requirements:
                context.require(requirement)
