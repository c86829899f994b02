"""A kernel while it is being scheduled: its stages, and the loops of each.

Every loop is one level of tiling of one axis. It walks the part of the axis that the loops around
it have left, in strides of `step`, and leaves `step` elements (or what remains) to those inside.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from kilnc import te
from kilnc.base import dims
from kilnc.base.dims import Dim, Shape, Variable
from kilnc.base.errors import ScheduleError
from kilnc.compiler.schedule.definition import Definition
from kilnc.ir.layout import Layout, Tag
from kilnc.ir.loops.ir import Kind, Streaming


@dataclass(eq=False)
class Loop:
    name: str
    axis: Variable
    step: int = 1
    kind: Kind = Kind.SERIAL
    factored: bool = False  # A reduction loop whose iterations each keep their own partial result.
    depth: int = 1  # Of its pipeline: the stages computed in it run `depth - 1` iterations early.
    # Each is a tensor's name, and the loop whose next iteration is prefetched, if any.
    prefetches: list[tuple[str, Loop | None]] = field(default_factory=list)
    # In its stage's axes. An iteration is skipped if this is false for all that it covers.
    only_where: te.Load | None = None
    # If it is some stage's window: the number of terms, and how many each iteration covers.
    window: tuple[Dim, int] | None = None


@dataclass(frozen=True)
class Reduction:
    combiner: te.Combiner
    strict: bool


@dataclass(frozen=True)
class Padding:
    length: Dim  # Of the axis before it was padded.
    multiple: int


@dataclass(eq=False)
class Stage:
    tensor: te.Tensor  # What other stages load. Its body is not kept up to date; `value` is.
    axes: list[Variable]
    indices: Shape  # The element of `tensor` that `axes` stand for.
    value: te.Expr  # That element, or for a reduction one of its terms.
    reduction: Reduction | None = None
    reduce_axes: list[Variable] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)  # Outermost first.
    site: Loop | None = None  # Set by `compute_at`: the loop of another stage that it runs in.
    tag: Tag | None = None
    streams: Streaming | None = None
    # Where this is false nothing reads the stage, and its own loads may be out of bounds.
    needed: dims.Condition = dims.ALWAYS
    padded: dict[Variable, Padding] = field(default_factory=dict)
    # These three are for a softmax that goes by blocks of keys.
    window: Loop | None = None  # Its reduction covers only the terms of this loop's iteration.
    carry: te.Combiner | None = None  # It joins its value to that of the last iteration of `site`.
    rescale: te.Expr | None = None  # What earlier iterations have left is multiplied by this.

    @staticmethod
    def of(tensor: te.Tensor) -> Stage:
        assert tensor.body is not None
        indices = tuple(axis.index for axis in tensor.axes)
        stage = Stage(tensor, list(tensor.axes), indices, tensor.body)
        if isinstance(reduction := tensor.body, te.Reduce):
            stage.value = reduction.body
            stage.reduction = Reduction(reduction.combiner, reduction.strict)
            stage.reduce_axes = list(reduction.axes)
        every_axis = stage.axes + stage.reduce_axes
        stage.loops = [Loop(axis.name, axis) for axis in every_axis if axis.extent != 1]
        return stage

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def factors(self) -> tuple[te.Load, te.Load] | None:
        """The two operands, if the stage is a contraction that may be reassociated."""
        adds = (
            self.reduction and self.reduction.combiner.name == "add" and not self.reduction.strict
        )
        return te.factors(self.value) if adds else None

    def loop(self, name: str) -> Loop:
        for loop in self.loops:
            if loop.name == name:
                return loop
        known = ", ".join(loop.name for loop in self.loops) or "none"
        raise ScheduleError(f"{self.name!r} has no loop {name!r}. Its loops are: {known}.")

    def reduces(self, loop: Loop) -> bool:
        return loop.axis in self.reduce_axes

    @property
    def reduce_loops(self) -> list[Loop]:
        return [loop for loop in self.loops if self.reduces(loop)]

    @property
    def kept_loops(self) -> list[Loop]:
        """The loops over the axes of the result."""
        return [loop for loop in self.loops if not self.reduces(loop)]

    @property
    def thread_loops(self) -> list[Loop]:
        return [loop for loop in self.loops if loop.kind is Kind.THREAD]

    @property
    def warp_loop(self) -> Loop | None:
        """The loop of its reduction whose iterations are the threads of a warp."""
        return next(filter(self.reduces, self.thread_loops), None)

    @property
    def expressions(self) -> list[te.Expr]:
        return [self.value] if self.rescale is None else [self.value, self.rescale]

    def loads(self, tensor: te.Source) -> list[te.Load]:
        return [load for part in self.expressions for load in part.loads if load.source is tensor]

    def access(self, name: str) -> te.Expr | None:
        """The stage's first read or write of a tensor at indices that do not depend on data."""
        accesses = (*self.value.loads, te.Load(self.tensor, self.indices, self.tensor.dtype))
        return next(
            (one for one in accesses if one.source.name == name and len(one.loads) == 1), None
        )

    @property
    def storage_tag(self) -> Tag:
        """Unless given another, an intermediate is stored in the order that it is computed in."""
        depth = {loop.axis: position for position, loop in enumerate(self.loops)}
        order = sorted(range(len(self.axes)), key=lambda axis: depth.get(self.axes[axis], -1))
        return self.tag or Tag(tuple(order))


class Nest:
    """The state that schedule steps change."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.layouts = dict(definition.layouts)
        self.stages = [Stage.of(tensor) for tensor in definition.stages]  # Producers first.

    def stage(self, name: str) -> Stage:
        for stage in self.stages:
            if stage.name == name:
                return stage
        known = ", ".join(stage.name for stage in self.stages)
        raise ScheduleError(f"There is no stage {name!r}. The stages are: {known}.")

    def is_output(self, stage: Stage) -> bool:
        return stage.name in self.layouts

    def producer(self, tensor: te.Source) -> Stage | None:
        return next((stage for stage in self.stages if stage.tensor is tensor), None)

    def consumers(self, producer: Stage) -> list[Stage]:
        return [stage for stage in self.stages if stage.loads(producer.tensor)]

    def owner(self, loop: Loop) -> Stage:
        return next(stage for stage in self.stages if loop in stage.loops)

    def enclosing(self, site: Loop | None) -> list[Loop]:
        """`site` and the loops around it, outermost first."""
        if site is None:
            return []
        host = self.owner(site)
        return self.enclosing(host.site) + host.loops[: host.loops.index(site) + 1]

    def home(self, stage: Stage) -> Loop | None:
        """The loop in which `stage` is allocated. One that is carried outlives its site."""
        return self.owner(stage.site).site if stage.carry and stage.site else stage.site

    def check_unsealed(self) -> None:
        if any(stage.carry for stage in self.stages):
            raise ScheduleError("Stages cannot be added, removed or fused after online_softmax.")

    def is_private(self, stage: Stage) -> bool:
        """Whether each thread of a GPU block computes its own copy of `stage`."""
        return any(loop.kind is Kind.THREAD for loop in self.enclosing(stage.site))

    def redirect(self, tensor: te.Source, element: Callable[[Shape], te.Expr]) -> None:
        """Make every load of `tensor` a use of `element` instead."""
        self.check_unsealed()
        for stage in self.stages:
            if stage.loads(tensor):
                stage.value = te.replace_loads(
                    stage.value, lambda source, at: element(at) if source is tensor else None
                )

    def layout(self, tensor: te.Source) -> Layout:
        """An argument's layout, or that of an intermediate if all of it were stored."""
        if tensor.name in self.layouts:
            return self.layouts[tensor.name]
        return Layout.dense(tensor.shape, self.stage(tensor.name).storage_tag)

    def offsets(self, loads: Iterable[te.Load]) -> list[Dim]:
        return [self.layout(load.source).offset(load.indices) for load in loads]

    def stride(self, load: te.Load, axis: Variable) -> Dim | None:
        """How far `load` moves in memory per step of `axis`; None if that is irregular."""
        return dims.stride(self.layout(load.source).offset(load.indices), axis)
