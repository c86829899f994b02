"""Finding the cold kernels: those that take longer to optimize than that could ever save."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable

from kilnc.base import dims
from kilnc.base.target import Target
from kilnc.compiler import costs, ops
from kilnc.compiler.graph.fusion.bodies import Body
from kilnc.compiler.graph.nodes import Node, Operation
from kilnc.compiler.graph.operator_analysis import OperatorKind


def cold_roots(bodies: Iterable[Body], target: Target) -> set[Node]:
    """The cheapest kernels, as many as make up a small share of the graph's estimated time."""
    by_kernel: dict[Hashable, list[Body]] = defaultdict(list)
    for body in bodies:
        by_kernel[body.signature].append(body)
    kernels = [(len(calls) * _cycles(calls[0], target), calls) for calls in by_kernel.values()]
    budget, cold = costs.COLD_SHARE * sum(cycles for cycles, _ in kernels), set[Node]()
    for cycles, calls in sorted(kernels, key=lambda kernel: kernel[0]):
        if (budget := budget - cycles) < 0:
            break
        cold.update(body.root for body in calls)
    return cold


def _cycles(body: Body, target: Target) -> float:
    """Arithmetic plus memory traffic, at the typical sizes."""
    core = target.core
    operations = sum(map(_operations, body.attributes))
    cycles = operations / (target.lanes * core.fma_ports)
    results = dims.typical(dims.product(body.root.shape))
    for node in (*body.shapes, body.root):
        size = dims.typical(dims.product(node.shape))
        bandwidth = core.memory_bandwidth if node.is_constant else core.level3_bandwidth
        cycles += (
            min(size, max(operations, results)) * node.dtype.bytes / bandwidth
        )  # A table is read in part.
    return cycles


def _operations(node: Operation) -> int:
    if node.kind is OperatorKind.OPAQUE:
        return dims.typical(dims.product(node.inputs[0].shape))
    is_depthwise = node.is_a(ops.convolve) and node["groups"] > 1
    return node.instance.operations * (costs.UNSHARED_LOADS_FACTOR if is_depthwise else 1)
