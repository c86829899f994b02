"""Merging the projections of one tensor, such as attention's queries, keys and values.

    x @ q + a, x @ k + b  ->  slices of x @ concat(q, k) + concat(a, b)

Each sibling is rewritten by itself, and CSE then finds that they have the same product.
"""

from __future__ import annotations

from kilnc.base import dims, dtypes
from kilnc.base.target import Target
from kilnc.compiler import costs, ops
from kilnc.compiler.graph.choices import GraphChoices
from kilnc.compiler.graph.folding import apply
from kilnc.compiler.graph.nodes import Graph, Node, Operation
from kilnc.compiler.graph.rewriter import Rule
from kilnc.compiler.graph.rewrites.algebra import constant_operand

_OPTIONS = ("apart", "merged")


def merge_projections_rule(target: Target, choices: GraphChoices) -> Rule:
    """It saves only launches, and so pays only where those are a good part of the time."""

    def merge_projections(node: Operation, graph: Graph) -> Node | None:
        product = (constant_operand(node, ops.add) or [node])[0]
        if not isinstance(product, Operation) or _projection(product, graph) is not node:
            return None
        x = product.inputs[0]
        products = [one for one in graph.consumers[x] if one.inputs[0] is x]
        siblings = {own: one for one in products if (own := _projection(one, graph))}
        siblings = {own: one for own, one in siblings.items() if own.operator is node.operator}
        if not 2 <= len(siblings) <= costs.MAX_MERGED_PROJECTIONS:
            return None
        widths = [own.shape[-1] for own in siblings]
        name, nodes = f"project {x.shape} to {widths}", (*node.origins, *product.origins)
        is_brief = product.instance.operations < costs.BRIEF_PRODUCT * target.threads
        if choices.choose(name, nodes, _OPTIONS, _OPTIONS[is_brief]) == "apart":
            return None
        merged = apply(
            ops.matmul, x, apply(ops.concat, *(one.inputs[1] for one in siblings.values()), axis=1)
        )
        if node is not product:
            biases = (next(one for one in own.inputs if one.is_constant) for own in siblings)
            merged = apply(ops.add, merged, apply(ops.concat, *biases, axis=0))
        start = dims.total(widths[: list(siblings).index(node)])
        return apply(ops.slice_axis, merged, axis=node.rank - 1, start=start, length=node.shape[-1])

    return merge_projections


def _projection(product: Node, graph: Graph) -> Operation | None:
    """`product` with its bias, if it is by weights, and is only split into heads."""
    if not (isinstance(product, Operation) and product.is_a(ops.matmul)) or product.is_constant:
        return None
    weights, result = product.inputs[1], product
    if not (weights.is_constant and weights.rank == 2 and weights.dtype is dtypes.float32):
        return None
    if graph.has_one_consumer(product) and (
        parts := constant_operand(graph.consumers[product][0], ops.add)
    ):
        result = graph.consumers[product][0] if parts[1].shape == weights.shape[1:] else product
    is_split = graph.has_one_consumer(result) and graph.consumers[result][0].is_a(ops.reshape)
    return result if is_split else None
