"""Applying a quantizer's plan. The result is standard QDQ ONNX, and tensors keep their names.

x ─▶ MatMul ─▶ y    becomes    x ─▶ Mul (smoothing) ─▶ Quantize ─▶ Dequantize ─▶ MatMul ─▶ y
w ─────┘                                           int8 weights ─▶ Dequantize ─────┘
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from copy import deepcopy

import numpy as np
import onnx

from kilnc.base.dtypes import Array
from kilnc.compiler.onnx.protos import attributes_of
from kilnc.compression.graph.builder import ModelBuilder
from kilnc.compression.graph.layers import Layer
from kilnc.compression.graph.network import Network
from kilnc.compression.quantize.folding import Fold, find_folds
from kilnc.compression.storage.plans import MIN_SCALE, Grid, NodePlan, QuantizerPlan


def quantize_model(network: Network, plan: QuantizerPlan) -> onnx.ModelProto:
    folds = find_folds(network, plan)
    builder, folded = _QdqBuilder(network, folds), {fold.normalization for fold in folds.values()}
    for name, node in deepcopy(network.nodes).items():
        if name in folded:
            continue
        for position, tensor in enumerate(
            [folds[name].result] if name in folds else list(node.output)
        ):
            if tensor in plan.outputs or tensor in builder.equalized:
                suffix = "float" if tensor in plan.outputs else "equalized"
                builder.renamed[tensor] = builder.unique_name(f"{tensor}.{suffix}")
            node.output[position] = builder.renamed.get(tensor, tensor)
        if node.output != network.nodes[name].output:
            node.name = name  # An unnamed node goes by its first output, which has changed.
        builder.quantize_node(name, node, plan.nodes.get(name, NodePlan()), may_fold_bias=True)
    for tensor, grid in plan.outputs.items():
        builder.qdq(builder.renamed.get(tensor, tensor), grid, tensor)
    return builder.model()


def switchable_model(network: Network, plan: QuantizerPlan) -> tuple[ModelBuilder, str]:
    """A model with each planned node both in float and quantized, and the name of its switches.

    The switches are an input with a boolean for each node of the plan. True selects quantized.
    """
    builder = _QdqBuilder(network, {})
    switches = builder.switches(len(plan.nodes))
    indices = {name: index for index, name in enumerate(plan.nodes)}
    for name, original in network.nodes.items():
        if name not in plan.nodes:
            builder.nodes.append(original)
            continue
        entries = plan.nodes[name], NodePlan()
        results = [[x and builder.unique_name(x) for x in original.output] for _ in entries]
        for outputs, entry in zip(results, entries, strict=True):
            node = deepcopy(original)
            node.name, node.output[:] = builder.unique_name(name), outputs
            builder.quantize_node(name, node, entry, may_fold_bias=False)
        switch = builder.switch(switches, indices[name])
        for tensor, *options in zip(original.output, *results, strict=True):
            if tensor:
                builder.add_node("Where", [switch, *options], tensor)
    return builder, switches


def _quantize_weights(weights: Array, layer: Layer, grid: Grid) -> tuple[Array, Array]:
    """The integers, and the rounding error: the weights minus their dequantized values."""
    shape = [-1 if axis == layer.output_axis else 1 for axis in range(weights.ndim)]
    scale, zero_point = (values.reshape(shape) for values in grid.parameters())
    with np.errstate(over="ignore"):
        integers = np.clip(np.rint(weights / scale) + zero_point, *grid.limits)
    return integers.astype(grid.type), weights - (integers - zero_point) * scale


def _times(integers: Array, scale: Array, gain: Array) -> tuple[Array, Array]:
    """Multiplies a Conv's symmetric weights by `gain`. Scales stay positive."""
    signs = np.sign(gain) * (abs(gain) * scale >= MIN_SCALE)
    signed = integers * signs.reshape(-1, *[1] * (integers.ndim - 1))
    scale = np.where(signs, abs(gain) * scale, scale).astype(np.float32)
    return signed.clip(max=np.iinfo(integers.dtype).max).astype(integers.dtype), scale


class _QdqBuilder(ModelBuilder):
    def __init__(self, network: Network, folds: Mapping[str, Fold]) -> None:
        super().__init__(network)
        self._folds, self.equalized = folds, {x for fold in folds.values() for x in fold.equalized}
        self.renamed: dict[str, str] = {}  # Equalized tensors, and outputs before their rounding.
        self._biases: dict[str, tuple[str, str]] = {}  # By Add node: its old and corrected bias.
        self._cache: dict[Hashable, str] = {}  # Consumers that quantize a tensor alike share nodes.

    def quantize_node(
        self, name: str, node: onnx.NodeProto, entry: NodePlan, may_fold_bias: bool
    ) -> None:
        layer = self.network.layers.get(name)
        old_bias, new_bias = self._biases.get(name, (None, ""))
        for position, tensor in enumerate(list(node.input)):
            operand = new_bias if tensor == old_bias else self.renamed.get(tensor, tensor)
            if layer and position == 0 and entry.smoothing and tensor not in self.equalized:
                operand = self._smoothed(operand, layer, entry.smoothing)
            if tensor in entry.tensors and self.network.is_activation(tensor):
                operand = self.qdq(operand, entry.tensors[tensor])
            node.input[position] = operand
        if layer and not layer.activation and layer.weights in entry.tensors:
            self._embedding(node, layer, entry.tensors[layer.weights])
            return
        self.nodes.append(node)
        if layer and layer.activation:
            shift, scale = self._weights(node, layer, entry, self._folds.get(name))
            grid = entry.tensors.get(layer.activation)
            step = (
                None if scale is None or not grid or grid.dynamic else scale * grid.parameters()[0]
            )
            self._bias(name, node, shift, step, may_fold_bias)

    def _smoothed(self, tensor: str, layer: Layer, factors: list[float]) -> str:
        if (key := (tensor, layer.channel_axis, *factors)) not in self._cache:
            inverse = self.network.along_channels(layer, 1 / np.array(factors, np.float32))
            inputs = tensor, self.constant(f"{tensor}.smoothing", inverse)
            self._cache[key] = self.compute("Mul", inputs, f"{tensor}.smoothed")
        return self._cache[key]

    def qdq(self, tensor: str, grid: Grid, result: str | None = None) -> str:
        """Quantizes and dequantizes an activation."""
        if (key := (tensor, grid)) not in self._cache or result:
            integers = self.unique_name(f"{tensor}.quantized")
            if grid.dynamic:
                parameters = [self.unique_name(f"{tensor}.{x}") for x in ("scale", "zero_point")]
                self.add_node("DynamicQuantizeLinear", [tensor], integers, *parameters)
            else:
                parameters = self._parameters(tensor, grid)
                source = self._clipped(tensor, grid) if grid.bits < 8 else tensor
                self.add_node("QuantizeLinear", [source, *parameters], integers)
            result = result or self.unique_name(f"{tensor}.dequantized")
            self._cache[key] = self.add_node("DequantizeLinear", [integers, *parameters], result)
        return self._cache[key]

    def _parameters(self, tensor: str, grid: Grid) -> list[str]:
        names = f"{tensor}.scale", f"{tensor}.zero_point"
        return list(map(self.constant, names, grid.parameters()))

    def _clipped(self, tensor: str, grid: Grid) -> str:
        scale, zero_point = grid.parameters()
        ends = (np.float32(limit - int(zero_point)) * scale for limit in grid.limits)
        bounds = (self.constant(f"{tensor}.bound", end) for end in ends)
        return self.compute("Clip", [tensor, *bounds], f"{tensor}.clipped")

    def _weights(
        self, node: onnx.NodeProto, layer: Layer, entry: NodePlan, fold: Fold | None
    ) -> tuple[Array | None, Array | None]:
        """Replaces the weights. Returns each output's mean error, if planned, and its scale."""
        name, grid, factors = layer.weights, entry.tensors.get(layer.weights), entry.smoothing
        if not grid and not factors:
            return None, None
        weights = self.network.value(name)
        weights = layer.scale_inputs(weights, factors) if factors else weights
        if not grid:
            node.input[1] = self.constant(f"{name}.smoothed", weights)
            return None, None
        (integers, error), (scale, zero) = (
            _quantize_weights(weights, layer, grid),
            grid.parameters(),
        )
        if fold:
            integers, scale = _times(integers, scale, fold.gain)
        key = name, layer.output_axis, repr(grid), repr(factors), id(fold)
        if key not in self._cache:
            self._cache[key] = self._dequantized(name, integers, scale, zero, layer.output_axis)
        node.input[1] = self._cache[key]
        if entry.input_means is None:
            return None, scale
        at_mean = layer.scale_inputs(error, np.divide(entry.input_means, factors or 1))
        return np.ravel(layer.grouped(at_mean).sum((2, 3))), scale

    def _dequantized(self, name: str, integers: Array, scale: Array, zero: Array, axis: int) -> str:
        parts = {"quantized": integers, "scale": scale, "zero_point": zero}
        inputs = [self.constant(f"{name}.{part}", values) for part, values in parts.items()]
        return self.compute("DequantizeLinear", inputs, f"{name}.dequantized", axis=axis)

    def _stored_bias(self, name: str, bias: Array, step: Array | None, channels: int) -> str:
        """In whole steps of the integer sums if it fits, as ONNX Runtime's kernels need it."""
        if step is not None and bias.shape == (channels,) and (abs(bias) < step * 2**30).all():
            integers = np.rint(bias / step).astype(np.int32)
            return self._dequantized(name, integers, step, np.zeros_like(step, np.int32), 0)
        return self.constant(name, bias.astype(np.float32))

    def _bias(
        self,
        name: str,
        node: onnx.NodeProto,
        shift: Array | None,
        step: Array | None,
        may_fold: bool,
    ) -> None:
        """Adds `shift` to the node's bias, or to the bias Add after it, or else in a new Add."""
        network, attributes, fold = self.network, attributes_of(node), self._folds.get(name)
        alpha, bias = np.float32(attributes.get("alpha", 1)), next(iter(node.input[2:]), "")
        is_own = node.op_type != "MatMul" and (not bias or network.is_parameter(bias))
        if shift is None and not (is_own and (fold or (bias and step is not None))):
            return
        channels = network.layers[name].output_channels
        shift = np.zeros(channels, np.float32) if shift is None else shift * alpha
        if is_own:
            old = network.value(bias) * np.float32(attributes.get("beta", 1)) if bias else 0
            new = (old + shift) * fold.gain + fold.shift if fold else old + shift
            step = step if alpha == 1 else None
            node.input[2:] = [self._stored_bias(f"{bias or name}.corrected", new, step, channels)]
            for attribute in node.attribute:
                if attribute.name == "beta":
                    attribute.f = 1
        elif may_fold and (found := network.bias_add(name)):
            add, bias = found
            # With a bias of rank 1, ONNX Runtime would make a float Gemm of the two nodes.
            rank = network.tensors[network.nodes[name].output[0]].rank
            corrected = np.array(network.value(bias) + shift, ndmin=rank)
            self._biases[add] = bias, self.constant(f"{bias}.corrected", corrected)
        else:
            result, rank = node.output[0], network.tensors[network.nodes[name].output[0]].rank
            node.output[0] = self.unique_name(f"{result}.uncorrected")
            shift = shift.reshape(-1, *[1] * (rank - 2) * (node.op_type == "Conv"))
            correction = self.constant(f"{name}.correction", shift)
            self.add_node("Add", [node.output[0], correction], result)

    def _embedding(self, node: onnx.NodeProto, layer: Layer, grid: Grid) -> None:
        """Gathers first, or other runtimes would dequantize the whole table on each call."""
        name, (_, indices), (result,) = layer.weights, node.input, node.output
        integers, _ = _quantize_weights(self.network.value(name), layer, grid)

        def gathered(values: Array, part: str) -> str:
            if (key := (name, repr(grid), part)) not in self._cache:
                self._cache[key] = self.constant(f"{name}.{part}", values)
            rows = self._cache[key]
            if values.ndim:
                rows = self.compute("Gather", [rows, indices], f"{result}.{part}")
            if values.dtype == np.float32:
                return rows
            return self.compute("Cast", [rows], rows, to=onnx.TensorProto.FLOAT)

        scale, zero_point = (x[:, None] if x.ndim else x for x in grid.parameters())
        steps = gathered(integers, "quantized")
        if zero_point.any():
            steps = self.compute("Sub", [steps, gathered(zero_point, "zero_point")], steps)
        self.add_node("Mul", [steps, gathered(scale, "scale")], result)
        self.nodes[-1].name = node.name or self.nodes[-1].name
