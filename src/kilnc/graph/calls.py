"""From a group of nodes to a kernel, and the nodes that are its arguments."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from kilnc import dims, ops, te
from kilnc.dims import Shape
from kilnc.graph.forms import Form
from kilnc.graph.fusion import Group
from kilnc.graph.layouts import Placement
from kilnc.graph.nodes import Node, Operation, topological
from kilnc.kernels import Kernel, make_kernel
from kilnc.layout import Layout
from kilnc.schedule import Definition, define
from kilnc.target import Target


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    reads: tuple[Node, ...]
    result: Operation  # Fills the rest of the kernel's arguments: several, for a halo.
    operations: tuple[Operation, ...]

    @property
    def arguments(self) -> list[Node]:
        writes = len(self.kernel.definition.arguments) - len(self.reads)
        return [*self.reads, *[self.result] * writes]


@dataclass
class KernelLibrary:
    """Makes calls. Groups that differ only in which tensors they are given share one kernel."""

    target: Target
    kernels: dict[Hashable, Kernel] = field(default_factory=dict)

    def calls(self, groups: list[Group], placement: Placement) -> list[Call]:
        stored: set[Node] = {group.root for group in groups}
        calls = (
            self._halo(group.root, placement)
            if group.root in placement.assembled
            else self._call(group, stored, placement)
            for group in groups
            if 0 not in group.root.shape
        )
        return [call for call in calls if call]

    def _call(self, group: Group, stored: set[Node], placement: Placement) -> Call:
        root = group.root
        roots: list[Node] = [root]

        def is_inside(node: Node) -> bool:
            if node in group.members or _is_immediate(node):
                return True
            if not isinstance(node, Operation) or node.form is not Form.VIEW or node in stored:
                return False
            # A weight's view is applied at compile time, unless that would repeat its elements.
            return root.is_constant or not node.is_constant or not all(node.instance.reads_once)

        nodes = list(topological(roots, lambda node: node.inputs if is_inside(node) else ()))
        reads = tuple(node for node in nodes if not is_inside(node))
        layouts = {node: placement.layout(node) for node in (*reads, root)}
        weights = [node for node in reads if node.is_constant and not root.is_constant]
        number = {node: at for at, node in enumerate(nodes)}
        signature = tuple(
            (
                node.shape,
                node.dtype,
                layouts.get(node),
                node in weights if node in reads else _recipe(node, number),
            )
            for node in nodes
        )
        if signature not in self.kernels:
            definition = _define(nodes, reads, layouts, weights)
            self.kernels[signature] = make_kernel(definition, self.target)
        operations = (node for node in nodes if isinstance(node, Operation) and node not in reads)
        return Call(self.kernels[signature], reads, root, tuple(operations))

    def _halo(self, node: Operation, placement: Placement) -> Call | None:
        """All that is left to do for an assembled node: fill the margins of a padded one."""
        if not node.is_a(ops.pad):
            return None
        (inner, filler), layout = node.inputs, placement.layout(node)
        assert filler.elements is not None
        value = filler.elements[0]
        slabs: dict[te.Tensor, Layout] = {}
        shape: Shape = node.shape
        corner: Shape = (0,) * node.rank
        for axis in layout.tag.order:
            before, after = node["before"][axis], node["after"][axis]
            for start, thickness in ((0, before), (before + inner.shape[axis], after)):
                if thickness != 0:
                    slab = te.tabulate(
                        ops.replaced(shape, axis, thickness), lambda *_: value, "halo"
                    )
                    slabs[slab] = layout.window(ops.replaced(corner, axis, start))
            shape = ops.replaced(shape, axis, inner.shape[axis])
            corner = ops.replaced(corner, axis, before)
        if not slabs:
            return None
        signature = (value, *((slab.shape, window) for slab, window in slabs.items()))
        if signature not in self.kernels:
            self.kernels[signature] = make_kernel(define(list(slabs), slabs), self.target)
        return Call(self.kernels[signature], (), node, (node,))


def _is_immediate(node: Node) -> bool:
    """Whether it is a single number, which becomes part of the code."""
    return node.scalar is not None


def _recipe(node: Node, number: dict[Node, int]) -> tuple[Hashable, ...]:
    if not isinstance(node, Operation):
        return (node.elements,)
    return node.operator, node.attributes, tuple(number[source] for source in node.inputs)


def _define(
    nodes: list[Node], reads: tuple[Node, ...], layouts: dict[Node, Layout], weights: list[Node]
) -> Definition:
    tensors: dict[Node, te.Tensor] = {}
    for node in nodes:
        if node in reads:
            tensors[node] = te.placeholder(node.shape, node.dtype, "w" if node in weights else "x")
        elif isinstance(node, Operation):
            tensors[node] = node.operator(*map(tensors.get, node.inputs), **dict(node.attributes))
        else:
            assert node.elements is not None and dims.product(node.shape) == 1
            tensors[node] = ops.literal(elements=node.elements, shape=node.shape, dtype=node.dtype)
    return define(
        [tensors[node] for node in (*reads, nodes[-1])],
        {tensors[node]: layout for node, layout in layouts.items()},
        [tensors[node] for node in weights],
    )
