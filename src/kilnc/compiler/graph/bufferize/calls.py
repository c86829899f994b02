"""A graph as a list of calls: one to a kernel for each fusion group, and one for each region."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kilnc.base import dims
from kilnc.compiler import ops
from kilnc.compiler.graph.choices import GraphChoices
from kilnc.compiler.graph.fusion.grouping import fuse_by_choice
from kilnc.compiler.graph.fusion.outlining import KernelCall, KernelLibrary
from kilnc.compiler.graph.layouts import BufferLayouts, choose_layouts
from kilnc.compiler.graph.nodes import Graph, Node
from kilnc.compiler.graph.regions import Control, Loop, Region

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
        inner = _library_inside(node.region, library)
        calls[node] = RegionCall(node, [outline(x, inner, choices) for x in node.region.graphs])
    return Procedure(graph, layouts, [calls[x.root] for x in groups if x.root in calls])


def _library_inside(region: Region, library: KernelLibrary) -> KernelLibrary:
    """A loop appends its outputs at any element, where a GPU's wide accesses would fault."""
    target = library.target
    if not (target.gpu and isinstance(region, Loop)):
        return library
    outputs = list(region.graphs[0].outputs.values())[region.states :]
    starts = (at * node.dtype.bytes for at, node in zip(region.offsets, outputs, strict=True))
    if all(dims.is_multiple(start, target.vector_bytes) for start in starts):
        return library
    unaligned = replace(target.gpu, has_aligned_arguments=False)
    return KernelLibrary(replace(target, gpu=unaligned), library.winners)
