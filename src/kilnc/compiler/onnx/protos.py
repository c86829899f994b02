"""Queries on ONNX's protocol buffers: names, opsets, attributes, liveness and metadata."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import onnx

from kilnc.base.traversal import topological
from kilnc.runtime.artifacts.manifest import Metadata

Opsets: TypeAlias = Mapping[str, int]  # Versions by domain. The standard domain is "".


def node_name(node: onnx.NodeProto) -> str:
    return node.name or next(filter(None, node.output), "")


def domain_of(owner: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if owner.domain == "ai.onnx" else owner.domain


def operator_name(node: onnx.NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if domain_of(node) else node.op_type


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(x): x.version for x in sorted(owner.opset_import, key=lambda x: x.version)}


def opset_of(proto: onnx.ModelProto) -> int:
    return opsets_of(proto).get("", 0)


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {x.name: _plain(onnx.helper.get_attribute_value(x)) for x in node.attribute}


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return tuple(map(_plain, value)) if isinstance(value, list) else value


def optional_inputs(proto: onnx.ModelProto) -> list[str]:
    """Inputs with a default value. Before IR version 4, every weight was listed as an input."""
    stored = {tensor.name for tensor in proto.graph.initializer}
    return [x.name for x in proto.graph.input if x.name in stored and proto.ir_version >= 4]


def required_inputs(proto: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    stored = {tensor.name for tensor in proto.graph.initializer}
    return [info for info in proto.graph.input if info.name not in stored]


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [x.g for x in node.attribute if x.type == onnx.AttributeProto.GRAPH]


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """`nodes`, and recursively the nodes of their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def all_graphs(proto: onnx.ModelProto) -> list[onnx.GraphProto]:
    return [proto.graph, *(x for node in all_nodes(proto.graph.node) for x in subgraphs(node))]


def all_tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every stored tensor: weights and attributes, in subgraphs too. A sparse one gives two."""
    graphs = all_graphs(proto)
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    for graph in graphs:
        yield from graph.initializer
    for attribute in (x for graph in graphs for node in graph.node for x in node.attribute):
        if attribute.type == attribute.TENSOR:
            yield attribute.t
        elif attribute.type == attribute.SPARSE_TENSOR:
            sparse.append(attribute.sparse_tensor)
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)


def reads(node: onnx.NodeProto) -> list[str]:
    """The node's inputs, and the outer values that its subgraphs capture."""
    names = list(node.input)
    for graph in subgraphs(node):
        local = {x.name for x in graph.input} | {x.name for x in graph.initializer}
        local.update(name for inner in graph.node for name in inner.output)
        used = [*(x for inner in graph.node for x in reads(inner)), *(x.name for x in graph.output)]
        names += [name for name in used if name not in local]
    return list(dict.fromkeys(filter(None, names)))


def live_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes that the outputs depend on, in topological order."""
    nodes = list(graph.node)
    producers = {name: at for at, node in enumerate(nodes) for name in node.output if name}

    def sources(names: Iterable[str]) -> Iterator[int]:
        return (producers[name] for name in names if name in producers)

    roots = sources(info.name for info in graph.output)
    return [nodes[at] for at in topological(roots, lambda at: sources(reads(nodes[at])))]


def is_typed(kind: onnx.TypeProto) -> bool:
    """Whether the type is known: a tensor with an element type, or anything but a tensor."""
    return bool(kind.tensor_type.elem_type or kind.WhichOneof("value") not in (None, "tensor_type"))


def metadata_of(proto: onnx.ModelProto) -> Metadata:
    graph, optional = proto.graph, set(optional_inputs(proto))
    return Metadata(
        producer_name=_plain(proto.producer_name),
        graph_name=_plain(graph.name),
        domain=_plain(proto.domain),
        description=_plain(proto.doc_string),
        graph_description=_plain(graph.doc_string),
        version=proto.model_version if proto.HasField("model_version") else (1 << 63) - 1,
        custom_metadata_map={_plain(x.key): _plain(x.value) for x in proto.metadata_props},
        output_names=[info.name for info in graph.output],
        defaults={
            x.name: (x.data_type, [*x.dims]) for x in graph.initializer if x.name in optional
        },
        declared_shapes={
            info.name: [
                dim.dim_value
                if dim.HasField("dim_value") and dim.dim_value >= 0
                else dim.dim_param or None
                for dim in info.type.tensor_type.shape.dim
            ]
            for info in (*graph.output, *required_inputs(proto))
            if info.type.tensor_type.HasField("shape")
        },
    )
