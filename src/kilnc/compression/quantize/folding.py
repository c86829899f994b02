"""Per-channel steps that fold into the quantized Conv before them, leaving integers end to end.

    Conv ─▶ BatchNormalization ─▶ Relu ─▶ Mul (smoothing) ─▶ Quantize    becomes
    Conv ─▶ Relu ─▶ Quantize

Folding the smoothing is cross-layer equalization: a positive factor commutes with Relu.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from kilnc.base.dtypes import Array
from kilnc.compiler.onnx.protos import attributes_of
from kilnc.compression.graph.network import Network
from kilnc.compression.storage.plans import QuantizerPlan

_HOMOGENEOUS = ("Identity", "LeakyRelu", "MaxPool", "Relu")


@dataclass(frozen=True)
class Fold:
    gain: Array  # The Conv's result is to be multiplied by this, and then shifted.
    shift: Array
    result: str  # The tensor that the Conv then produces.
    normalization: str = ""  # The node that is folded away, if any.
    equalized: tuple[str, ...] = ()  # The tensors that are then smoothed already.


def find_folds(network: Network, plan: QuantizerPlan) -> dict[str, Fold]:
    folds = {}
    for name, entry in plan.nodes.items():
        node, layer = network.nodes[name], network.layers.get(name)
        grid = entry.tensors.get(layer.weights) if layer and node.op_type == "Conv" else None
        is_signed = grid and grid.type == "int8" and not np.any(grid.zero_point)
        is_symmetric = grid and is_signed and isinstance(grid.scale, list)
        if layer and is_symmetric and all(map(network.is_parameter, filter(None, node.input[2:]))):
            fold = Fold(np.ones(layer.output_channels), np.zeros(1), node.output[0])
            fold = _equalized(network, plan, _normalized(network, plan, fold))
            if fold.normalization or fold.equalized:
                folds[name] = fold
    return folds


def _next_node(network: Network, plan: QuantizerPlan, tensor: str, *op_types: str) -> str:
    """The tensor's only consumer, if it is in float, has one result and is of one of the types."""
    name, *others = network.consumers[tensor] or [""]
    if not name or others or name in plan.nodes or tensor in network.outputs:
        return ""
    node = network.nodes[name]
    return name if node.op_type in op_types and len(node.output) == 1 else ""


def _normalized(network: Network, plan: QuantizerPlan, fold: Fold) -> Fold:
    name = _next_node(network, plan, fold.result, "BatchNormalization")
    if not name or not all(map(network.is_parameter, (node := network.nodes[name]).input[1:])):
        return fold
    scale, bias, mean, variance = (network.value(x).astype(np.float64) for x in node.input[1:])
    with np.errstate(all="ignore"):
        gain = scale / np.sqrt(variance + attributes_of(node).get("epsilon", 1e-5))
    is_usable = np.isfinite(gain).all() and node.output[0] not in plan.outputs
    return Fold(gain, bias - mean * gain, node.output[0], name) if is_usable else fold


def _equalized(network: Network, plan: QuantizerPlan, fold: Fold) -> Fold:
    path = [fold.result]
    while name := _next_node(network, plan, path[-1], *_HOMOGENEOUS):
        path.append(network.nodes[name].output[0])
    readers = network.consumers[path[-1]]
    are_convs = all(x in plan.nodes and network.nodes[x].op_type == "Conv" for x in readers)
    if not (readers and are_convs) or path[-1] in network.outputs:
        return fold
    factors, *others = (plan.nodes[name].smoothing for name in readers)
    if not factors or any(other != factors for other in others):
        return fold
    gain, shift = fold.gain / factors, fold.shift / factors
    return replace(fold, gain=gain, shift=shift, equalized=tuple(path))
