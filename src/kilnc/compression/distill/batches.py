"""Shuffling and batching for training. Only equal shapes are stacked, so nothing is padded."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from kilnc.base.dtypes import Array
from kilnc.compression.data.batching import can_stack, stack
from kilnc.compression.data.samples import Arrays, Samples, Spool
from kilnc.compression.graph.network import Network

_MAX_HELD_OUT = 128

Step = list[list[int]]  # Stacks of batch numbers. A step accumulates the stacks' gradients.


class TrainingBatches:
    def __init__(self, samples: Samples, network: Network, size: int) -> None:
        self._feeds, self._size = Spool(batch.feeds for batch in samples), size
        self._sizes = [batch.size for batch in samples]
        self._shapes = [tuple(x.shape for x in batch.feeds.values()) for batch in samples]
        self.can_stack = can_stack(network, samples)
        order = np.random.default_rng(0).permutation(len(samples)).tolist()
        held = min(len(order) // 10, math.ceil(_MAX_HELD_OUT / self._sizes[0]))
        self._trained = order[held:]
        self.held_out = self._stacked(order[:held] or order)
        self._partners = self._by_shape(self._trained)

    def _by_shape(self, numbers: Sequence[int]) -> dict[object, list[int]]:
        buckets: dict[object, list[int]] = defaultdict(list)
        for number in numbers:
            buckets[self._shapes[number]].append(number)
        return buckets

    def _stacked(self, numbers: Sequence[int]) -> Step:
        buckets = self._by_shape(numbers).values()
        limit = max(self._size // self._sizes[0], 1) if self.can_stack else 1
        return [
            bucket[at : at + limit] for bucket in buckets for at in range(0, len(bucket), limit)
        ]

    def count(self, numbers: list[int]) -> int:
        return sum(self._sizes[number] for number in numbers)

    def epoch(self, number: int) -> list[Step]:
        random, steps = np.random.default_rng(number), list[Step]([[]])
        stacks = self._stacked(random.permutation(self._trained).tolist())
        for at in random.permutation(len(stacks)):
            if sum(map(self.count, steps[-1])) >= self._size:
                steps.append([])
            steps[-1].append(stacks[at])
        return steps

    def forever(self) -> Iterator[Step]:
        return itertools.chain.from_iterable(map(self.epoch, itertools.count()))

    def feeds(self, numbers: list[int]) -> Arrays:
        return stack([self._feeds[number] for number in numbers])

    def mixed(self, numbers: list[int], limit: float, random: np.random.Generator) -> Arrays:
        """Mixup: each sample takes a share, up to `limit`, from a random other sample."""
        partners = [random.choice(self._partners[self._shapes[number]]) for number in numbers]
        pairs = zip(numbers, partners, strict=True)
        return stack([_mix(self._feeds[x], self._feeds[y], limit, random) for x, y in pairs])


def _mix(first: Arrays, second: Arrays, limit: float, random: np.random.Generator) -> Arrays:
    """Floats are blended. Tokens are swapped, at the same positions in all inputs of a shape."""
    share, shapes = random.uniform(0, limit), dict.fromkeys(x.shape for x in first.values())
    swapped = {shape: random.random(shape) < share * (len(shape) > 1) for shape in shapes}

    def mix(base: Array, other: Array) -> Array:
        if base.dtype.kind == "f" and np.isfinite([base, other]).all():
            return np.asarray(base + (other - base) * share, base.dtype)
        return np.where(swapped[base.shape], other, base)

    return {name: mix(array, second[name]) for name, array in first.items()}
