"""Prefix sums on a CPU, where one pass in order beats a GPU's hierarchy of partial sums."""

from __future__ import annotations

from collections.abc import Callable

from kilnc import te
from kilnc.base import dims
from kilnc.base.dims import Dim
from kilnc.compiler import ops
from kilnc.compiler.graph.folding import apply
from kilnc.compiler.graph.nodes import Graph, Node, Operation


def sum_in_order(node: Operation, graph: Graph) -> Node | None:
    if not node.is_a(ops.cumulative_sum) or node.is_constant or node.is_small:
        return None
    return apply(ops.running_sum, *node.inputs, **dict(node.attributes))


def true_positions(flags: Node, define_size: Callable[[Node], Dim]) -> Node:
    """`[rank, count]`, where `define_size` makes a dimension of the count."""
    counts = apply(ops.chunk_counts, apply(ops.reshape, flags, shape=(dims.product(flags.shape),)))
    count = define_size(apply(ops.reduce, counts, axes=(0,), reducer=te.sum))
    starts = apply(ops.cumulative_sum, counts, axis=0, exclusive=True)
    return apply(ops.true_positions, flags, starts, count=count)
