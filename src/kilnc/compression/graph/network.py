"""`Network`: a `SourceModel` with the importer's types and constant values, and its layers."""

from __future__ import annotations

from functools import cached_property

import numpy as np
import onnx
import xxhash

from kilnc.base import dims, dtypes
from kilnc.base.dtypes import Array
from kilnc.base.errors import ModelError, UnsupportedError
from kilnc.compiler.graph import Constant
from kilnc.compiler.graph.bufferize.constants import ConstantEvaluator
from kilnc.compiler.kernel import compiling
from kilnc.compiler.onnx import NeedsValues, SourceModel, import_model
from kilnc.compiler.onnx.inputs import Shapes
from kilnc.compiler.onnx.protos import attributes_of
from kilnc.compression.config.rules import EXIT, NodeRef
from kilnc.compression.graph.layers import Layer
from kilnc.partition.specialization import needs_values_message

_MIN_EMBEDDING_ROWS = 1024  # A smaller table would save too little to be worth any error.
_FINAL = ("Identity", "Reshape", "Sigmoid", "Softmax", "Squeeze", "Transpose")
_MAX_MAGNITUDE = 1e15  # Sums of squares stay within float32.
IMMODERATE = f"infinity or NaN, or values beyond {_MAX_MAGNITUDE:g}"


def is_moderate(values: Array) -> bool:
    return bool(-_MAX_MAGNITUDE <= values.min(initial=0) <= values.max(initial=0) <= _MAX_MAGNITUDE)


class Network:
    def __init__(
        self,
        source: SourceModel,
        threads: int,
        shapes: Shapes | None = None,
        original: SourceModel | None = None,
    ) -> None:
        """`original` is the model before its operator set was upgraded, for the fingerprint."""
        self.source, self.threads, self._original = source, threads, original or source
        self._evaluator = ConstantEvaluator(threads)
        try:
            with compiling():
                self.tensors = import_model(source, shapes or {}, self._evaluator).tensors
        except NeedsValues as needed:
            raise UnsupportedError(needs_values_message(needed.names)) from None
        self.nodes, self.outputs = source.nodes, source.outputs
        self.producers, self.consumers = source.producers, source.consumers
        self.layers = {name: layer for name, x in self.nodes.items() if (layer := self._layer(x))}

    def node_ref(self, name: str) -> NodeRef:
        return NodeRef(name, self.nodes[name].op_type)

    def producer_ref(self, tensor: str) -> NodeRef | None:
        return self.node_ref(self.producers[tensor]) if tensor in self.producers else None

    @property
    def names(self) -> dict[str, list[str]]:
        """The names that each selector of a strategy can use."""
        return {
            "tensor_names": list(self.tensors),
            "op_names": [*self.nodes, EXIT.name],
            "op_types": [node.op_type for node in self.nodes.values()],
        }

    def is_activation(self, tensor: str) -> bool:
        node = self.tensors.get(tensor)
        return node is not None and node.dtype is dtypes.float32 and not node.is_constant

    def is_parameter(self, tensor: str) -> bool:
        node = self.tensors.get(tensor)
        return node is not None and node.dtype is dtypes.float32 and node.is_constant

    def value(self, tensor: str) -> Array:
        node = self.tensors[tensor]
        if isinstance(node, Constant):
            return np.asarray(node.read())
        with compiling():
            return self._evaluator.value(node)

    def finite_weights(self, layer: Layer) -> Array:
        if not is_moderate(weights := self.value(layer.weights)):
            raise ModelError(
                f"The weights {layer.weights!r} have {IMMODERATE}. Have a strategy skip them."
            )
        return weights

    def elements(self, tensor: str) -> int:
        """With typical values for dynamic dimensions."""
        return dims.typical(dims.product(self.tensors[tensor].shape))

    def products(self, name: str) -> int:
        """A layer's multiplications in one call."""
        layer = self.layers[name]
        depth = self.elements(layer.weights) // layer.output_channels
        return self.elements(self.nodes[name].output[0]) * depth

    def logits(self, output: str) -> str:
        """An output before any softmax or sigmoid, whose saturation would hide its errors."""
        tensor = output
        while (node := self.nodes.get(self.producers.get(tensor, ""))) and node.op_type in _FINAL:
            if node.op_type in ("Sigmoid", "Softmax") and self.is_activation(node.input[0]):
                return node.input[0]
            tensor = node.input[0]
        return output

    def along_channels(self, layer: Layer, values: Array) -> Array:
        """Reshapes a value for each input channel, to broadcast against the layer's activation."""
        rank = self.tensors[layer.activation].rank
        return values.reshape(-1, *[1] * (rank - 1 - layer.channel_axis % rank))

    def bias_add(self, name: str) -> tuple[str, str] | None:
        """If a MatMul layer's only consumer adds a bias to it: that Add node, and the bias."""
        (result,), channels = self.nodes[name].output, self.layers[name].output_channels
        consumers = self.consumers[result]
        if self.nodes[name].op_type != "MatMul" or len(consumers) != 1 or result in self.outputs:
            return None
        add = self.nodes[consumers[0]]
        for bias in filter(self.is_parameter, add.input if add.op_type == "Add" else ()):
            shape = self.tensors[bias].shape
            if shape[-1:] == (channels,) and dims.product(shape) == channels:
                return consumers[0], bias
        return None

    def _layer(self, node: onnx.NodeProto) -> Layer | None:
        if node.op_type not in ("Conv", "Gemm", "MatMul", "Gather"):
            return None
        (first, second, *_), attributes = node.input, attributes_of(node)
        weights, operand = (first, second) if node.op_type == "Gather" else (second, first)
        if not self.is_parameter(weights):
            return None
        shape = tuple(map(dims.typical, self.tensors[weights].shape))
        if node.op_type == "Gather":
            is_large = len(shape) == 2 and shape[0] >= _MIN_EMBEDDING_ROWS
            by_rows = attributes.get("axis", 0) in (0, -2) and not self.tensors[operand].is_constant
            return Layer(weights, shape, 0) if is_large and by_rows else None
        if not self.is_activation(operand) or 0 in shape:
            return None
        if node.op_type == "Conv":
            return Layer(weights, shape, 0, operand, 1, attributes.get("group", 1))
        output_axis = 0 if attributes.get("transB") else 1
        channel_axis = -2 if attributes.get("transA") else -1
        return (
            Layer(weights, shape, output_axis, operand, channel_axis) if len(shape) == 2 else None
        )

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the nodes and weights, the same whether weights are inline or external."""
        digest, proto = xxhash.xxh3_128(), self._original.proto
        for part in (*proto.opset_import, *proto.graph.node):
            digest.update(part.SerializeToString(deterministic=True))
        for tensor in sorted(proto.graph.initializer, key=lambda tensor: tensor.name):
            if tensor.name in self.tensors:
                digest.update(f"{tensor.name}{tuple(tensor.dims)}".encode())
                digest.update(self._original.constant(tensor).read().ravel().view(np.uint8).data)
        return digest.hexdigest()
