"""Residual blocks, which are dropped whole: `x + f(x)` becomes `x`.

With little data that can cost less accuracy, for the time saved, than thinning all layers alike
(Wang and Wu, "Practical Network Acceleration with Tiny Sets", 2022).
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass

import numpy as np

from kilnc.base.dtypes import Array
from kilnc.base.progress import Progress
from kilnc.compression.data.samples import Samples
from kilnc.compression.evaluate.switches import SwitchedModel
from kilnc.compression.graph.builder import ModelBuilder
from kilnc.compression.graph.execution import Probe
from kilnc.compression.graph.network import Network

_RANKED_BATCHES, _RANKED_SAMPLES = 24, 192


@dataclass(frozen=True)
class Block:
    shortcut: str  # x
    branch: str  # f(x)
    nodes: frozenset[str]  # Those of f that nothing else needs.
    products: int  # In its layers.


def find_blocks(network: Network) -> dict[str, Block]:
    """By the name of each one's Add."""
    blocks = {}
    for name, node in network.nodes.items():
        if node.op_type != "Add" or not all(map(network.is_activation, node.input)):
            continue
        for shortcut, branch in node.input, node.input[::-1]:
            nodes = _only_for(network, name, branch, shortcut)
            layers = [x for x in nodes if x in network.layers and network.layers[x].activation]
            keeps_shape = network.tensors[shortcut].shape == network.tensors[node.output[0]].shape
            if layers and keeps_shape and not nodes.isdisjoint(network.consumers[shortcut]):
                blocks[name] = Block(shortcut, branch, nodes, sum(map(network.products, layers)))
    return blocks


def _only_for(network: Network, add: str, branch: str, shortcut: str) -> frozenset[str]:
    """The nodes that are dead once `add` no longer reads `branch`."""
    dead, waiting = {add}, [branch]
    while waiting:
        if (name := network.producers.get(waiting.pop())) and name not in dead:
            results = set(filter(None, network.nodes[name].output))
            is_needed = shortcut in results or not results.isdisjoint(network.outputs)
            if not is_needed and all(dead.issuperset(network.consumers[x]) for x in results):
                dead.add(name)
                waiting += network.nodes[name].input
    return frozenset(dead - {add})


def _branch_means(
    network: Network, blocks: Mapping[str, Block], samples: Samples
) -> dict[str, Array]:
    """By channel. The refit restores these, so their loss does not count against a block."""
    views = {}
    for name, block in blocks.items():
        is_image = any(network.nodes[node].op_type == "Conv" for node in block.nodes)
        rank = network.tensors[block.branch].rank
        views[name] = block.branch, 1 if is_image and rank > 3 else rank - 1
    probe, sums = Probe(network, views.values(), samples.shapes, only=True), dict[str, Array]()
    for batch in samples:
        tensors = probe(batch.feeds)
        for name, view in views.items():
            mean = tensors[view].mean(tuple(range(tensors[view].ndim - 1)))
            is_fixed = isinstance(network.tensors[view[0]].shape[view[1]], int)
            sums[name] = sums.get(name, 0) + (mean if is_fixed else mean.mean())
    return {
        name: (sums[name] / len(samples)).reshape(-1, *[1] * (network.tensors[x].rank - 1 - axis))
        for name, (x, axis) in views.items()
    }


def elimination(
    network: Network, blocks: Mapping[str, Block], samples: Samples, progress: Progress
) -> Iterator[tuple[str, float]]:
    """The order in which to drop the blocks, and the squared error that each then adds.

    A block matters more once its neighbours are gone, so the cheapest is measured again first.
    """
    names, builder = list(blocks), ModelBuilder(network)
    samples = samples.at_most(_RANKED_BATCHES, _RANKED_SAMPLES)
    means = _branch_means(network, blocks, samples)
    switches = builder.switches(len(names))
    for name, node in deepcopy(network.nodes).items():
        builder.nodes.append(node)
        if name in blocks:
            result, node.output[0] = node.output[0], builder.unique_name(node.output[0])
            is_dropped = builder.switch(switches, names.index(name))
            mean = builder.constant("mean", means[name])
            without = builder.compute("Add", [blocks[name].shortcut, mean], "without")
            builder.add_node("Where", [is_dropped, without, node.output[0]], result)
    model = SwitchedModel(builder, switches, len(names), samples)
    # Each entry has the error added for each product saved, and how many were gone at the time.
    queue, dropped, total = [(-np.inf, at, -1, 0.0) for at in range(len(names))], list[int](), 0.0
    while queue:
        progress("Ranking blocks", len(dropped), len(names))
        _, at, gone, added = heapq.heappop(queue)
        if gone == len(dropped):
            dropped, total = [*dropped, at], total + added
            yield names[at], max(added, 0)
        else:
            added = model.error([*dropped, at]) ** 2 - total
            heapq.heappush(
                queue, (added / (blocks[names[at]].products or 1), at, len(dropped), added)
            )
