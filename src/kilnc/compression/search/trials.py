"""Running the greedy search on a model: measuring its search space, and building each candidate."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

from kilnc.compiler.onnx import SourceModel
from kilnc.compiler.onnx.protos import node_name
from kilnc.compression.graph.network import Network
from kilnc.compression.pipeline import Pipeline, as_source
from kilnc.compression.prune.pruner import Pruner
from kilnc.compression.quantize.qdq import quantize_model
from kilnc.compression.search.greedy import Budget, Candidate, NodeCost, SearchSpace, Trial, search
from kilnc.compression.search.sensitivity import pruning_errors, quantization_errors
from kilnc.compression.storage.onnx_files import stored_bytes
from kilnc.compression.storage.plans import QuantizerPlan
from kilnc.measure.profile import step_seconds


def best_trial(pipeline: Pipeline, pruner: Pruner | None, quantizes: bool, budget: Budget) -> Trial:
    """Time and size do not depend on the weights, so a limit on them needs no refit or score."""
    scorer = pipeline.scorer
    assert scorer is not None
    full_plan = pipeline.calibrate(pipeline.network, is_trial=True) if quantizes else None
    path = _search_space(pipeline, pruner, full_plan, budget).path()
    baseline = pipeline.benchmark({"original": pipeline.original}).seconds("original")

    def build(candidate: Candidate) -> SourceModel:
        network, plan = pipeline.network, full_plan
        if pruner and not (pruning := pruner.plan(candidate.counts, candidate.dropped)).is_empty:
            if budget.limits_cost:
                proto = pruner.apply(pruning, refits=False)
            else:
                proto = pipeline.apply_pruner(pruner, pruning)[0]
            network = pipeline.network_of(proto)
            plan = pipeline.calibrate(network, is_trial=True) if candidate.quantized else None
        plan = plan.without(float_nodes(network, plan, candidate)) if plan else QuantizerPlan()
        return as_source(quantize_model(network, plan))

    def run_trial(candidate: Candidate) -> Trial:
        model = pipeline.compile(source := build(candidate))
        # The machine's speed drifts, so each candidate is timed against the original.
        timings = pipeline.benchmark({"original": pipeline.original, "new": model})
        gain = timings.speedup("new", over="original")
        drop = None if budget.limits_cost else scorer.drop(model)
        return Trial(candidate, drop, baseline / gain, stored_bytes(source), gain)

    def row(trial: Trial) -> dict[str, Any]:
        groups = pruner.groups.values() if pruner else ()
        densities = [trial.candidate.counts[group.name] / len(group) for group in groups] or [1]
        return {
            "density": sum(densities) / len(densities),
            "dropped_blocks": trial.candidate.dropped,
            "quantized_layers": len(trial.candidate.quantized),
            "seconds": trial.seconds,
            "bytes": trial.size,
            "chosen": trial is best,
        } | ({} if trial.drop is None else {"accuracy": scorer.baseline - trial.drop})

    usage = budget.usage(baseline, stored_bytes(pipeline.source))
    best, trials = search(path, budget, run_trial, usage)
    listed = [best] if budget.limits_cost else sorted(trials, key=lambda trial: -trial.seconds)
    pipeline.report["trials"] = list(map(row, listed))
    return best


def float_nodes(network: Network, plan: QuantizerPlan, candidate: Candidate) -> list[str]:
    """Any node but a layer is quantized only if quantized layers read or produce its inputs."""
    layers = [network.nodes[name] for name in candidate.quantized if name in network.nodes]
    tensors = {tensor for node in layers for tensor in (*node.input, *node.output)}
    sharing = {name for name, entry in plan.nodes.items() if tensors.issuperset(entry.tensors)}
    quantized = candidate.quantized | (sharing - network.layers.keys())
    return [name for name in plan.nodes if name not in quantized]


def _search_space(
    pipeline: Pipeline, pruner: Pruner | None, plan: QuantizerPlan | None, budget: Budget
) -> SearchSpace:
    network, progress, groups = pipeline.network, pipeline.progress, pruner.groups if pruner else {}
    errors = quantization_errors(network, plan, pipeline.any_samples, progress) if plan else {}
    if budget.size and not (budget.seconds or budget.speedup):
        int8 = {name: float(math.prod(x.weight_shape)) for name, x in network.layers.items()}
        float32 = {name: 4 * size for name, size in int8.items()}
    else:
        float32 = _node_seconds(pipeline, network.source)
        int8 = _node_seconds(pipeline, as_source(quantize_model(network, plan))) if plan else {}
    blocks: dict[str, float] = {}
    if pruner:
        fixed = pruner.block_share < 1
        blocks = pruner.cheapest_blocks(
            pruner.dropped_count if fixed else len(pruner.blocks) * 2 // 3
        )
    nodes = [pruner.blocks[name].nodes for name in blocks] if pruner else []
    costs = []
    for name, node in network.nodes.items():
        if (cost := float32.get(name)) is not None:
            tensors = {*node.input, *node.output}
            touched = [group.name for group in groups.values() if tensors & set(group.tensors)]
            block = next((at for at, own in enumerate(nodes) if name in own), math.inf)
            costs.append(NodeCost(name, cost, int8.get(name, cost), touched, block))
    return SearchSpace(
        {name: len(group) for name, group in groups.items()},
        pruning_errors(pruner, progress) if pruner else {},
        {name: error**2 for name, error in errors.items() if name in network.layers},
        costs,
        list(blocks.values()),
        pruner.dropped_count if pruner else 0,
    )


def _node_seconds(pipeline: Pipeline, source: SourceModel) -> dict[str, float]:
    """A kernel's time is charged to its last layer, or else its last MatMul or other node."""
    network, seconds = pipeline.network, defaultdict[str, float](float)
    names = {node_name(node): name for name, node in network.nodes.items()}
    for nodes, spent in step_seconds(pipeline.compile(source), pipeline.any_samples.first.feeds):
        fused = [names[node] for node in nodes if node in names]
        matmuls = [name for name in fused if network.nodes[name].op_type == "MatMul"]
        for name in ([name for name in fused if name in network.layers] or matmuls or fused)[-1:]:
            seconds[name] += spent
    return dict(seconds)
