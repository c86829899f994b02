"""Steps that reshape or mark the loops of one stage."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from kilnc import te
from kilnc.base import dims
from kilnc.base.dims import Atom, Dim, Shape, Variable
from kilnc.base.errors import ScheduleError
from kilnc.compiler.schedule.nest import Loop, Nest, Stage
from kilnc.compiler.schedule.steps.step import Step, check_unclaimed
from kilnc.ir.loops.ir import Kind

_MAX_STEP = 1 << 31  # Lanes count what remains of a tile in 32 bits.


def _check_new_names(stage: Stage, names: list[str], replaced: list[Loop]) -> None:
    taken = [loop.name for loop in stage.loops if loop not in replaced] + names
    if len(set(taken)) < len(taken):
        raise ScheduleError(f"Two loops of {stage.name!r} would share a name: change {names}.")


@dataclass(frozen=True)
class Split(Step, verb="split"):
    """`loop` becomes `outer`, around `factor` iterations of `inner`. The last tile may be short."""

    stage: str
    loop: str
    factor: int
    outer: str = ""  # By default the loop's name and ".outer",
    inner: str = ""  # and ".inner".

    def apply(self, nest: Nest) -> None:
        stage = nest.stage(self.stage)
        loop = stage.loop(self.loop)
        most = _MAX_STEP // loop.step
        if not 1 <= self.factor <= most:
            raise ScheduleError(
                f"Cannot split loop {self.loop!r} by {self.factor}: use 1 to {most}."
            )
        check_unclaimed(nest, stage, loop, "split")
        outer, inner = self.outer or f"{loop.name}.outer", self.inner or f"{loop.name}.inner"
        _check_new_names(stage, [outer, inner], [loop])
        position = stage.loops.index(loop)
        stage.loops[position : position + 1] = [
            Loop(outer, loop.axis, loop.step * self.factor),
            Loop(inner, loop.axis, loop.step),
        ]


@dataclass(frozen=True)
class Reorder(Step, verb="reorder"):
    """Permutes `loops` into this order. The stage's other loops keep their positions."""

    stage: str
    loops: tuple[str, ...]

    def apply(self, nest: Nest) -> None:
        stage = nest.stage(self.stage)
        moved = [stage.loop(name) for name in dict.fromkeys(self.loops)]
        queue = iter(moved)
        order = [next(queue) if loop in moved else loop for loop in stage.loops]
        for axis in stage.axes + stage.reduce_axes:
            before = [loop.name for loop in stage.loops if loop.axis is axis]
            if before != [loop.name for loop in order if loop.axis is axis]:
                raise ScheduleError(
                    f"Cannot reorder {stage.name!r}: {', '.join(before)} are tiles within "
                    "tiles of one axis. Keep them in that order."
                )
        if stage.reduction and stage.reduction.strict:
            summed = stage.reduce_loops
            if summed != [loop for loop in order if stage.reduces(loop)]:
                raise ScheduleError(f"{stage.name!r} is strict: keep its reduction loops in order.")
        stage.loops = order


@dataclass(frozen=True)
class Fuse(Step, verb="fuse"):
    """Whole axes become one, row-major in the order given, where the last of them was."""

    stage: str
    loops: tuple[str, ...]
    fused: str

    def apply(self, nest: Nest) -> None:
        stage = nest.stage(self.stage)
        loops = [stage.loop(name) for name in self.loops]
        nest.check_unsealed()
        self._check(nest, stage, loops)
        old = [loop.axis for loop in loops]
        new, mapping = _fused_axis(self, tuple(old))
        stage.value = te.substitute(stage.value, mapping)
        stage.loops = _merged(stage.loops, loops, Loop(self.fused, new))
        if stage.reduces(loops[0]):
            stage.reduce_axes = _merged(stage.reduce_axes, old, new)
            return
        positions = [stage.axes.index(axis) for axis in old]
        stage.axes = _merged(stage.axes, old, new)
        if nest.is_output(stage):
            stage.indices = tuple(dims.substitute(index, mapping) for index in stage.indices)
        else:
            _reshape(nest, stage, positions)

    def _check(self, nest: Nest, stage: Stage, loops: list[Loop]) -> None:
        for loop in loops:
            check_unclaimed(nest, stage, loop, "fuse")
            if sum(other.axis is loop.axis for other in stage.loops) > 1:
                raise ScheduleError(f"Cannot fuse {loop.name!r}, a tile: fuse before splitting.")
        if len(set(loops)) < max(len(loops), 1) or len(set(map(stage.reduces, loops))) > 1:
            raise ScheduleError(
                f"Cannot fuse {', '.join(self.loops)} of {stage.name!r}: name distinct loops "
                "that either all reduce or all do not."
            )
        if stage.reduces(loops[0]) and stage.reduction and stage.reduction.strict:
            summed = stage.reduce_loops
            if summed[summed.index(loops[0]) :][: len(loops)] != loops:
                raise ScheduleError(f"{stage.name!r} is strict: fuse only neighbours, in order.")
        if stage.tag:
            raise ScheduleError(f"Fuse the loops of {stage.name!r} before giving it a layout.")
        _check_new_names(stage, [self.fused], loops)


@lru_cache(maxsize=1 << 10)
def _fused_axis(step: Fuse, old: tuple[Variable, ...]) -> tuple[Variable, Mapping[Atom, Dim]]:
    """The new axis, and the old ones in terms of it. Cached, so that schedules share indices."""
    extents = [axis.extent for axis in old]
    new = Variable(step.fused, dims.product(extents))
    return new, dict(zip(old, dims.unflatten(new.dim, extents), strict=True))


def _merged(items: list[Any], old: list[Any], new: Any) -> list[Any]:
    return [new if item is old[-1] else item for item in items if item not in old[:-1]]


def _reshape(nest: Nest, stage: Stage, merged: list[int]) -> None:
    """An intermediate is stored by its axes, so its readers must follow when they merge."""
    old = stage.tensor
    stage.tensor = te.placeholder((axis.extent for axis in stage.axes), old.dtype, old.name)
    stage.indices = tuple(axis.index for axis in stage.axes)

    def element(at: Shape) -> te.Expr:
        flat = dims.flatten([at[axis] for axis in merged], [old.shape[axis] for axis in merged])
        kept = (axis for axis in range(len(at)) if axis not in merged[:-1])
        return stage.tensor[[flat if axis == merged[-1] else at[axis] for axis in kept]]

    nest.redirect(old, element)


@dataclass(frozen=True)
class Parallelize(Step, verb="parallel"):
    """The outermost loops of a stage, together, become tasks for the thread pool."""

    stage: str
    loops: tuple[str, ...]

    def apply(self, nest: Nest) -> None:
        stage = nest.stage(self.stage)
        for loop in map(stage.loop, self.loops):
            if stage.reduces(loop):
                free = ", ".join(other.name for other in stage.loops if not stage.reduces(other))
                raise ScheduleError(
                    f"Cannot parallelize loop {loop.name!r} of {stage.name!r}: its iterations "
                    "all accumulate into one element. Use split_reduction on it"
                    + (f", or choose an independent loop: {free}." if free else ".")
                )
            loop.kind = Kind.PARALLEL


@dataclass(frozen=True)
class Unroll(Step, verb="unroll"):
    stage: str
    loop: str

    def apply(self, nest: Nest) -> None:
        loop = nest.stage(self.stage).loop(self.loop)
        loop.kind, loop.factored = Kind.UNROLLED, False


@dataclass(frozen=True)
class Vectorize(Step, verb="vectorize"):
    """The innermost loop runs in vector lanes, in as many registers as it takes."""

    stage: str
    loop: str

    def apply(self, nest: Nest) -> None:
        stage = nest.stage(self.stage)
        loop = stage.loop(self.loop)
        if stage.reduces(loop):
            raise ScheduleError(
                f"Cannot vectorize loop {loop.name!r} of {stage.name!r}: its iterations all "
                "accumulate into one element. Use rfactor on it instead."
            )
        loop.kind = Kind.VECTOR


@dataclass(frozen=True)
class RFactor(Step, verb="rfactor"):
    """An innermost reduction loop runs in vector lanes, whose partial results are combined last."""

    stage: str
    loop: str

    def apply(self, nest: Nest) -> None:
        stage = nest.stage(self.stage)
        loop = stage.loop(self.loop)
        if stage.reduction is None or not stage.reduces(loop):
            raise ScheduleError(f"Loop {loop.name!r} of {stage.name!r} is no reduction: vectorize.")
        if stage.reduction.strict:
            raise ScheduleError(f"Cannot rfactor {stage.name!r}: it is strict about its order.")
        loop.kind, loop.factored = Kind.VECTOR, True


@dataclass(frozen=True)
class Tensorize(Step, verb="tensorize"):
    """A short loop of a sum of products becomes one dot instruction, with the loops inside it.

    Around just the vector loop it is a vector instruction; around rows and the vector loop, a
    matrix one. A GPU's goes around the loops that `ir/loops/gpu/tensor_cores.py` shows. Where the
    target has none for the types and the layout, the loop stays a loop.
    """

    stage: str
    loop: str

    def apply(self, nest: Nest) -> None:
        stage = nest.stage(self.stage)
        loop = stage.loop(self.loop)
        where = f"Cannot tensorize loop {loop.name!r} of {stage.name!r}"
        if stage.factors is None or not stage.reduces(loop):
            raise ScheduleError(f"{where}: it must run over a sum of products. Unroll it instead.")
        inside = stage.loops[stage.loops.index(loop) + 1 :]
        most = 4 if stage.thread_loops else 2
        if not 1 <= len(inside) <= most or any(map(stage.reduces, inside)):
            raise ScheduleError(
                f"{where}: only the result's columns, or its rows and columns, can be inside it. "
                "Reorder the loops first."
            )
        loop.kind, loop.factored = Kind.TENSOR, False
