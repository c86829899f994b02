"""`Schedule`: lists of steps as plain data, with a variant for each range of dynamic sizes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kilnc.base import dims
from kilnc.base.dims import Condition, Symbol
from kilnc.base.errors import ScheduleError
from kilnc.compiler.schedule import lowering
from kilnc.compiler.schedule.definition import Definition
from kilnc.compiler.schedule.nest import Nest
from kilnc.compiler.schedule.steps import Step, StoreAs
from kilnc.ir.layout import Layout
from kilnc.ir.loops import Function, ir


@dataclass(frozen=True)
class Variant:
    steps: tuple[Step, ...]
    when: Condition = dims.ALWAYS  # On the kernel's sizes.

    def apply(self, definition: Definition) -> Nest:
        nest = Nest(definition)
        for step in self.steps:
            step.apply(nest)
        return nest


@dataclass(frozen=True)
class Schedule:
    """A call runs the first variant whose condition holds, or else the last."""

    variants: tuple[Variant, ...]

    @staticmethod
    def of(*steps: Step) -> Schedule:
        return Schedule((Variant(steps),))

    @staticmethod
    def given(written: ScheduleLike, sizes: Sequence[Symbol] = ()) -> Schedule:
        """From a list of steps, of their JSON forms, or of the variants that `to_json` gives."""
        if isinstance(written, Schedule):
            return written
        if not isinstance(written, list | tuple):
            raise ScheduleError(f"A schedule is a list of steps, not {type(written).__name__}.")
        items: list[Any] = list(written)
        if not any(isinstance(item, dict) and "steps" in item for item in items):
            return Schedule.of(*(x if isinstance(x, Step) else Step.from_json(x) for x in items))
        try:
            return Schedule.from_json(items, sizes)
        except (KeyError, TypeError, ValueError):
            raise ScheduleError(
                "Each variant of a schedule needs `when` and `steps`, as to_json writes them."
            ) from None

    def layouts(self, definition: Definition) -> dict[str, Layout]:
        """How the kernel expects its arguments, once the schedule has laid out constants."""
        found = []
        for variant in self.variants:
            steps = (step for step in variant.steps if isinstance(step, StoreAs))
            own = tuple(step for step in steps if step.tensor in definition.layouts)
            found.append(Variant(own).apply(definition).layouts)
        return _common(found)

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {
                "when": [dims.encode(margin) for margin in variant.when.margins],
                "steps": [step.to_json() for step in variant.steps],
            }
            for variant in self.variants
        ]

    @staticmethod
    def from_json(encoded: list[dict[str, Any]], sizes: Sequence[Symbol] = ()) -> Schedule:
        return Schedule(
            tuple(
                Variant(
                    tuple(map(Step.from_json, variant["steps"])),
                    Condition.of(dims.decode(margin, sizes) for margin in variant["when"]),
                )
                for variant in encoded
            )
        )

    def __str__(self) -> str:
        *guarded, last = self.variants
        if not guarded:
            return "\n".join(map(str, last.steps))
        titles = [*(f"when {variant.when}:" for variant in guarded), "otherwise:"]
        return "\n".join(
            "\n  ".join([title, *map(str, variant.steps)])
            for title, variant in zip(titles, self.variants, strict=True)
        )


ScheduleLike = Schedule | Sequence[Step | dict[str, Any]]


def lower(definition: Definition, schedule: Schedule, lanes: int) -> Function:
    nests = [(variant.when, variant.apply(definition)) for variant in schedule.variants]
    return lower_nests(definition, nests, lanes)


def lower_nests(
    definition: Definition, nests: Sequence[tuple[Condition, Nest]], lanes: int
) -> Function:
    """Lowers variants whose steps are applied already."""
    if definition.loops:
        return definition.loops
    layouts = _common([nest.layouts for _, nest in nests])
    buffers = {
        tensor.name: ir.Buffer(
            tensor.name,
            (layouts[tensor.name].elements,),
            tensor.dtype,
            ir.Scope.ARGUMENT,
            has_slack=layouts[tensor.name].has_slack,
        )
        for tensor in definition.arguments
    }
    *guarded, (_, last) = nests
    body = lowering.lower(last, buffers, lanes)
    for when, nest in reversed(guarded):
        if unknown := set(dims.symbols(when.margins)) - set(definition.sizes):
            raise ScheduleError(
                f"A variant tests {unknown.pop()}, which is no size of the kernel. "
                f"Its sizes are: {', '.join(map(str, definition.sizes)) or 'none'}."
            )
        own = lowering.lower(nest, buffers, lanes)
        body = ir.branch(when, ir.substitute(own, when.pinned) if when.pinned else own, body)
    return Function(tuple(buffers.values()), definition.sizes, body)


def _common(found: list[dict[str, Layout]]) -> dict[str, Layout]:
    if any(layouts != found[0] for layouts in found):
        raise ScheduleError("All variants of a schedule must store each constant the same way.")
    return found[0]
