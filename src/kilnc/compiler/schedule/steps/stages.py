"""Steps that say where a stage is computed and how its result is kept."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

from kilnc import te
from kilnc.base import dims
from kilnc.base.dims import Atom, Dim, Variable
from kilnc.base.errors import ScheduleError
from kilnc.base.target import CACHE_LINE
from kilnc.compiler.schedule.nest import Loop, Nest, Stage
from kilnc.compiler.schedule.steps.step import Step, check_unclaimed
from kilnc.ir.layout import Layout, Tag
from kilnc.ir.loops.ir import Streaming

_MAX_PARTS = 1 << 20


def _intermediate(nest: Nest, name: str, action: str) -> Stage:
    stage = nest.stage(name)
    if nest.is_output(stage):
        raise ScheduleError(f"Cannot {action} {name!r}, an output. Use cache_write on it first.")
    return stage


@dataclass(frozen=True)
class Inline(Step, verb="inline"):
    """Each use of a stage computes its element anew."""

    stage: str

    def apply(self, nest: Nest) -> None:
        stage = _intermediate(nest, self.stage, "inline")
        if stage.reduction or any(other.site in stage.loops for other in nest.stages):
            raise ScheduleError(f"Cannot inline {stage.name!r}, which needs loops: use compute_at.")
        nest.stages.remove(stage)
        nest.redirect(
            stage.tensor,
            lambda at: te.substitute(stage.value, dict(zip(stage.axes, at, strict=True))),
        )


@dataclass(frozen=True)
class ComputeAt(Step, verb="compute_at"):
    """Each iteration of `loop` of `host` first computes the part of `stage` that it needs."""

    stage: str
    host: str
    loop: str

    def apply(self, nest: Nest) -> None:
        stage, host = _intermediate(nest, self.stage, "move"), nest.stage(self.host)
        if nest.stages.index(host) <= nest.stages.index(stage):
            raise ScheduleError(
                f"Cannot compute {self.stage!r} in {self.host!r}, which does not come after it. "
                "Choose a stage that reads it."
            )
        stage.site = host.loop(self.loop)


def insert_stage(nest: Nest, new: Stage, before: Stage) -> None:
    nest.check_unsealed()
    if new.name in nest.layouts or any(stage.name == new.name for stage in nest.stages):
        raise ScheduleError(f"The name {new.name!r} is taken. Give the new stage another.")
    nest.stages.insert(nest.stages.index(before), new)


@dataclass(frozen=True)
class CacheRead(Step, verb="cache_read"):
    """A load of `stage` goes through a copy, whose axes are those of `stage` that the load uses."""

    stage: str
    tensor: str
    cache: str
    occurrence: int = 0  # Among the distinct loads of the tensor.

    def apply(self, nest: Nest) -> None:
        stage = nest.stage(self.stage)
        loads = [load for load in stage.value.loads if load.source.name == self.tensor]
        if not 0 <= self.occurrence < len(loads):
            raise ScheduleError(
                f"Cannot cache load {self.occurrence} of {self.tensor!r}: {self.stage!r} has "
                f"{len(loads)} loads of it, counted from 0."
            )
        load = loads[self.occurrence]
        copied = _with_its_guards(load, stage.value)
        used = [axis for axis in stage.axes + stage.reduce_axes if axis in copied.atoms]
        axes = tuple(_axis_copy(axis, self.cache) for axis in used)
        body = te.substitute(copied, {old: new.dim for old, new in zip(used, axes, strict=True)})
        cache = te.Tensor(self.cache, tuple(axis.extent for axis in axes), load.dtype, axes, body)
        copy = Stage.of(cache)
        unused = (axis for axis in stage.axes + stage.reduce_axes if axis not in used)
        copy.needed = stage.needed & dims.Condition.of(axis.extent - 1 for axis in unused)
        insert_stage(nest, copy, stage)
        cached = cache[[axis.dim for axis in used]]
        stage.value = te.replace_loads(
            stage.value,
            lambda source, at: cached if (source, at) == (load.source, load.indices) else None,
        )


def _with_its_guards(load: te.Load, value: te.Expr) -> te.Expr:
    """`load` wherever `value` evaluates it, and zero elsewhere."""
    if load not in te.guarded_loads(value):
        return load
    contexts: dict[te.Context, None] = {}

    def note(node: te.Expr, context: te.Context) -> te.Expr:
        if node is load:
            contexts[context] = None
        return node

    te.map_in_context(value, note)
    copied: te.Expr = te.const(0, load.dtype)
    for context in contexts:
        copied = te.under_guards(load, context, copied)
    return copied


def _check_untouched(nest: Nest, stage: Stage, verb: str) -> None:
    for loop in stage.loops:
        check_unclaimed(nest, stage, loop, verb)
        if loop.name != loop.axis.name:
            raise ScheduleError(f"Use {verb} on {stage.name!r} before splitting its loops.")


@lru_cache(maxsize=1 << 10)
def _axis_copy(axis: Variable, stage: str) -> Variable:
    """A copy of `axis`. Cached, so that a kernel's schedules share their index arithmetic."""
    return Variable(axis.name, axis.extent)


def _take_over(
    stage: Stage, name: str, leading: list[Variable], value: te.Expr, summed: list[Variable]
) -> Stage:
    """A new stage that does as `stage` does with `value`, for its axes and `leading` ones."""
    axes = [_axis_copy(axis, name) for axis in (*stage.axes, *summed)]
    renaming: dict[Atom, Dim] = {
        old: 0 if new.extent == 1 else new.dim
        for old, new in zip((*stage.axes, *summed), axes, strict=True)
    }
    body, kept = te.substitute(value, renaming), (*leading, *axes[: len(stage.axes)])
    if old := stage.reduction:
        body = te.Reduce(old.combiner, body, tuple(axes[len(stage.axes) :]), body.dtype, old.strict)
    tensor = te.Tensor(name, tuple(axis.extent for axis in kept), body.dtype, kept, body)
    return replace(Stage.of(tensor), needed=stage.needed, window=stage.window)


def _own_indices(stage: Stage) -> list[Dim]:
    return [axis.index for axis in stage.axes]


@dataclass(frozen=True)
class CacheWrite(Step, verb="cache_write"):
    """A new stage, `cache`, takes over the work of `stage`, which then only copies from it."""

    stage: str
    cache: str

    def apply(self, nest: Nest) -> None:
        stage = nest.stage(self.stage)
        _check_untouched(nest, stage, self.verb)
        cache = _take_over(stage, self.cache, [], stage.value, stage.reduce_axes)
        insert_stage(nest, cache, stage)
        stage.value = cache.tensor[_own_indices(stage)]
        stage.loops = stage.kept_loops
        stage.reduction, stage.reduce_axes, stage.window = None, [], None


@dataclass(frozen=True)
class SplitReduction(Step, verb="split_reduction"):
    """A new stage, `partial`, reduces each of `parts` equal runs of `loop`, for `stage` to combine.

    The runs are the new stage's first axis, so threads can share them. The remainder, unless
    provably nothing, goes to a second new stage, `<partial>.rest`.
    """

    stage: str
    loop: str
    parts: int
    partial: str

    def apply(self, nest: Nest) -> None:
        stage = nest.stage(self.stage)
        loop = stage.loop(self.loop)
        self._check(nest, stage, loop)
        axis, names = loop.axis, [one.name for one in stage.axes + stage.reduce_axes]
        length, remainder = axis.extent // self.parts, axis.extent % self.parts

        def reduced(name: str, leading: list[Variable], start: Dim, extent: Dim) -> te.Tensor:
            run = Variable(axis.name, extent)
            value = te.substitute(stage.value, {axis: start + run.dim})
            summed = [run if one is axis else one for one in stage.reduce_axes]
            insert_stage(nest, new := _take_over(stage, name, leading, value, summed), stage)
            return new.tensor

        part = Variable(te.unused_name("part", names), self.parts)
        joined, at = Variable(axis.name, self.parts + (remainder != 0)), _own_indices(stage)
        value = reduced(self.partial, [part], part.dim * length, length)[[joined.dim, *at]]
        if remainder != 0:
            rest = reduced(f"{self.partial}.rest", [], self.parts * length, remainder)
            value = te.guard(dims.at_least(self.parts - 1, joined.dim), value, rest[at])
        stage.value, stage.reduce_axes = value, [joined]
        stage.loops = [one for one in stage.loops if one.axis in stage.axes]
        stage.loops.append(Loop(joined.name, joined))

    def _check(self, nest: Nest, stage: Stage, loop: Loop) -> None:
        where = f"Cannot split the reduction of {stage.name!r} at loop {loop.name!r}"
        if stage.reduction is None or not stage.reduces(loop):
            raise ScheduleError(f"{where}, whose iterations are independent. Use split on it.")
        if stage.reduction.strict:
            raise ScheduleError(f"{where}: it is strict about its order. Use split on it.")
        if not 2 <= self.parts <= _MAX_PARTS:
            raise ScheduleError(f"{where} into {self.parts} parts: use 2 to {_MAX_PARTS}.")
        _check_untouched(nest, stage, self.verb)


@dataclass(frozen=True)
class StoreAs(Step, verb="store_as"):
    """An intermediate, or a constant argument, is kept in the format `tag`."""

    tensor: str
    tag: str

    def apply(self, nest: Nest) -> None:
        tag, layout = Tag.parse(self.tag), nest.layouts.get(self.tensor)
        if layout and self.tensor not in nest.definition.constants:
            raise ScheduleError(f"The caller lays out {self.tensor!r}. Use cache_read to copy it.")
        rank = len(layout.extents if layout else nest.stage(self.tensor).axes)
        if len(tag.order) != rank:
            raise ScheduleError(f"{self.tensor!r} has {rank} axes, unlike the tag {self.tag!r}.")
        if layout:
            nest.layouts[self.tensor] = Layout.dense(layout.extents, tag)
        else:
            nest.stage(self.tensor).tag = tag


@dataclass(frozen=True)
class Stream(Step, verb="stream"):
    """An output of `least_bytes` or more is written with non-temporal stores, past the caches.

    That needs addresses that are multiples of `piece`. Pieces of a cache line are only quick if its
    other pieces follow at once.
    """

    stage: str
    least_bytes: int = 0
    piece: int = CACHE_LINE

    def apply(self, nest: Nest) -> None:
        stage = nest.stage(self.stage)
        if not nest.is_output(stage) or stage.reduction:
            raise ScheduleError(
                f"Cannot stream {self.stage!r}, which is read again. Stream an output, after "
                "cache_write if it is a reduction."
            )
        if self.piece not in (16, 32, 64):
            raise ScheduleError(f"Cannot stream in pieces of {self.piece} bytes: use 16, 32 or 64.")
        size = dims.product(stage.tensor.shape) * stage.tensor.dtype.bytes
        stage.streams = Streaming(dims.at_least(size, min(self.least_bytes, 1 << 62)), self.piece)


@dataclass(frozen=True)
class Prefetch(Step, verb="prefetch"):
    """Each iteration of `loop` fetches its share of what the next of `ahead` reads of `tensor`.

    `ahead` is a loop of `host` around `loop`. Without one, an iteration begins by fetching what it
    will itself read or write once the stages computed in it are done.
    """

    stage: str
    loop: str
    tensor: str
    host: str | None = None
    ahead: str | None = None

    def apply(self, nest: Nest) -> None:
        stage = nest.stage(self.stage)
        loop = stage.loop(self.loop)
        ahead = nest.stage(self.host or self.stage).loop(self.ahead) if self.ahead else None
        loop.prefetches.append((self.tensor, ahead))
