"""What a layer gains from int8 on a target: faster products, less the cost of converting."""

from __future__ import annotations

from collections.abc import Sequence

from kilnc.base import dtypes
from kilnc.base.target import Target
from kilnc.compression.graph.network import Network

# Measured on whole layers, and rounded.
_BYTE_SPEED, _INT7_SPEED = 3.5, 2.0  # Of the products, over float32's.
_MIN_CHANNELS = 8  # In a group. A dot instruction sums over them, so a depthwise layer idles it.
_CONVERSION_CYCLES = 3  # For each vector that is read or written.
_LAUNCH_CYCLES = 4000  # Quantizing the input may take a kernel of its own.
_MIN_PRODUCTS = 1 << 22  # A smaller model takes microseconds either way, so only its size counts.


def needs_7_bits(targets: Sequence[Target]) -> bool:
    """Without VNNI, x86 adds pairs of products in 16 bits, which 8-bit weights overflow.

    kilnc then takes slower instructions, and ONNX Runtime gives wrong sums.
    """
    return any(target.dots_on([dtypes.int7]) for target in targets)


def gainless_layers(network: Network, targets: Sequence[Target]) -> list[str]:
    layers = [name for name, layer in network.layers.items() if layer.activation]
    if sum(network.products(name) for name in layers) < _MIN_PRODUCTS:
        return []
    return [name for name in layers if cycles_saved(network, name, targets) <= 0]


def cycles_saved(network: Network, name: str, targets: Sequence[Target]) -> float:
    """In one call, on the target that gains least."""
    layer, result = network.layers[name], network.nodes[name].output[0]
    moved = network.elements(layer.activation) + network.elements(result)
    has_depth = layer.input_channels >= _MIN_CHANNELS * layer.groups

    def saved(target: Target) -> float:
        speed = _BYTE_SPEED if target.byte_dot else _INT7_SPEED if needs_7_bits([target]) else 0.5
        computing = network.products(name) / (target.lanes * target.core.fma_ports)
        loading = network.elements(layer.weights) / target.core.level3_bandwidth
        converting = _CONVERSION_CYCLES * moved / target.lanes + _LAUNCH_CYCLES
        in_int8 = max(computing / (speed if has_depth else min(speed, 1)), loading) + converting
        return max(computing, 4 * loading) - in_int8

    return min(map(saved, targets))
