"""The pruner's `rank` methods, which score a group's units. The lowest are pruned first."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kilnc.base.dtypes import Array
from kilnc.base.errors import InputError
from kilnc.base.progress import Progress
from kilnc.compression.config.methods import register_method
from kilnc.compression.data.samples import Samples
from kilnc.compression.graph.execution import Probe, View
from kilnc.compression.graph.influence import Influence
from kilnc.compression.graph.moments import MAX_FEATURES, Moments, sample_rows
from kilnc.compression.graph.network import Network
from kilnc.compression.prune.groups import Group

_ROUNDS = 24
_DAMPING = 1e-2


@dataclass(frozen=True)
class ConsumerStatistics:
    """A layer that sums over a group's channels, which are listed unit by unit."""

    weights: Array  # A row per channel, scaled so that the layer's output has a variance of 1.
    mean: Array
    covariance: Array  # Or just its diagonal, if there are too many channels.
    rows: float = math.inf  # That these were measured on.

    @property
    def variances(self) -> Array:
        return np.diag(self.covariance) if self.covariance.ndim > 1 else self.covariance

    @property
    def expected_covariance(self) -> Array:
        """On fresh data. With few rows, correlations are chance, and rare features seem dead.

        A classifier's last channels each fire for a few classes, which the data may lack.
        """
        doubt, covariance = 1 / (1 + (self.rows / len(self.mean)) ** 2), self.covariance
        identity = np.eye(len(covariance)) if covariance.ndim > 1 else 1
        shrunk: Array = (1 - doubt) * covariance + doubt * self.variances.mean() * identity
        return shrunk

    def harm(self, channels: Array) -> float:
        """The share of the output's variance that is lost if `channels` become their means."""
        weights = self.weights[channels]
        if self.covariance.ndim == 1:
            return float(self.covariance[channels] @ np.square(weights).sum(1))
        return float((self.covariance[np.ix_(channels, channels)] @ weights * weights).sum())


@dataclass
class Evidence:
    """The argument of a `rank` method. The statistics of `readers` are observed on first use."""

    count: int  # Of units.
    weights: list[Array]  # For each producer and consumer of the group: a row per unit.
    observe: Callable[[], list[ConsumerStatistics]]

    @cached_property
    def readers(self) -> list[ConsumerStatistics]:
        """The group's consumers. Users' methods know them by this name."""
        return self.observe()

    @cached_property
    def elimination(self) -> tuple[Array, Array]:
        """The order in which to prune the units, and the error that each adds after a refit.

        This is Optimal Brain Surgeon, with a few units removed in each round.
        """
        solvers = [_Solver(consumer, self.count) for consumer in self.readers]
        left, order, losses = np.arange(self.count), list[int](), list[float]()
        while len(left):
            costs = sum((solver.saliencies() for solver in solvers), np.zeros(len(left)))
            pruned = np.argsort(costs, kind="stable")[: math.ceil(self.count / _ROUNDS)]
            lost = sum(solver.remove(pruned) for solver in solvers)
            order, left = order + left[pruned].tolist(), np.delete(left, pruned)
            losses += [lost / len(pruned)] * len(pruned)
        return np.array(order), np.array(losses)


class _Solver:
    def __init__(self, consumer: ConsumerStatistics, count: int) -> None:
        self.weights, covariance = consumer.weights.astype(np.float64), consumer.expected_covariance
        self.width = len(self.weights) // count
        if covariance.ndim == 1:  # Channels are then taken to be uncorrelated.
            self.saliency = (covariance * np.square(self.weights).sum(1)).reshape(count, -1).sum(1)
            self.inverse = None
            return
        damping = _DAMPING * np.diag(covariance) + 1e-6 * np.diag(covariance).mean() + 1e-20
        self.inverse = np.linalg.inv(covariance + np.diag(damping))

    def saliencies(self) -> Array:
        if self.inverse is None:
            return self.saliency  # type: ignore[no-any-return]
        each = np.arange(count := len(self.weights) // self.width)
        blocks = self.inverse.reshape(count, self.width, count, self.width)[each, :, each]
        weights = self.weights.reshape(count, self.width, -1)
        return (np.linalg.inv(blocks) @ weights * weights).sum((1, 2))  # type: ignore[no-any-return]

    def remove(self, units: Array) -> float:
        if self.inverse is None:
            lost, self.saliency = self.saliency[units].sum(), np.delete(self.saliency, units)
            return float(lost)
        gone = (units[:, None] * self.width + np.arange(self.width)).ravel()
        kept = np.delete(np.arange(len(self.weights)), gone)
        block, cross = np.linalg.inv(self.inverse[np.ix_(gone, gone)]), self.inverse[:, gone][kept]
        lost = (block @ self.weights[gone] * self.weights[gone]).sum()
        self.weights = self.weights[kept] - cross @ (block @ self.weights[gone])
        self.inverse = self.inverse[np.ix_(kept, kept)] - cross @ block @ cross.T
        return float(lost)


def _by_norm(evidence: Evidence, order: int) -> Array:
    """Norms are normalized per layer, so that each layer counts equally."""
    norms = [np.linalg.norm(weights, order, axis=1) for weights in evidence.weights]
    return sum((x / (x.mean() or 1) for x in norms), np.zeros(evidence.count))


@register_method("pruner", "l1")
def l1(evidence: Evidence) -> Array:
    return _by_norm(evidence, 1)


@register_method("pruner", "l2")
def l2(evidence: Evidence) -> Array:
    return _by_norm(evidence, 2)


@register_method("pruner", "reconstruction")
def reconstruction(evidence: Evidence) -> Array:
    return np.argsort(evidence.elimination[0])


class EvidenceCollector:
    """Runs the data through the model once, the first time that a method needs statistics."""

    def __init__(
        self,
        network: Network,
        groups: Iterable[Group],
        samples: Samples | None,
        progress: Progress,
        influences: Callable[[], Mapping[str, Influence]],
    ) -> None:
        """`influences` are those of the consumers' results, by layer."""
        self._network, self._samples, self._progress = network, samples, progress
        self._consumers = {x: network.layers[x] for group in groups for x in group.consumers}
        self._influences = influences

    def evidence(self, group: Group) -> Evidence:
        layers, weights = self._network.layers, self._network.finite_weights
        producers = [(layers[name], channels) for name, channels in group.producers.items()]
        consumers = [(layers[name], channels) for name, channels in group.consumers.items()]
        rows = [layer.by_output(weights(layer))[channels] for layer, channels in producers]
        rows += [layer.by_input(weights(layer))[channels] for layer, channels in consumers]
        return Evidence(
            len(group),
            [matrix.reshape(len(group), -1) for matrix in rows],
            lambda: [self._statistics(name, x.ravel()) for name, x in group.consumers.items()],
        )

    def _statistics(self, name: str, channels: Array) -> ConsumerStatistics:
        layer = self._consumers[name]
        weights = layer.by_input(self._network.finite_weights(layer))
        if influence := self._influences().get(name):
            weights = weights @ influence.directions
        moments = self._moments[layer.activation, layer.channel_axis]
        covariance, mean = moments.covariance, moments.mean
        if layer.groups > 1 and covariance.ndim > 1:  # Other groups' channels cannot compensate.
            member = np.arange(len(weights)) * layer.groups // len(weights)
            covariance = covariance * (member[:, None] == member)
        variance = ConsumerStatistics(weights, mean, covariance).harm(np.arange(len(weights))) or 1
        block = covariance[np.ix_(*[channels] * covariance.ndim)]
        scaled = weights[channels] / math.sqrt(variance)
        return ConsumerStatistics(scaled, mean[channels], block, moments.count)

    @cached_property
    def _moments(self) -> dict[View, Moments]:
        if self._samples is None:
            raise InputError("Ranking channels by activations needs data. Give some, or use `l1`.")
        views = {name: (x.activation, x.channel_axis) for name, x in self._consumers.items()}
        widths = {views[name]: layer.input_channels for name, layer in self._consumers.items()}
        tokens = {views[name]: influence.tokens for name, influence in self._influences().items()}
        moments = {view: Moments(view[0], n, n > MAX_FEATURES) for view, n in widths.items()}
        self._progress("Compiling", 0, 1)
        probe, random = Probe(self._network, widths, self._samples.shapes), np.random.default_rng(0)
        batches = self._samples.with_progress(self._progress, "Ranking channels")
        for number, batch in enumerate(batches):
            for view, values in probe(batch.feeds).items():
                rows = values.reshape(-1, widths[view])
                chosen = sample_rows(len(rows), len(self._samples), random)
                weights = tokens[view][number][chosen] if view in tokens else None
                moments[view].add(rows[chosen], weights)
        return moments
