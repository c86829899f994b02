"""Operator analysis: result types, kinds and preserved axes, all read off tensor expressions."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

from kilnc import te
from kilnc.base import dims
from kilnc.base.dims import Dim, Requirement, Shape, Symbol, Variable
from kilnc.base.dtypes import DType
from kilnc.compiler import ops

Attributes = tuple[tuple[str, Any], ...]
AxisMap = tuple[int | None, ...]  # For each axis, the output axis that indexes it unchanged.


class OperatorKind(Enum):
    VIEW = auto()  # Only an index map, such as a reshape. Consumers apply it to their loads.
    ELEMENTWISE = auto()
    TRANSFORM = auto()  # Stages which share work within small tiles.
    CONTRACTION = auto()
    REDUCTION = auto()
    MULTI_STAGE = auto()  # Reductions whose results later stages use: softmax, say.
    UPDATE = auto()  # Changes some elements of its first input, in place.
    OPAQUE = auto()  # No tensor expression: control flow, or a sequential kernel. It never fuses.


@dataclass(frozen=True, eq=False)
class Instance:
    """An operator applied to placeholders. Equal layers share one."""

    inputs: tuple[te.Tensor, ...]
    output: te.Tensor  # A placeholder, if the operator is opaque.
    other_sizes: Shape = ()  # That an opaque operator uses.

    @cached_property
    def stages(self) -> list[te.Tensor]:
        return te.stages_of([self.output])

    @cached_property
    def requirements(self) -> list[Requirement]:
        return [needed for stage in self.stages for needed in stage.requirements]

    @cached_property
    def atoms(self) -> frozenset[dims.Atom]:
        return frozenset().union(
            *(stage.body.atoms for stage in self.stages if stage.body is not None)
        )

    @cached_property
    def symbols(self) -> list[Symbol]:
        extents = [axis.extent for stage in self.stages for axis in _all_axes(stage)]
        if self.output.body is None:
            extents = [size for x in (*self.inputs, self.output) for size in x.shape]
        return dims.symbols([*extents, *self.other_sizes, *(atom.dim for atom in self.atoms)])

    @cached_property
    def lookups(self) -> list[te.Lookup]:
        return sorted((atom for atom in self.atoms if isinstance(atom, te.Lookup)), key=str)

    @cached_property
    def kind(self) -> OperatorKind:
        if self.output.body is None:
            return OperatorKind.OPAQUE
        if isinstance(self.output.body, te.Put):
            return OperatorKind.UPDATE
        reductions = [stage for stage in self.stages if isinstance(stage.body, te.Reduce)]
        # A product at each point of a tile has the tile's two axes more than the output.
        at_points = [x for x in reductions if _is_product(x) and x.rank == self.output.rank + 2]
        if reductions == at_points and len(self.stages) > 1 + 2 * len(at_points):
            return OperatorKind.TRANSFORM
        if not reductions:
            body = self.output.body
            assert body is not None
            is_simple_view = isinstance(body, te.Load) or not body.loads
            return (
                OperatorKind.VIEW
                if is_simple_view and not self.lookups
                else OperatorKind.ELEMENTWISE
            )
        if len(reductions) == 2 and reductions[1] is self.output and _is_product(reductions[0]):
            return OperatorKind.CONTRACTION  # Its blocks are summed one by one, and then scaled.
        if len(reductions) > 1 or reductions[0].shape != self.output.shape:
            return OperatorKind.MULTI_STAGE
        return (
            OperatorKind.CONTRACTION if len(reductions[0].inputs) == 2 else OperatorKind.REDUCTION
        )

    @cached_property
    def multiply_adds(self) -> Dim:
        if self.kind is OperatorKind.CONTRACTION:
            return max((_volume(stage) for stage in self.stages), key=dims.typical)
        return dims.total(map(_volume, filter(_is_product, self.stages)))

    @cached_property
    def operations(self) -> int:
        """On single elements, at the typical sizes. A multiply-add is one."""
        if self.kind in (OperatorKind.VIEW, OperatorKind.CONTRACTION):
            return dims.typical(self.multiply_adds)
        bodies = ((stage, stage.body) for stage in self.stages if stage.body is not None)
        return sum(dims.typical(_volume(stage)) * _cost(body) for stage, body in bodies)

    @cached_property
    def axis_maps(self) -> list[AxisMap]:
        """For each input: the axes along which a slice of the output needs only the same slice."""
        maps: dict[te.Source, AxisMap] = {self.output: tuple(range(self.output.rank))}
        for stage in reversed(self.stages if self.kind is not OperatorKind.UPDATE else []):
            assert stage.body is not None
            follows = dict(zip((axis.dim for axis in stage.axes), maps[stage], strict=True))
            for load in stage.body.loads:
                seen = tuple(follows.get(index) for index in load.indices)  # type: ignore[arg-type]
                before = maps.get(load.source, seen)
                maps[load.source] = tuple(
                    a if a == b else None for a, b in zip(before, seen, strict=True)
                )
        return [maps.get(tensor, (None,) * tensor.rank) for tensor in self.inputs]

    @cached_property
    def reads_once(self) -> list[bool]:
        """For each input: whether there are no more reads of it than it has elements."""
        reads = dict.fromkeys(self.inputs, 0)
        for stage in self.stages:
            for tensor in stage.inputs:
                if tensor in reads:
                    reads[tensor] += dims.typical(_volume(stage))
        return [
            count <= dims.typical(dims.product(tensor.shape)) for tensor, count in reads.items()
        ]


def _is_product(stage: te.Tensor) -> bool:
    return isinstance(stage.body, te.Reduce) and te.factors(stage.body.body) is not None


def _cost(body: te.Expr) -> int:
    return 1 if isinstance(body, te.Reduce) and te.factors(body.body) else max(te.cost(body), 1)


def _all_axes(stage: te.Tensor) -> tuple[Variable, ...]:
    return stage.axes + (stage.body.axes if isinstance(stage.body, te.Reduce) else ())


def _volume(stage: te.Tensor) -> Dim:
    return dims.product(axis.extent for axis in _all_axes(stage))


@dims.memoized(4096)
def instantiate(
    operator: ops.Operator, types: tuple[tuple[Shape, DType], ...], attributes: Attributes
) -> Instance:
    inputs = tuple(
        te.placeholder(shape, dtype, f"x{at}") for at, (shape, dtype) in enumerate(types)
    )
    return Instance(inputs, operator(*inputs, **dict(attributes)))
