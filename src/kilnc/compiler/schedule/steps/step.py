"""The base class of steps: a verb, checked fields, and conversion to JSON and to text."""

from __future__ import annotations

from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, ClassVar

from kilnc.base.errors import ScheduleError
from kilnc.compiler.schedule.nest import Loop, Nest, Stage
from kilnc.ir.loops.ir import Kind


@dataclass(frozen=True)
class Step:
    verb: ClassVar[str]
    by_verb: ClassVar[dict[str, type[Step]]] = {}

    def __init_subclass__(cls, verb: str) -> None:
        cls.verb = verb
        Step.by_verb[verb] = cls

    def __post_init__(self) -> None:
        """Steps are written by hand, so a list or a lone name will do for a tuple of names."""
        for field in fields(self):
            value, kind = getattr(self, field.name), str(field.type)
            if kind == "tuple[str, ...]" and isinstance(value, str | list | tuple):
                value = (value,) if isinstance(value, str) else tuple(value)
                is_right = all(isinstance(name, str) for name in value)
            elif kind == "int":
                is_right = isinstance(value, Integral)
                value = int(value) if is_right else value
            else:
                is_right = isinstance(value, str) or (value is None and kind.endswith("None"))
            if not is_right:
                wanted = "a whole number" if kind == "int" else "given by name, as text"
                raise ScheduleError(
                    f"The {field.name} of a {self.verb} must be {wanted}, not {value!r}."
                )
            object.__setattr__(self, field.name, value)

    def apply(self, nest: Nest) -> None:
        raise NotImplementedError

    def to_json(self) -> dict[str, Any]:
        items = vars(self).items()
        plain = {key: list(value) if isinstance(value, tuple) else value for key, value in items}
        return {"step": self.verb, **plain}

    @staticmethod
    def from_json(encoded: dict[str, Any]) -> Step:
        try:
            given = {**encoded}
            return Step.by_verb[given.pop("step")](**given)
        except (KeyError, TypeError):
            known = ", ".join(Step.by_verb)
            raise ScheduleError(f"{encoded!r} is not a step. The steps are: {known}.") from None

    def __str__(self) -> str:
        return f"{self.verb}({', '.join(map(repr, vars(self).values()))})"


def check_unclaimed(nest: Nest, stage: Stage, loop: Loop, verb: str) -> None:
    watched = (ahead for other in nest.stages for at in other.loops for _, ahead in at.prefetches)
    claimed = loop in watched or any(other.site is loop for other in nest.stages)
    if (
        claimed
        or loop.kind is not Kind.SERIAL
        or loop.factored
        or loop.prefetches
        or loop.window
        or loop.depth > 1
    ):
        raise ScheduleError(
            f"Cannot {verb}: another step has used loop {loop.name!r} of {stage.name!r}. "
            f"Put the {verb} before that step."
        )
