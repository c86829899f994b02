"""Weight packing: large constants are computed at compile time, by kernels like any other.

A weight's transposes, its folded batch norm and the reorder that packs it fuse into one kernel,
which writes straight into the model's weights.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from kilnc.base import dims
from kilnc.base.dtypes import Array
from kilnc.base.errors import InputError, ModelError
from kilnc.base.target import find_target
from kilnc.compiler.graph.fusion.grouping import fuse
from kilnc.compiler.graph.fusion.outlining import KernelCall, KernelLibrary
from kilnc.compiler.graph.layouts import BufferLayouts
from kilnc.compiler.graph.nodes import Constant, Graph, Node, Operation, ValueNumbers
from kilnc.compiler.kernel import Kernel
from kilnc.ir.layout import Layout, Tag, reorder
from kilnc.runtime import abi
from kilnc.runtime.abi import address_of
from kilnc.runtime.kernels.launcher import Launcher
from kilnc.runtime.native.memory import huge_pages


@dataclass
class ConstantEvaluator:
    threads: int
    loaded: dict[Kernel, Launcher] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.library = KernelLibrary(find_target("host", self.threads))

    def value(self, node: Node) -> Array:
        result = _empty(node)
        self.run(node, self.plan(node, Tag.plain(node.rank)), result)
        return result

    def plan(self, node: Node, tag: Tag) -> list[KernelCall]:
        """The calls that produce `node` in format `tag`; none if it is stored so."""
        if isinstance(node, Constant) and tag == Tag.plain(node.rank):
            return []
        graph = Graph((), {"": Operation(reorder, (node,), (("tag", tag),))})
        layouts = BufferLayouts()
        return self.library.calls(fuse(graph, layouts, constants=True), layouts)

    def run(self, node: Node, calls: list[KernelCall], out: Array) -> None:
        """Carry out a plan, into the contiguous buffer `out`."""
        if out.size == 0:
            return
        if isinstance(node, Constant) and not calls:
            np.copyto(out.reshape(-1), node.read().reshape(-1))
            return
        buffers: dict[Node, Array] = {calls[-1].result: out}

        def buffer(part: Node) -> Array:
            if part not in buffers:
                stored = part.read() if isinstance(part, Constant) else _empty(part)
                buffers[part] = np.require(stored, requirements=("C_CONTIGUOUS", "ALIGNED"))
            return buffers[part]

        for call in calls:
            if call.kernel not in self.loaded:
                self.loaded[call.kernel] = call.kernel.link()
            words = [*(address_of(buffer(part)) for part in call.arguments), *call.sizes]
            scratch = dims.typical(call.bound(call.kernel.resources.scratch_bytes(self.threads)))
            try:
                self.loaded[call.kernel].launch(np.array(words, np.uint64).tobytes(), scratch)
            except InputError as error:
                lookups = (part for part in call.operations if part.instance.lookups)
                names = " or ".join(repr(name) for part in lookups for name in part.origins)
                raise ModelError(f"Node {names}: {error}") from None


def _empty(node: Node) -> Array:
    try:
        return np.empty([dims.typical(extent) for extent in node.shape], node.dtype.numpy)
    except (MemoryError, ValueError):
        raise ModelError(f"A constant of shape {node.shape} does not fit in memory.") from None


Plans = Mapping[tuple[Node, Layout], list[KernelCall]]


def plan_weights(calls: Iterable[KernelCall], evaluator: ConstantEvaluator) -> Plans:
    """How to make each constant that `calls` read, in each layout, in the order of use."""
    uses = (use for call in calls for use in zip(call.arguments, call.layouts, strict=True))
    constants = dict.fromkeys(use for use in uses if use[0].is_constant)
    return {(node, layout): evaluator.plan(node, layout.tag) for node, layout in constants}


@dataclass
class WeightBlock:
    """Where the constants lie in the one block that holds them all."""

    offsets: dict[tuple[Node, Layout], int] = field(default_factory=dict)
    distinct: dict[tuple[int, Layout], Node] = field(default_factory=dict)  # By value number.
    bytes: int = 0


def place_weights(plans: Plans) -> WeightBlock:
    block = WeightBlock()
    numbers = ValueNumbers()  # Subgraphs that read one weight each have their own nodes.
    for node, layout in plans:
        first = block.distinct.setdefault((numbers.of(node), layout), node)
        block.offsets[node, layout] = block.offsets.get((first, layout), block.bytes)
        if first is node:
            block.bytes += dims.typical(dims.round_up(layout.bytes(node.dtype), abi.ALIGNMENT))
    return block


def pack_weights(plans: Plans, block: WeightBlock, evaluator: ConstantEvaluator) -> memoryview:
    weights = _allocate(block.bytes)
    for (_, layout), node in block.distinct.items():
        offset = block.offsets[node, layout]
        part = weights[offset : offset + dims.typical(layout.bytes(node.dtype))]
        evaluator.run(node, plans[node, layout], part.view(node.dtype.numpy))
    return weights.data


def _allocate(size: int) -> Array:
    try:
        return huge_pages(size)  # Weights are streamed on every call.
    except MemoryError:
        raise ModelError(
            f"The model's constants need {size} bytes, which do not fit in memory."
        ) from None
