"""`ScheduleBuilder`: applies and records the steps that a sketch takes, and asks the chooser."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from kilnc import te
from kilnc.base import dims
from kilnc.base.dims import Condition, Dim, Variable
from kilnc.base.target import Target
from kilnc.compiler import costs
from kilnc.compiler.schedule import steps
from kilnc.compiler.schedule.definition import Definition
from kilnc.compiler.schedule.nest import Loop, Nest, Stage
from kilnc.compiler.schedule.steps import Step
from kilnc.ir.layout import Tag

Option = TypeVar("Option")


class Chooser(Protocol):
    """Picks one of a sketch's options. Any of them gives a correct kernel."""

    def __call__(
        self, name: str, options: Sequence[Option], cost: Callable[[Option], float]
    ) -> Option: ...


@dataclass(frozen=True)
class SpecialCase:
    """Values of the dynamic dimensions that get a variant of their own, and one to plan for."""

    when: Condition
    sizes: Mapping[str, int]
    short: dims.Symbol | None = None  # The dimension that is too short for a vector, if any.


@dataclass
class ScheduleBuilder:
    definition: Definition
    target: Target
    chooser: Chooser
    case: SpecialCase | None = None  # None for the general variant.
    packed: dict[str, Tag] = field(default_factory=dict)  # Constants' layouts, shared by variants.
    is_compact: bool = False  # The kernel is cold, so little code matters more than speed.
    steps: list[Step] = field(default_factory=list)
    special_cases: list[SpecialCase] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.nest = Nest(self.definition)
        self.assumed = self.case.sizes if self.case else {}  # In place of typical sizes.

    def estimate(self, size: Dim) -> int:
        """The value to plan for, which is at least 1."""
        if isinstance(size, int):
            return max(size, 1)
        sizes = {symbol.name: symbol.typical for symbol in dims.symbols([size])}
        return max(dims.evaluate(size, {**sizes, **self.assumed}), 1)

    def pinned(self, size: Dim) -> Dim:
        """`size`, with the values that this variant's condition fixes."""
        return dims.substitute(size, self.case.when.pinned) if self.case else size

    def volume(self, axes: Iterable[Variable]) -> int:
        return self.estimate(dims.product(axis.extent for axis in axes))

    def expect_many(self, rows: Dim) -> None:
        """Plan for plenty of `rows` where they are dynamic, even if typically few.

        A schedule for many rows is passable for a few, and the reverse is far from true.
        """
        symbols = [symbol for symbol in dims.symbols([rows]) if symbol.name not in self.assumed]
        if symbols and self.estimate(rows) < costs.MANY_ROWS / 4:
            grown = symbols[0].typical * costs.MANY_ROWS // self.estimate(rows)
            self.assumed = {**self.assumed, symbols[0].name: grown}

    def expect_batches(self, sizes: Iterable[Dim]) -> None:
        """Plan for more than a typical batch of 1, whose axis would seem to have no stride."""
        many = {x.name: costs.MANY_ROWS for x in dims.symbols(sizes) if x.typical == 1}
        self.assumed = {**many, **self.assumed}

    def choose(
        self, name: str, options: Sequence[Option], cost: Callable[[Option], float]
    ) -> Option:
        """A special case's choices are its own, and are named after its condition."""
        return self.chooser(f"{self.case.when}:{name}" if self.case else f":{name}", options, cost)

    def decide(self, name: str, likely: bool) -> bool:
        """A choice between yes and no."""
        return self.choose(name, (False, True), lambda answer: answer != likely)

    def expand(
        self, name: str, options: Sequence[Option], cost: Callable[[Option], float]
    ) -> Option:
        """A choice that buys speed with code. The first option has the least."""
        return options[0] if self.is_compact else self.choose(name, options, cost)

    def may_expand(self, name: str, likely: bool) -> bool:
        return self.expand(name, (False, True), lambda answer: answer != likely)

    def do(self, step: Step) -> None:
        step.apply(self.nest)
        self.steps.append(step)

    def split(self, stage: Stage, loop: Loop, factor: int, role: str) -> tuple[Loop, Loop]:
        """`m` becomes `m.role` around `m`."""
        outer = te.unused_name(f"{loop.name}.{role}", (other.name for other in stage.loops))
        self.do(steps.Split(stage.name, loop.name, factor, outer, loop.name))
        return stage.loop(outer), stage.loop(loop.name)

    def fuse(self, stage: Stage, loops: Sequence[Loop]) -> Loop:
        if len(loops) == 1:
            return loops[0]
        names = tuple(loop.name for loop in loops)
        self.do(steps.Fuse(stage.name, names, "_".join(names)))
        return stage.loop("_".join(names))

    def reorder(self, stage: Stage, loops: Sequence[Loop]) -> None:
        if [loop for loop in stage.loops if loop in loops] != list(loops):
            self.do(steps.Reorder(stage.name, tuple(loop.name for loop in loops)))

    def parallelize(self, stage: Stage, loops: Sequence[Loop]) -> None:
        if loops:
            self.do(steps.Parallelize(stage.name, tuple(loop.name for loop in loops)))

    def unroll(self, stage: Stage, loop: Loop) -> None:
        self.do(steps.Unroll(stage.name, loop.name))

    def vectorize(self, stage: Stage, loop: Loop) -> None:
        verb = steps.RFactor if stage.reduces(loop) else steps.Vectorize
        self.do(verb(stage.name, loop.name))

    def compute_at(self, stage: Stage, site: Loop | None) -> None:
        if site is not None:
            self.do(steps.ComputeAt(stage.name, self.nest.owner(site).name, site.name))

    def cache_read(self, stage: Stage, load: te.Load, role: str) -> Stage:
        """The new stage that copies what `load` reads."""
        name = self.fresh_name(f"{load.source.name}.{role}")
        occurrence = [other is load for other in stage.loads(load.source)].index(True)
        self.do(steps.CacheRead(stage.name, load.source.name, name, occurrence))
        return self.nest.stage(name)

    def fresh_name(self, name: str) -> str:
        return te.unused_name(name, [*self.nest.layouts, *(s.name for s in self.nest.stages)])


def loop_of(stage: Stage, axis: Variable) -> Loop:
    """The innermost loop of `axis`."""
    return [loop for loop in stage.loops if loop.axis is axis][-1]
