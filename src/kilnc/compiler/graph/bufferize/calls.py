"""A graph as a list of calls: one to a kernel for each fusion group, and one for each region."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from kilnc.compiler import ops
from kilnc.compiler.graph.choices import GraphChoices
from kilnc.compiler.graph.fusion.grouping import fuse_by_choice
from kilnc.compiler.graph.fusion.outlining import KernelCall, KernelLibrary
from kilnc.compiler.graph.layouts import BufferLayouts, choose_layouts
from kilnc.compiler.graph.nodes import Graph, Node
from kilnc.compiler.graph.regions import Control

_WITHOUT_KERNEL = (ops.control, ops.result, ops.cache)


@dataclass(frozen=True)
class RegionCall:
    result: Control
    bodies: list[Procedure]  # One for each of the region's graphs.

    @property
    def arguments(self) -> list[Node]:
        return list(self.result.inputs)


@dataclass(frozen=True)
class Procedure:
    graph: Graph
    layouts: BufferLayouts
    calls: list[KernelCall | RegionCall]

    def kernel_calls(self) -> Iterator[KernelCall]:
        """Those in regions too."""
        for call in self.calls:
            if isinstance(call, RegionCall):
                yield from (inner for body in call.bodies for inner in body.kernel_calls())
            else:
                yield call


def outline(graph: Graph, library: KernelLibrary, choices: GraphChoices) -> Procedure:
    # Layouts come before fusion, which must know along which axes a kernel's rows lie.
    graph, layouts = choose_layouts(graph)
    groups = fuse_by_choice(graph, layouts, choices, library.target)
    kernels = [group for group in groups if not group.root.is_a(*_WITHOUT_KERNEL)]
    calls: dict[Node, KernelCall | RegionCall]
    calls = {call.result: call for call in library.calls(kernels, layouts)}
    for node in (group.root for group in groups if isinstance(group.root, Control)):
        calls[node] = RegionCall(node, [outline(x, library, choices) for x in node.region.graphs])
    return Procedure(graph, layouts, [calls[x.root] for x in groups if x.root in calls])
