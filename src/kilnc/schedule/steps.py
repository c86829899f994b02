"""The steps that schedules are made of. Each names what it acts on, and checks that it is legal."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from kilnc import dims, te
from kilnc.dims import Atom, Dim, Shape, Variable
from kilnc.errors import ScheduleError
from kilnc.layout import Layout, Tag
from kilnc.loops.ir import Kind
from kilnc.schedule.nest import Loop, Nest, Stage


@dataclass(frozen=True)
class Step:
    verb: ClassVar[str]
    by_verb: ClassVar[dict[str, type[Step]]] = {}

    def __init_subclass__(cls, verb: str) -> None:
        cls.verb = verb
        Step.by_verb[verb] = cls

    def apply(self, nest: Nest) -> None:
        raise NotImplementedError

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self).items()
        plain = {key: list(value) if isinstance(value, tuple) else value for key, value in fields}
        return {"step": self.verb, **plain}

    @staticmethod
    def from_json(encoded: dict[str, Any]) -> Step:
        fields: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value
            for key, value in encoded.items()
        }
        try:
            return Step.by_verb[fields.pop("step")](**fields)
        except (KeyError, TypeError):
            known = ", ".join(Step.by_verb)
            raise ScheduleError(f"{encoded} is not a step. The steps are: {known}.") from None

    def __str__(self) -> str:
        return f"{self.verb}({', '.join(map(repr, asdict(self).values()))})"


def _check_new_names(stage: Stage, names: list[str], replaced: list[Loop]) -> None:
    taken = [loop.name for loop in stage.loops if loop not in replaced] + names
    if len(set(taken)) < len(taken):
        raise ScheduleError(f"Two loops of {stage.name!r} would share a name among {names}.")


def _check_unclaimed(nest: Nest, stage: Stage, loop: Loop, verb: str) -> None:
    watched = (ahead for other in nest.stages for at in other.loops for _, ahead in at.prefetches)
    claimed = loop in watched or any(other.site is loop for other in nest.stages)
    if claimed or loop.kind is not Kind.SERIAL or loop.factored or loop.prefetches:
        raise ScheduleError(
            f"Cannot {verb} loop {loop.name!r} of {stage.name!r}: another step has used it. "
            f"{verb.capitalize()} it first."
        )


@dataclass(frozen=True)
class Split(Step, verb="split"):
    """`loop` becomes `outer`, around `factor` iterations of `inner`. The last tile may be short."""

    stage: str
    loop: str
    factor: int
    outer: str
    inner: str

    def apply(self, nest: Nest) -> None:
        stage = nest.stage(self.stage)
        loop = stage.loop(self.loop)
        if self.factor < 1:
            raise ScheduleError(f"Cannot split loop {self.loop!r} by {self.factor}: use 1 or more.")
        _check_unclaimed(nest, stage, loop, "split")
        _check_new_names(stage, [self.outer, self.inner], [loop])
        position = stage.loops.index(loop)
        stage.loops[position : position + 1] = [
            Loop(self.outer, loop.axis, loop.step * self.factor),
            Loop(self.inner, loop.axis, loop.step),
        ]


@dataclass(frozen=True)
class Reorder(Step, verb="reorder"):
    """`loops` take the places that they hold among them, in this order."""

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
                    f"Cannot reorder {stage.name!r} so: {', '.join(before)} are tiles within "
                    "tiles of one axis. Keep them in that order."
                )
        if stage.reduction and stage.reduction.strict:
            summed = [loop for loop in stage.loops if stage.reduces(loop)]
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
        self._check(nest, stage, loops)
        old = [loop.axis for loop in loops]
        extents = [axis.extent for axis in old]
        new = Variable(self.fused, dims.product(extents))
        mapping: dict[Atom, Dim] = dict(zip(old, dims.unflatten(new.dim, extents), strict=True))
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
            _check_unclaimed(nest, stage, loop, "fuse")
            if sum(other.axis is loop.axis for other in stage.loops) > 1:
                raise ScheduleError(f"Cannot fuse {loop.name!r}, a tile: fuse before splitting.")
        if len(set(loops)) < max(len(loops), 1) or len(set(map(stage.reduces, loops))) > 1:
            raise ScheduleError(
                f"Cannot fuse {', '.join(self.loops)} of {stage.name!r}: name distinct loops "
                "that either all reduce or all do not."
            )
        if stage.reduces(loops[0]) and stage.reduction and stage.reduction.strict:
            summed = [loop for loop in stage.loops if stage.reduces(loop)]
            if summed[summed.index(loops[0]) :][: len(loops)] != loops:
                raise ScheduleError(f"{stage.name!r} is strict: fuse only neighbours, in order.")
        if stage.tag:
            raise ScheduleError(f"Fuse the loops of {stage.name!r} before giving it a layout.")
        _check_new_names(stage, [self.fused], loops)


def _merged(items: list[Any], old: list[Any], new: Any) -> list[Any]:
    return [new if item is old[-1] else item for item in items if item not in old[:-1]]


def _reshape(nest: Nest, stage: Stage, merged: list[int]) -> None:
    """An intermediate is stored by its axes, so its readers must follow when they merge."""
    old = stage.tensor
    stage.tensor = te.placeholder((axis.extent for axis in stage.axes), old.dtype, old.name)
    stage.indices = tuple(0 if axis.extent == 1 else axis.dim for axis in stage.axes)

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
                    f"all accumulate into one element. Choose an independent loop: {free}."
                )
            loop.kind = Kind.PARALLEL


@dataclass(frozen=True)
class Unroll(Step, verb="unroll"):
    stage: str
    loop: str

    def apply(self, nest: Nest) -> None:
        nest.stage(self.stage).loop(self.loop).kind = Kind.UNROLLED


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
    """An innermost reduction loop runs in vector lanes, whose partial results are joined last."""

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
            raise ScheduleError(f"Cannot compute {self.stage!r} in {self.host!r}: it comes later.")
        stage.site = host.loop(self.loop)


def _insert(nest: Nest, new: Stage, before: Stage) -> None:
    if new.name in nest.layouts or any(stage.name == new.name for stage in nest.stages):
        raise ScheduleError(f"The name {new.name!r} is taken. Give the cache another.")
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
            raise ScheduleError(f"{self.stage!r} has {len(loads)} loads of {self.tensor!r}.")
        load = loads[self.occurrence]
        if load in te.guarded_loads(stage.value):
            raise ScheduleError(f"Cannot cache {load}: it is in range only under its condition.")
        used = [axis for axis in stage.axes + stage.reduce_axes if axis in load.atoms]
        axes = tuple(Variable(axis.name, axis.extent) for axis in used)
        body = te.substitute(load, {old: new.dim for old, new in zip(used, axes, strict=True)})
        cache = te.Tensor(self.cache, tuple(axis.extent for axis in axes), load.dtype, axes, body)
        _insert(nest, Stage.of(cache), stage)
        cached = cache[[axis.dim for axis in used]]
        stage.value = te.replace_loads(
            stage.value,
            lambda source, at: cached if (source, at) == (load.source, load.indices) else None,
        )


@dataclass(frozen=True)
class CacheWrite(Step, verb="cache_write"):
    """A new stage, `cache`, takes over the work of `stage`, which then only copies from it."""

    stage: str
    cache: str

    def apply(self, nest: Nest) -> None:
        stage = nest.stage(self.stage)
        if any(loop.name != loop.axis.name or loop.kind is not Kind.SERIAL for loop in stage.loops):
            raise ScheduleError(f"Use cache_write on {stage.name!r} before changing its loops.")
        axes = tuple(Variable(axis.name, axis.extent) for axis in stage.axes)
        renaming: dict[Atom, Dim] = {o: new.dim for o, new in zip(stage.axes, axes, strict=True)}
        body = te.substitute(stage.value, renaming)
        if old := stage.reduction:
            body = te.Reduce(old.operation, body, tuple(stage.reduce_axes), body.dtype, old.strict)
        cache = te.Tensor(self.cache, tuple(axis.extent for axis in axes), body.dtype, axes, body)
        _insert(nest, Stage.of(cache), stage)
        stage.value = cache[[0 if axis.extent == 1 else axis.dim for axis in stage.axes]]
        stage.loops = [loop for loop in stage.loops if not stage.reduces(loop)]
        stage.reduction, stage.reduce_axes = None, []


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
        if ahead and ahead not in nest.enclosing(loop)[:-1]:
            raise ScheduleError(f"Cannot prefetch ahead of {self.ahead!r}: it is not further out.")
        if self.tensor not in nest.layouts or stage.access(self.tensor) is None:
            raise ScheduleError(
                f"{self.tensor!r} is no argument that {self.stage!r} indexes plainly."
            )
        loop.prefetches.append((self.tensor, ahead))
