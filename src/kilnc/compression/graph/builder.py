"""`ModelBuilder`: writes a new ONNX model from a network's nodes, edited copies and new nodes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from kilnc.base.dtypes import Array
from kilnc.compiler.onnx.protos import live_nodes, reads, required_inputs
from kilnc.compression.graph.network import Network


class ModelBuilder:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._constants: dict[str, Array] = {}
        nodes = network.source.proto.graph.node
        self._taken = {*network.tensors, *(x for node in nodes for x in (node.name, *node.output))}

    def unique_name(self, stem: str) -> str:
        candidates = (f"{stem}{number or ''}" for number in range(len(self._taken) + 1))
        self._taken.add(chosen := next(name for name in candidates if name not in self._taken))
        return chosen

    def constant(self, stem: str, value: Any) -> str:
        self._constants[name := self.unique_name(stem)] = np.asarray(value)
        return name

    def switch(self, switches: str, index: int | Array) -> str:
        """Reads one of the `switches`, or an array of them."""
        position = self.constant("index", np.asarray(index, np.int64))
        return self.compute("Gather", [switches, position], "switch")

    def switches(self, count: int) -> str:
        """Adds an input of `count` booleans, so that one compiled model can try many edits."""
        name = self.unique_name("switches")
        self._inputs.append(helper.make_tensor_value_info(name, onnx.TensorProto.BOOL, [count]))
        return name

    def add_node(
        self, op_type: str, inputs: Iterable[str], *outputs: str, **attributes: Any
    ) -> str:
        """Adds a node whose outputs have exactly these names, and returns the first."""
        name = self.unique_name(f"{outputs[0]}.{op_type}")
        self.nodes.append(helper.make_node(op_type, list(inputs), outputs, name, **attributes))
        return outputs[0]

    def compute(self, op_type: str, inputs: Iterable[str], stem: str, **attributes: Any) -> str:
        """Adds a node, and returns its output, which is given a unique name."""
        return self.add_node(op_type, inputs, self.unique_name(stem), **attributes)

    def model(self) -> onnx.ModelProto:
        """The model, without dead nodes or unused weights, and with no external data."""
        source = self.network.source
        old, model = source.proto.graph, _with_empty_graph(source.proto)
        graph = model.graph
        graph.output.extend(old.output)
        graph.node.extend(live_nodes(onnx.GraphProto(node=self.nodes, output=old.output)))
        used = {name for node in graph.node for name in reads(node)} | set(source.outputs)
        inputs = {info.name for info in required_inputs(source.proto)}
        if source.proto.ir_version >= 4:  # Earlier versions had to list every weight as an input.
            inputs |= used
        graph.input.extend([*(info for info in old.input if info.name in inputs), *self._inputs])
        arrays = {x.name: source.constant(x).read() for x in old.initializer if x.name in used}
        arrays |= {name: array for name, array in self._constants.items() if name in used}
        for name, array in arrays.items():
            graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
        for tensor in (attribute.t for node in graph.node for attribute in node.attribute):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                tensor.CopyFrom(numpy_helper.from_array(source.constant(tensor).read()))
        return model


def _with_empty_graph(proto: onnx.ModelProto) -> onnx.ModelProto:
    return onnx.ModelProto(
        ir_version=max(proto.ir_version, 7),
        opset_import=proto.opset_import,
        producer_name=proto.producer_name,
        producer_version=proto.producer_version,
        domain=proto.domain,
        model_version=proto.model_version,
        doc_string=proto.doc_string,
        metadata_props=proto.metadata_props,
        graph=onnx.GraphProto(name=proto.graph.name, doc_string=proto.graph.doc_string),
    )
