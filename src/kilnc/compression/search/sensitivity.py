"""Sensitivity analysis: the output error that quantizing one node, or pruning one group, causes.

Each analysis compiles one model with a switch for each edit, and turns the switches on one by one.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from functools import partial

import numpy as np

from kilnc.base.progress import Progress
from kilnc.compression.data.samples import Samples
from kilnc.compression.evaluate.switches import SwitchedModel
from kilnc.compression.graph.builder import ModelBuilder
from kilnc.compression.graph.network import Network
from kilnc.compression.prune.groups import Group
from kilnc.compression.prune.pruner import Pruner
from kilnc.compression.quantize.qdq import switchable_model
from kilnc.compression.storage.plans import QuantizerPlan

_NODE_BATCHES, _GROUP_BATCHES = 8, 16  # Output error is far less noisy than accuracy.
_GROUP_SAMPLES = 192
# Below 1/8, a group keeps only what its few samples need, and the search trusts that too much.
_DENSITIES = [sixteenths / 16 for sixteenths in range(16, 1, -1)]


def quantization_errors(
    network: Network, plan: QuantizerPlan, samples: Samples, progress: Progress
) -> dict[str, float]:
    """The logits' relative error when each node alone is quantized, the worst first."""
    count = len(plan.nodes)
    model = SwitchedModel(*switchable_model(network, plan), count, samples.at_most(_NODE_BATCHES))
    errors = _each_alone(model, count, partial(progress, "Finding sensitive layers"))
    return dict(sorted(zip(plan.nodes, errors, strict=True), key=lambda pair: -pair[1]))


def pruning_errors(pruner: Pruner, progress: Progress) -> dict[str, dict[int, float]]:
    """For each group and number of kept units: its consumers' squared error, times its gain."""
    groups = list(filter(pruner.is_searchable, pruner.groups.values()))
    errors = {name: {pruner.kept_count(group): 0.0} for name, group in pruner.groups.items()}
    for group, gain in zip(groups, _gains(pruner, groups, progress), strict=True):
        lost = np.cumsum([0, *pruner.evidence(group).elimination[1]]) * gain
        counts = (group.kept_at(density, pruner.lanes) for density in _DENSITIES)
        errors[group.name] = {count: float(lost[len(group) - count]) for count in counts}
    return errors


def _gains(pruner: Pruner, groups: list[Group], progress: Progress) -> list[float]:
    """How much of an error in each group's consumers reaches the outputs.

    This is measured with the less important half of its live units replaced by their means.
    """
    network, builder = pruner.network, ModelBuilder(pruner.network)
    assert pruner.samples is not None
    switches, local_errors = builder.switches(len(groups) + 1), [1e-30] * len(groups)
    # For each input channel of a layer: its switch, of which the last is never on, and its mean.
    indices = {k: np.full(len(x), len(groups)) for k, x in pruner.dependencies.inputs.items()}
    means = {name: np.zeros(len(channels), np.float32) for name, channels in indices.items()}
    for index, group in enumerate(groups):
        ranking, statistics = pruner.ranking(group), pruner.evidence(group).readers
        variances = (x.variances.reshape(len(group), -1).sum(1) for x in statistics)
        live = ranking[sum(variances, np.zeros(len(group)))[ranking] > 0]
        half = live[: (len(live) + 1) // 2]
        for (name, channels), consumer in zip(group.consumers.items(), statistics, strict=True):
            indices[name][channels[half]], means[name][channels.ravel()] = index, consumer.mean
            rows = np.arange(channels.size).reshape(channels.shape)[half]
            local_errors[index] += consumer.harm(rows.ravel())
    for name, node in deepcopy(network.nodes).items():
        if name in indices and (layer := network.layers[name]):
            is_on = builder.switch(switches, network.along_channels(layer, indices[name]))
            mean = builder.constant("mean", network.along_channels(layer, means[name]))
            node.input[0] = builder.compute("Where", [is_on, mean, node.input[0]], "masked")
        builder.nodes.append(node)
    model = SwitchedModel(
        builder, switches, len(groups) + 1, pruner.samples.at_most(_GROUP_BATCHES, _GROUP_SAMPLES)
    )
    errors = _each_alone(model, len(groups), partial(progress, "Finding sensitive channels"))
    return list(np.square(errors) / local_errors)


def _each_alone(model: SwitchedModel, count: int, step: Callable[[int, int], None]) -> list[float]:
    errors = []
    for switch in range(count):
        step(switch, count)
        errors.append(model.error([switch]))
    return errors
