"""The analytic chooser: each open choice goes to the option that its sketch estimates cheapest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from kilnc.schedule.definition import Definition
from kilnc.schedule.plans import Schedule, Variant
from kilnc.schedule.sketches import Chooser, Draft, sketch
from kilnc.target import Target

Option = TypeVar("Option")


def cheapest(name: str, options: Sequence[Option], cost: Callable[[Option], float]) -> Option:
    return min(options, key=cost)


def choose_schedule(definition: Definition, target: Target, choose: Chooser = cheapest) -> Schedule:
    """A schedule for typical sizes, behind variants for the sizes that its sketches single out."""
    general = Draft(definition, target, choose)
    sketch(general)
    variants = []
    for case in general.special_cases:
        special = Draft(definition, target, choose, case, general.packed)
        sketch(special)
        if special.steps != general.steps:
            variants.append(Variant(tuple(special.steps), case.when))
    return Schedule((*variants, Variant(tuple(general.steps))))
