"""Outlining: from a fusion group to a kernel, and a call with the nodes that are its arguments.

Compile time goes with the number of kernels, so calls share one wherever that costs them no speed.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from kilnc import te
from kilnc.base import dims
from kilnc.base.dims import Atom, Dim, Shape, Symbol
from kilnc.base.target import Target
from kilnc.compiler import costs, ops
from kilnc.compiler.graph.fusion.bodies import Body, SizeParameters, common_factor
from kilnc.compiler.graph.fusion.cold_kernels import cold_roots
from kilnc.compiler.graph.fusion.grouping import FusionGroup
from kilnc.compiler.graph.fusion.sharing import (
    pass_differing_extents,
    pass_differing_offsets,
    pass_differing_scalars,
)
from kilnc.compiler.graph.layouts import BufferLayouts
from kilnc.compiler.graph.nodes import Node, Operation
from kilnc.compiler.graph.operator_analysis import OperatorKind
from kilnc.compiler.kernel import Kernel, Scheduler, make_kernel
from kilnc.compiler.records import UNTUNED, Winners
from kilnc.compiler.schedule import (
    Definition,
    choose_schedule,
    compact_schedule,
    define,
    plain_schedule,
)
from kilnc.ir.layout import Layout

_Bindings = Mapping[Atom, Dim]
_DEFINED_SIZE = re.compile(r"\?\d+")  # As the importer names data-dependent dimensions.


@dataclass(frozen=True)
class KernelCall:
    kernel: Kernel
    bindings: _Bindings  # Those of the kernel's sizes that stand for others in this call.
    reads: tuple[Node, ...]
    result: Operation  # Fills the rest of the kernel's arguments: several, for a halo.
    operations: tuple[Operation, ...]

    @property
    def arguments(self) -> list[Node]:
        writes = len(self.kernel.definition.arguments) - len(self.reads)
        return [*self.reads, *[self.result] * writes]

    @property
    def sizes(self) -> Shape:
        return tuple(self.bound(size.dim) for size in self.kernel.definition.sizes)

    @cached_property
    def layouts(self) -> list[Layout]:
        """Of the arguments, in terms of the model's sizes."""
        return [layout.map(self.bound) for layout in self.kernel.layouts]

    def bound(self, size: Dim) -> Dim:
        """One of the kernel's sizes, in terms of the model's."""
        return dims.substitute(size, self.bindings)


@dataclass
class KernelLibrary:
    target: Target
    winners: Winners = UNTUNED
    _by_signature: dict[Hashable, tuple[Kernel, _Bindings]] = field(default_factory=dict)
    _by_text: dict[Hashable, tuple[Kernel, list[Symbol]]] = field(default_factory=dict)

    def calls(self, groups: list[FusionGroup], layouts: BufferLayouts) -> list[KernelCall]:
        stored: set[Node] = {group.root for group in groups}
        groups = [group for group in groups if 0 not in group.root.shape]
        found = (Body.of(x, stored, layouts) for x in groups if x.root not in layouts.assembled)
        bodies = {body.root: body for body in pass_differing_offsets(pass_differing_scalars(found))}
        cold = set() if self.target.gpu else cold_roots(bodies.values(), self.target)
        sharing = (body for root, body in bodies.items() if root in cold and not root.is_constant)
        bodies |= {body.root: body for body in pass_differing_extents(sharing, self.target.lanes)}
        self._tie_tables(bodies, cold)
        calls = (
            self._call(body, body.root in cold)
            if (body := bodies.get(group.root))
            else self._halo(group.root, layouts)
            for group in groups
        )
        return [call for call in calls if call]

    def _tie_tables(self, bodies: dict[Operation, Body], cold: set[Node]) -> None:
        """A gather reads weights that a product reads too in the layout that the product chose."""
        tables = {
            node.inputs[0]: root
            for root, body in bodies.items()
            for node in body.attributes
            if node.is_a(ops.gather) and body.is_weight(node.inputs[0])
        }
        for body in list(bodies.values()):
            tied = [x for x in body.shapes if tables.get(x, body.root) is not body.root]
            if tied and any(node.kind is OperatorKind.CONTRACTION for node in body.attributes):
                call = self._call(body, body.root in cold)
                chosen = dict(zip(call.reads, call.kernel.layouts, strict=False))
                for table in tied:
                    reader = bodies[tables[table]]
                    layouts = {**reader.layouts, table: chosen[table]}
                    bodies[reader.root] = replace(reader, layouts=layouts)

    def _call(self, body: Body, is_cold: bool) -> KernelCall:
        scheduler: Scheduler = compact_schedule if is_cold else choose_schedule
        # A small weight is packed by plain loops in less time than better ones take to compile.
        elements = dims.typical(dims.product(body.root.shape))
        if body.root.is_constant and elements <= costs.MAX_PLAINLY_PACKED:
            body, scheduler = body.for_any_extents(), plain_schedule
        kernel, renamed = self._kernel(
            body.signature, partial(body.definition, self.target), scheduler
        )
        bindings = {**renamed, **body.bindings}
        return KernelCall(kernel, bindings, tuple(body.shapes), body.root, tuple(body.attributes))

    def _kernel(
        self, signature: Hashable, make: Callable[[], Definition], scheduler: Scheduler
    ) -> tuple[Kernel, _Bindings]:
        if (key := (signature, scheduler)) not in self._by_signature:
            definition = make()
            if tuned := self.winners.schedule(definition, self.target):
                self._by_signature[key] = make_kernel(definition, self.target, tuned), {}
            else:
                self._by_signature[key] = self._up_to_renaming(definition, scheduler)
        return self._by_signature[key]

    def _up_to_renaming(
        self, definition: Definition, scheduler: Scheduler
    ) -> tuple[Kernel, _Bindings]:
        """Layers that differ only in their data-dependent dimensions share a kernel too."""
        if not any(_DEFINED_SIZE.fullmatch(size.name) for size in definition.sizes):
            return make_kernel(definition, self.target, scheduler), {}
        numbers: dict[str, int] = {}

        def renamed(text: object) -> str:
            return _DEFINED_SIZE.sub(
                lambda x: f"?{numbers.setdefault(x[0], len(numbers))}", str(text)
            )

        text, sizes = renamed(definition), sorted(definition.sizes, key=renamed)
        if (key := (text, scheduler, *(size.typical for size in sizes))) not in self._by_text:
            self._by_text[key] = make_kernel(definition, self.target, scheduler), sizes
        kernel, parameters = self._by_text[key]
        return kernel, {theirs: own.dim for theirs, own in zip(parameters, sizes, strict=True)}

    def _halo(self, node: Operation, layouts: BufferLayouts) -> KernelCall | None:
        """The only work of an assembled node: filling the margins, if it is a padding."""
        margins = _margins(node, layouts.layout(node)) if node.is_a(ops.pad) else []
        if not margins:
            return None
        (value,), parameters = node.inputs[1].elements or (), SizeParameters(typical=1)

        def general(size: Dim) -> Dim:  # Whole vectors need no mask.
            return parameters.extent(size, common_factor([size, self.target.lanes]))

        if dims.symbols(node.shape):  # Its loops are dynamic anyway, so one kernel serves all.
            margins = [(tuple(map(general, shape)), x.map(general)) for shape, x in margins]

        def definition() -> Definition:
            slabs = {te.tabulate(shape, lambda *_: value, "halo"): x for shape, x in margins}
            return define(list(slabs), slabs)

        kernel, renamed = self._kernel((value, *margins), definition, choose_schedule)
        return KernelCall(kernel, {**renamed, **parameters.bindings}, (), node, (node,))


def _margins(padding: Operation, layout: Layout) -> list[tuple[Shape, Layout]]:
    """Boxes that cover what `padding` adds, with no overlap, and where each lies."""
    margins, inner, shape = [], padding.inputs[0].shape, padding.shape
    corner: Shape = (0,) * padding.rank
    for axis in layout.tag.order:
        before, after = padding["before"][axis], padding["after"][axis]
        for start, thickness in ((0, before), (before + inner[axis], after)):
            if thickness != 0:
                view = layout.view(ops.replaced(corner, axis, start))
                margins.append((ops.replaced(shape, axis, thickness), view))
        shape, corner = ops.replaced(shape, axis, inner[axis]), ops.replaced(corner, axis, before)
    return margins
