"""`Body`: the nodes of one kernel, with parameters in place of what its calls differ in."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import starmap
from typing import Any

from kilnc import te
from kilnc.base import dims
from kilnc.base.dims import Atom, Dim, Shape, Symbol
from kilnc.base.target import Target
from kilnc.base.traversal import topological
from kilnc.compiler import ops
from kilnc.compiler.graph.fusion.grouping import FusionGroup
from kilnc.compiler.graph.layouts import BufferLayouts
from kilnc.compiler.graph.nodes import Constant, Node, Operation
from kilnc.compiler.graph.operator_analysis import Attributes, OperatorKind
from kilnc.compiler.schedule import Definition, define
from kilnc.ir.layout import Layout, reorder
from kilnc.ir.loops.builder import LoopBuilder

_SCALING = (ops.quantize, ops.requantize, ops.dequantize, ops.multiply, ops.add)
# Operators that take any extents, and the attributes in which they have them.
_ANY_EXTENTS = {
    *ops.ELEMENTWISE,
    *(ops.copy, ops.reshape, ops.transpose, ops.expand, ops.slice_axis, ops.pad, reorder),
    *(ops.reduce, ops.mean, ops.normalize, ops.softmax),
}
_EXTENT_ATTRIBUTES = ("shape", "start", "length", "before", "after")


@dataclass
class SizeParameters:
    """Stands in for sizes with parameters of the kernel, so that other sizes can use it too."""

    typical: int
    bindings: dict[Atom, Dim] = field(default_factory=dict)

    def new(self, value: Dim, factor: int = 1, typical: int | None = None) -> Dim:
        """The kernel still knows that `value` is a multiple of `factor`."""
        parameter = Symbol(f"#size{len(self.bindings)}", typical or self.typical)
        self.bindings[parameter] = value // factor
        return parameter.dim * factor

    def extent(self, value: Dim, factor: int = 1) -> Dim:
        """Equal extents stay equal, and 0 and 1 stay as they are, since they change the loops."""
        if value in (0, 1):
            return value
        known = (name.dim for name, bound in self.bindings.items() if bound * factor == value)
        return next(known, 0) * factor or self.new(value, factor)


def common_factor(values: Iterable[Dim]) -> int:
    return math.gcd(*(factor for value in values for factor in dims.terms(value).values()))


@dataclass(frozen=True)
class Body:
    """A fusion group, with the views and scalars that it inlines."""

    root: Operation
    nodes: list[Node]  # Each after its inputs.
    # As the kernel sees them. Where that has a size parameter, `bindings` has its value.
    shapes: Mapping[Node, Shape]  # Of the nodes that come from memory.
    layouts: Mapping[Node, Layout]  # Of those and the root, unless they are dense.
    attributes: Mapping[Operation, Attributes]
    bindings: Mapping[Atom, Dim] = field(default_factory=dict)

    @staticmethod
    def of(group: FusionGroup, stored: set[Node], layouts: BufferLayouts) -> Body:
        root = group.root
        roots: list[Node] = [root]

        def is_inside(node: Node) -> bool:
            if node in group.members or node.scalar is not None:  # It becomes part of the code.
                return True
            if not isinstance(node, Operation) or node.kind is not OperatorKind.VIEW:
                return False
            if node in stored:
                return False
            # A weight's view is applied at compile time, unless that would repeat its elements.
            return root.is_constant or not node.is_constant or not all(node.instance.reads_once)

        nodes = list(topological(roots, lambda node: node.inputs if is_inside(node) else ()))
        shapes = {node: node.shape for node in nodes if not is_inside(node)}
        attributes = {
            x: x.attributes for x in nodes if isinstance(x, Operation) and x not in shapes
        }
        return Body(
            root, nodes, shapes, {x: layouts.layout(x) for x in (*shapes, root)}, attributes
        )

    @property
    def scalars(self) -> list[Node]:
        """The inlined scales, shifts and zero points that could be arguments instead."""
        if self.root.is_constant:
            return []
        fixed = {x for op in self.attributes if not op.is_a(*_SCALING) for x in op.inputs}
        return [x for x in self.nodes if x.scalar is not None and x not in fixed]

    def reading(self, scalars: Sequence[Node]) -> Body:
        if not scalars:
            return self
        return replace(
            self,
            shapes={**self.shapes, **{node: node.shape for node in scalars}},
            layouts={**self.layouts, **{node: Layout.dense(node.shape) for node in scalars}},
            attributes={x: own for x, own in self.attributes.items() if x not in scalars},
        )

    @property
    def offsets(self) -> list[Dim]:
        """Where each slice starts, and where each argument lies in its buffer."""
        starts = (node["start"] for node in self.attributes if node.is_a(ops.slice_axis))
        return [*starts, *(start for layout in self.layouts.values() for start in layout.origin)]

    def with_offsets(self, offsets: Iterable[Dim]) -> Body:
        remaining, attributes = iter(offsets), dict(self.attributes)
        for node in (node for node in self.attributes if node.is_a(ops.slice_axis)):
            attributes[node] = tuple((dict(node.attributes) | {"start": next(remaining)}).items())
        layouts = {
            node: replace(layout, origin=tuple(next(remaining) for _ in layout.origin))
            for node, layout in self.layouts.items()
        }
        return replace(self, attributes=attributes, layouts=layouts)

    @property
    def takes_any_extents(self) -> bool:
        operations = (node for node in self.attributes if node.scalar is None)
        return not self.bindings and all(node.operator in _ANY_EXTENTS for node in operations)

    @property
    def extents(self) -> list[Dim]:
        """What `map_extents` visits, in its order."""
        found: list[Dim] = []

        def note(extent: Dim) -> Dim:
            found.append(extent)
            return extent

        self.map_extents(note)
        return found

    def map_extents(self, change: Callable[[Dim], Dim]) -> Body:
        """Applies `change` to each extent and offset in the arguments and the attributes."""

        def each(shape: Shape) -> Shape:
            return tuple(map(change, shape))

        def attribute(key: str, value: Any) -> tuple[str, Any]:
            if key not in _EXTENT_ATTRIBUTES:
                return key, value
            return key, each(value) if isinstance(value, tuple) else change(value)

        return replace(
            self,
            shapes={node: each(shape) for node, shape in self.shapes.items()},
            layouts={node: layout.map(change) for node, layout in self.layouts.items()},
            attributes={x: tuple(starmap(attribute, own)) for x, own in self.attributes.items()},
        )

    def for_any_extents(self) -> Body:
        """For a weight's kernel, whose arguments are all dense. Its scalars become arguments."""
        body = self.reading(
            [x for x in self.nodes if isinstance(x, Constant) and x not in self.shapes]
        )
        if not self.takes_any_extents or any(dims.typical(x) < 0 for x in body.extents):
            return body
        parameters = SizeParameters(typical=1)
        general = replace(body, layouts={}).map_extents(parameters.extent)
        return replace(general, bindings=parameters.bindings)

    def is_weight(self, node: Node) -> bool:
        return node.is_constant and not self.root.is_constant

    @cached_property
    def signature(self) -> Hashable:
        """Equal for bodies that have the same definition."""
        position, reads = {node: at for at, node in enumerate(self.nodes)}, list(self.shapes)

        def origin(node: Node) -> Hashable:
            if node in self.shapes:
                return reads.index(node), self.shapes[node], self.is_weight(node)
            if not isinstance(node, Operation):
                return node.shape, node.elements
            return node.operator, self.attributes[node], tuple(map(position.get, node.inputs))

        return tuple((node.dtype, origin(node), self.layouts.get(node)) for node in self.nodes)

    def definition(self, target: Target) -> Definition:
        tensors: dict[Node, te.Tensor] = {}
        for node in self.nodes:
            if node in self.shapes:
                name = "w" if self.is_weight(node) else "x"
                tensors[node] = te.placeholder(self.shapes[node], node.dtype, name)
            elif isinstance(node, Operation):
                inputs = map(tensors.get, node.inputs)
                tensors[node] = node.operator(*inputs, **dict(self.attributes[node]))
            else:
                assert node.elements is not None and dims.product(node.shape) == 1
                literal = partial(ops.literal, shape=node.shape, dtype=node.dtype)
                tensors[node] = literal(elements=node.elements)
        definition = define(
            [tensors[node] for node in (*self.shapes, self.root)],
            {tensors[node]: layout for node, layout in self.layouts.items()},
            [tensors[node] for node in self.shapes if self.is_weight(node)],
        )
        if body := ops.SEQUENTIAL.get(self.root.operator):
            loops = LoopBuilder(definition.arguments, has_thread_scratch=not target.gpu)
            body(loops, loops.arguments[-1], *loops.arguments[:-1], **dict(self.root.attributes))
            return replace(definition, loops=loops.function(definition.sizes))
        return definition
