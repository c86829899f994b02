"""A greedy search for each group's density and each layer's precision, to meet a budget.

A move prunes a group further, drops a block or quantizes a layer. Repeatedly taking the move with
the least error per cost saved gives a path from the original to the smallest model. Errors do not
quite add up, nor do costs, so a few candidates on that path are built and measured.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real

from kilnc.base.errors import ConfigurationError

_MAX_TRIALS = 6


@dataclass(frozen=True)
class Budget:
    drop: float | None = None  # Points of accuracy.
    seconds: float | None = None
    size: float | None = None  # Bytes.
    speedup: float | None = None  # Over the original.

    def __post_init__(self) -> None:
        if self.drop is not None and not (isinstance(self.drop, Real) and math.isfinite(self.drop)):
            raise ConfigurationError(f"`max_drop` must be a number of points, not {self.drop!r}.")
        limits = {"max_latency": self.seconds, "max_size": self.size, "min_speedup": self.speedup}
        for name, limit in limits.items():
            if limit is not None and not (isinstance(limit, Real) and 0 < limit < math.inf):
                raise ConfigurationError(f"`{name}` must be a positive number, not {limit!r}.")

    @property
    def limits_cost(self) -> bool:
        return bool(self.seconds or self.size or self.speedup)

    def usage(self, seconds: float, size: float, speedup: float = 1) -> float:
        """Above 1 for a model that is too slow or too large."""
        shares = seconds / (self.seconds or math.inf), size / (self.size or math.inf)
        return max(*shares, (self.speedup or 0) / speedup)


@dataclass(frozen=True)
class Candidate:
    counts: Mapping[str, int]  # The number of units kept in each group.
    quantized: frozenset[str] = frozenset()
    dropped: int = 0  # The number of blocks, which go in a fixed order.


@dataclass(frozen=True)
class Trial:
    candidate: Candidate
    drop: float | None  # None if it was not scored.
    seconds: float
    size: int
    speedup: float = 1

    def usage(self, budget: Budget) -> float:
        return budget.usage(self.seconds, self.size, self.speedup)

    def meets(self, budget: Budget) -> bool:
        is_accurate = budget.drop is None or self.drop is None or self.drop <= budget.drop
        return self.usage(budget) <= 1 and is_accurate


@dataclass(frozen=True)
class NodeCost:
    """A node's seconds or bytes, which are proportional to the density of each of its groups."""

    node: str
    in_float: float
    in_int8: float
    groups: Sequence[str]
    block: float = math.inf  # The position of its block in that order.


@dataclass(frozen=True)
class SearchSpace:
    sizes: Mapping[str, int]  # Of each group.
    pruning_errors: Mapping[str, Mapping[int, float]]  # By group, then by falling count of units.
    quantization_errors: Mapping[str, float]  # By node. All errors are squared.
    costs: Sequence[NodeCost]
    block_errors: Sequence[float] = ()
    min_dropped: int = 0

    def _cost(self, candidate: Candidate, costs: Sequence[NodeCost]) -> float:
        return sum(
            (cost.in_int8 if cost.node in candidate.quantized else cost.in_float)
            * math.prod(candidate.counts[name] / self.sizes[name] for name in cost.groups)
            for cost in costs
            if cost.block >= candidate.dropped
        )

    def path(self) -> list[tuple[Candidate, float]]:
        """Each candidate with its predicted cost."""
        by_group = {name: [x for x in self.costs if name in x.groups] for name in self.sizes}
        by_node = {cost.node: [cost] for cost in self.costs}
        blocks = range(len(self.block_errors))
        by_block = [[cost for cost in self.costs if cost.block == block] for block in blocks]
        inside = [[k for k, x in by_group.items() if {c.block for c in x} == {b}] for b in blocks]

        def moves(start: Candidate) -> Iterator[tuple[Candidate, float, list[NodeCost]]]:
            for name, error in self.quantization_errors.items():
                if name not in start.quantized and name in by_node:
                    yield replace(start, quantized=start.quantized | {name}), error, by_node[name]
            for name, count in start.counts.items():
                errors = self.pruning_errors[name]
                if fewer := next((other for other in errors if other < count), 0):
                    pruned = replace(start, counts={**start.counts, name: fewer})
                    yield pruned, errors[fewer] - errors[count], by_group[name]
            if (block := start.dropped) < len(self.block_errors):
                # Pruning a block's own groups has already caused part of its error.
                caused = sum(self.pruning_errors[x][start.counts[x]] for x in inside[block])
                error = max(self.block_errors[block] - caused, 0)
                yield replace(start, dropped=block + 1), error, by_block[block]

        counts = {name: next(iter(x)) for name, x in self.pruning_errors.items()}
        current = Candidate(counts, dropped=self.min_dropped)
        path = [(current, self._cost(current, self.costs))]
        while options := [
            (error / saving, saving, moved)
            for moved, error, costs in moves(current)
            if (saving := self._cost(current, costs) - self._cost(moved, costs)) > 0
        ]:
            _, saving, current = min(options, key=lambda option: option[0])
            path.append((current, path[-1][1] - saving))
        return path


def search(
    path: Sequence[tuple[Candidate, float]],
    budget: Budget,
    run_trial: Callable[[Candidate], Trial],
    original_usage: float,
) -> tuple[Trial, list[Trial]]:
    """Bisects `path`. Returns the best trial, or else the closest to the budget, and all trials."""
    costs, trials = [cost for _, cost in path], dict[int, Trial]()
    limits_cost = budget.limits_cost
    low, high = (0 if len(path) > 1 else -1), len(path)  # The answer lies strictly between.
    goal = costs[0] / original_usage if limits_cost else math.sqrt(costs[0] * costs[-1])
    while high - low > 1 and len(trials) < _MAX_TRIALS:
        at = next((index for index in range(low + 1, high) if costs[index] <= goal), high - 1)
        trial = trials[at] = run_trial(path[at][0])
        go_further = trial.usage(budget) > 1 if limits_cost else trial.meets(budget)
        low, high = (at, high) if go_further else (low, at)
        if limits_cost and 0.97 <= trial.usage(budget) <= 1:
            break
        middle = math.sqrt(costs[max(low, 0)] * costs[min(high, len(path) - 1)])
        goal = costs[at] / trial.usage(budget) * 0.99 if limits_cost else middle

    def rank(at: int) -> tuple[float, ...]:
        trial = trials[at]
        objective = trial.seconds if trial.meets(budget) and not limits_cost else trial.drop or 0
        return not trial.meets(budget), max(trial.usage(budget), 1), objective, at

    return trials[min(trials, key=rank)], list(trials.values())
