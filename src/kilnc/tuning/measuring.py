"""What a worker does with a candidate: build it, check its answer, and time it.

A shared machine's speed drifts by more than most schedules differ. So a candidate takes turns with
the untuned kernel, and what counts is the ratio of their times.
"""

from __future__ import annotations

import json
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from kilnc import dims
from kilnc.dtypes import Array
from kilnc.kernels import Kernel
from kilnc.runtime import abi
from kilnc.tuning.operands import Operands, aligned
from kilnc.tuning.tasks import Task, receive

_MOST_COLD_BYTES = 256 << 20  # More than any last cache that two cores could fill.
_SMALLEST_COLD = 4096  # Bytes. Smaller constants may decide what is computed, and stay as they are.
_FILLER = 0x3C  # Repeated, it is an ordinary number in every type.
_TURN_SECONDS = 5e-4
# Pairs of turns, seconds, and the ratio above which a candidate is not worth more of either.
_STAGES = ((1, 0.002, 1.5), (3, 0.015, 1.04), (10, 0.06, 0))
# After so many times a stage's seconds, one more pair is enough: long calls vary less.
_PATIENCE = 6


@dataclass(frozen=True)
class Outcome:
    status: str = "ok"
    seconds: float = 0
    relative: float = 0
    detail: str = ""


class _ColdWeights:
    """As much memory as the model's weights. Each call reads the part that has rested longest."""

    def __init__(self, size: int) -> None:
        self.memory, self._next = aligned(size), 0
        self.memory[...] = _FILLER

    def take(self, size: int) -> int:
        start = self._next if self._next + size <= len(self.memory) else 0
        self._next = start + -(-size // abi.ALIGNMENT) * abi.ALIGNMENT
        return int(self.memory.ctypes.data) + start


_cold_weights = lru_cache(maxsize=1)(_ColdWeights)


class _Caller:
    def __init__(self, task: Task, kernel: Kernel, operands: Operands, sizes: Mapping[str, int]):
        definition, self._launcher = kernel.definition, kernel.link()
        self._buffers = list(map(operands.buffer, definition.arguments, kernel.layouts))
        words = [buffer.ctypes.data for buffer in self._buffers]
        self._words = np.array(words + [sizes[size.name] for size in definition.sizes], np.uint64)
        self._scratch = dims.evaluate(kernel.needs.scratch_bytes(kernel.target.threads), sizes)
        self._weights = _cold_weights(min(task.weight_bytes, _MOST_COLD_BYTES))
        self._cold = [
            (position, size)
            for position, tensor in enumerate(definition.arguments)
            if tensor.name in definition.constants - operands.indices
            and (size := self._buffers[position].nbytes) >= _SMALLEST_COLD
            and size <= len(self._weights.memory)
        ]

    def run(self, operands: Operands) -> None:
        for output in operands.outputs:
            output.view(np.uint8)[...] = _FILLER
        self._launcher.launch(self._words.tobytes(), self._scratch)

    def turn(self) -> float:
        """The median seconds of as many calls as fit."""
        words, times = self._words.copy(), list[float]()
        while sum(times) < _TURN_SECONDS:
            for position, size in self._cold:
                words[position] = self._weights.take(size)
            arguments, start = words.tobytes(), time.perf_counter()
            self._launcher.launch(arguments, self._scratch)
            times.append(time.perf_counter() - start)
        return statistics.median(times)


@lru_cache(maxsize=2)
def _yardsticks(task: Task) -> list[tuple[Operands, _Caller, list[Array]]]:
    found = []
    for sizes in task.sizes:
        operands = Operands(task.definition, sizes, task.target.threads)
        (caller := _Caller(task, task.untuned, operands, sizes)).run(operands)
        found.append((operands, caller, [output.copy() for output in operands.outputs]))
    return found


def build(message: bytes, schedule: str) -> None:
    """Into the cache that the workers share."""
    task = receive(message)
    assert task.untuned.code and task.kernel(json.loads(schedule)).code


@lru_cache(maxsize=256)
def _usual_seconds(task: Task) -> float:
    return sum(caller.turn() for _, caller, _ in _yardsticks(task))


def prepare(message: bytes) -> float:
    """The seconds that one call of the untuned kernel takes, at all its sizes together."""
    _yardsticks(task := receive(message))
    return _usual_seconds(task)


def measure(message: bytes, schedule: str) -> Outcome:
    task = receive(message)
    kernel, seconds, ratios = task.kernel(json.loads(schedule)), 0.0, []
    for sizes, (operands, untuned, expected) in zip(task.sizes, _yardsticks(task), strict=True):
        (caller := _Caller(task, kernel, operands, sizes)).run(operands)
        if difference := operands.difference(expected):
            return Outcome("wrong", detail=difference)
        own, ratio = _take_turns(caller, untuned)
        seconds += own
        ratios.append(ratio)
    return Outcome("ok", seconds, statistics.geometric_mean(ratios))


def _take_turns(candidate: _Caller, untuned: _Caller) -> tuple[float, float]:
    pairs: list[tuple[float, float]] = []
    start = time.perf_counter()
    for count, seconds, hopeless in _STAGES:
        before = len(pairs)
        while (spent := time.perf_counter() - start) < seconds or len(pairs) < count:
            if spent > _PATIENCE * seconds and len(pairs) > before:
                break
            # Each goes first in every second pair.
            order = 1 if len(pairs) % 2 else -1
            ours, theirs = [caller.turn() for caller in (candidate, untuned)[::order]][::order]
            pairs.append((ours, theirs))
        if (ratio := statistics.median(ours / theirs for ours, theirs in pairs)) > hopeless:
            break
    return statistics.median(ours for ours, _ in pairs), ratio
