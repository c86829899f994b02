"""What all steps share: a verb, and a form as JSON and as text."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from kilnc.errors import ScheduleError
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


def check_unclaimed(nest: Nest, stage: Stage, loop: Loop, verb: str) -> None:
    watched = (ahead for other in nest.stages for at in other.loops for _, ahead in at.prefetches)
    claimed = loop in watched or any(other.site is loop for other in nest.stages)
    if claimed or loop.kind is not Kind.SERIAL or loop.factored or loop.prefetches:
        raise ScheduleError(
            f"Cannot {verb}: another step has used loop {loop.name!r} of {stage.name!r}. "
            f"Put the {verb} before that step."
        )
