"""Following a model's instructions at one set of sizes, which gives the launches of a call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from kilnc.runtime.gpu.device import Device, Launch, Memory
from kilnc.runtime.gpu.kernels import FAULT_WORDS, LoadedKernel, evaluator

_LARGEST_DEFINED_SIZE = 1 << 31
_GROWTH = 1.25  # So that sizes that creep upward do not move the arena on every call.


@dataclass(frozen=True)
class Program:
    """What all calls of a model share."""

    device: Device
    instructions: list[list[Any]]  # As `codegen/gpu/driver.py` writes them.
    kernels: dict[int, LoadedKernel]  # By the number of an instruction.
    weights: Memory

    @property
    def can_fault(self) -> bool:
        return any(own[0] == "launch" and own[-1] for own in self.instructions)


@dataclass(eq=False)
class StepFailed(Exception):
    number: int
    sizes: dict[str, int]
    fault: tuple[int, int] | None = None  # A bad index, and the size of its axis.


@dataclass
class Plan:
    sizes: dict[str, int]
    launches: list[tuple[int, list[Launch]]] = field(default_factory=list)  # With their steps.
    begun: int = 0  # How many had to run while it was made, since a size depends on them.
    replay: Callable[[], None] | None = None

    @property
    def remaining(self) -> list[Launch]:
        return [launch for _, own in self.launches[self.begun :] for launch in own]


class Arena:
    """The device's memory for one call at a time, and the plans that point into it."""

    def __init__(self, program: Program) -> None:
        self.program, self.device, self._can_fault = program, program.device, program.can_fault
        self.plans: dict[object, Plan] = {}
        self._parts = {("weights", 0): program.weights}
        self._faults = self.device.allocate(8 * FAULT_WORDS * len(program.instructions))
        self.device.fill(self._faults, 0)

    def reserve(self, space: str, number: int, size: int) -> int:
        """Gives its address."""
        held = self._parts.get((space, number))
        if held is None or held.size < size:
            size, held = max(size, int(held.size * _GROWTH) if held else 0), None
            self.plans.clear()
            self._parts.pop((space, number), None)  # First, since there may be no room for both.
            self._parts[space, number] = self.device.allocate(size)
        return self.address(space, number)

    def address(self, space: str, number: int) -> int:
        return self._parts[space, number].address

    def check_indices(self, sizes: dict[str, int]) -> None:
        if not self._can_fault:
            return
        words = self.device.download(self._faults.address, self._faults.size // 8, np.int64)
        if len(failed := np.flatnonzero(words[::FAULT_WORDS])):
            self.device.fill(self._faults, 0)
            _, index, extent = words.reshape(-1, FAULT_WORDS)[failed[0]].tolist()
            raise StepFailed(int(failed[0]), sizes, (index, extent))

    def make_plan(self, sizes: dict[str, int]) -> Plan:
        self._follow(range(len(self.program.instructions)), plan := Plan(dict(sizes)))
        return plan

    def _follow(self, numbers: Sequence[int], plan: Plan) -> None:
        instructions, steps = self.program.instructions, iter(numbers)
        evaluate = evaluator(plan.sizes)

        def address(space: str, number: int, offset: Any) -> int:
            return self.address(space, number) + evaluate(offset)

        for number in steps:
            match instructions[number]:
                case "check", margins if any(evaluate(margin) < 0 for margin in margins):
                    raise StepFailed(number, plan.sizes)
                case "reserve", block, size:
                    self.reserve("block", block, max(evaluate(size), 0))
                case "launch", buffers, names, scratch, _:
                    words = [self._faults.address + 8 * FAULT_WORDS * number]
                    words += [address(*one) if one else 0 for one in (scratch, *buffers)]
                    words += [plan.sizes[name] for name in names]
                    own = self.program.kernels[number].launches(words, evaluate)
                    plan.launches.append((number, own))
                case "read_size", name, source:
                    self.device.launch(plan.remaining)
                    plan.begun = len(plan.launches)
                    self.check_indices(plan.sizes)
                    plan.sizes[name] = self.device.download(address(*source), 1, np.int64).item()
                    if not 0 <= plan.sizes[name] < _LARGEST_DEFINED_SIZE:
                        raise StepFailed(number, plan.sizes)
                case "repeat", counter, count:
                    end = instructions.index(["end_repeat"], number)
                    body = list(islice(steps, end - number))
                    for turn in range(evaluate(count)):
                        plan.sizes[counter] = turn
                        self._follow(body, plan)
