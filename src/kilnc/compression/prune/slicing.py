"""Writing a model without its pruned channels. Activations keep their names."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from copy import deepcopy
from typing import TypeAlias

import numpy as np
import onnx

from kilnc.base.dtypes import Array
from kilnc.compiler.onnx import protos
from kilnc.compression.graph.builder import ModelBuilder
from kilnc.compression.graph.network import Network

KeepMask: TypeAlias = Callable[[Array], Array]  # From channel ids to whether each is kept.


class Slicer(ModelBuilder):
    def __init__(self, network: Network, keep_mask: KeepMask) -> None:
        super().__init__(network)
        self.keep_mask = keep_mask
        self._origins: dict[str, str] = {}  # The tensor that each new constant replaces.

    def count(self, channels: Array) -> int:
        return int(self.keep_mask(channels).sum())

    def value(self, tensor: str) -> Array:
        return self._constants[tensor] if tensor in self._constants else self.network.value(tensor)

    def assign(self, node: onnx.NodeProto, position: int, value: Array) -> None:
        """Gives the node a private constant, since other nodes may consume the old one."""
        if (name := node.input[position]) in self._constants:
            self._constants[name] = value
        else:
            node.input[position] = self.constant(f"{name or node.output[0]}.pruned", value)
            self._origins[node.input[position]] = name

    def restore_names(self) -> None:
        """A sliced weight takes the original's name if it is free, since strategies may use it."""
        graph = self.network.source.proto.graph
        free = {x.name for x in graph.initializer} - {x.name for x in (*graph.input, *graph.output)}
        free -= {name for node in self.nodes for name in protos.reads(node)}
        for node in self.nodes:
            for position, name in enumerate(node.input):
                if (old := self._origins.get(name, "")) in free:
                    free.remove(old)
                    node.input[position], self._constants[old] = old, self._constants.pop(name)

    def slice(self, node: onnx.NodeProto, position: int, axis: int, channels: Array) -> None:
        whole = self.value(node.input[position])
        self.assign(node, position, whole.compress(self.keep_mask(channels), axis))

    def drop_attribute(self, node: onnx.NodeProto, name: str) -> None:
        for attribute in [attribute for attribute in node.attribute if attribute.name == name]:
            node.attribute.remove(attribute)

    def recount(self, node: onnx.NodeProto, attribute: str, channels: Array) -> None:
        self.drop_attribute(node, attribute)
        node.attribute.append(onnx.helper.make_attribute(attribute, self.count(channels)))

    def rescale(self, node: onnx.NodeProto, position: int, at: int, channels: Array) -> None:
        """Shrinks one element of a list of sizes in proportion to the channels."""
        sizes, ratio = node.input[position], (self.count(channels), len(channels))
        if self.network.tensors[sizes].is_constant:
            shrunk = self.value(sizes).copy()
            shrunk[at] = shrunk[at] * ratio[0] // ratio[1]
            self.assign(node, position, shrunk)
        else:
            node.input[position] = self.unique_name(f"{sizes}.pruned")
            self._scale(sizes, node.input[position], sizes, at, ratio)

    def restore_shape(self, node: onnx.NodeProto, at: int, channels: Array) -> None:
        """Makes a `Shape` node give the unpruned shape, so that its consumers need no change."""
        (result,) = node.output
        node.output[0] = self.unique_name(f"{result}.pruned")
        self._scale(node.output[0], result, result, at, (len(channels), self.count(channels)))

    def _scale(self, source: str, result: str, like: str, at: int, ratio: tuple[int, int]) -> None:
        is_scaled = np.arange(len(self.network.tensors[like].elements or ())) == at
        above, below = (self.constant(f"{result}.ratio", np.where(is_scaled, x, 1)) for x in ratio)
        self.add_node("Div", [self.compute("Mul", [source, above], result), below], result)


Edit: TypeAlias = Callable[[Slicer, onnx.NodeProto], None]


def slice_model(
    network: Network,
    edits: dict[str, list[tuple[Array, Edit]]],
    keep_mask: KeepMask,
    shortcuts: Mapping[str, str],
    refitted: Container[str],
) -> onnx.ModelProto:
    """Applies each edit that depends on a pruned channel.

    Each Add in `shortcuts` passes on only that operand. `refitted` layers get their own weights.
    """
    slicer = Slicer(network, keep_mask)
    for name, node in deepcopy(network.nodes).items():
        for channels, edit in edits.get(name, ()):
            if not keep_mask(channels).all():
                edit(slicer, node)
        if name in shortcuts:
            node.op_type, node.input[:] = "Identity", [shortcuts[name]]
        if name in refitted:
            slicer.assign(node, 1, slicer.value(node.input[1]))
        slicer.nodes.append(node)
    slicer.restore_names()
    return slicer.model()
