"""Dense blocks, where each layer reads the concatenation of all the results before it.

As exported, they copy each result once for every later layer. Nested, each concatenation is a view
of the next, so that layers write straight into one buffer and nothing is copied.
"""

from __future__ import annotations

from kilnc.compiler import ops
from kilnc.compiler.graph.folding import apply
from kilnc.compiler.graph.nodes import Graph, Node, Operation


def nest_concatenations(node: Operation, graph: Graph) -> Node | None:
    """concat(a, b, c)  ->  concat(concat(a, b), c), where concat(a, b) exists anyway."""
    if not node.is_a(ops.concat) or node.is_constant:
        return None
    prefixes = [
        other
        for other in graph.consumers[node.inputs[0]]
        if _are_alike(other, node) and 1 < len(other.inputs) < len(node.inputs)
        if other.inputs == node.inputs[: len(other.inputs)]
    ]
    if not prefixes:
        return None
    prefix = max(prefixes, key=lambda other: len(other.inputs))
    return apply(ops.concat, prefix, *node.inputs[len(prefix.inputs) :], axis=node["axis"])


def pad_pieces(node: Operation, graph: Graph) -> Node | None:
    """pad(concat(a, b))  ->  concat(pad(a), pad(b)), where pad(a) exists anyway."""
    joined = node.inputs[0] if node.is_a(ops.pad) and not node.is_constant else None
    if not (isinstance(joined, Operation) and joined.is_a(ops.concat)):
        return None
    axis, filler = joined["axis"], node.inputs[1]
    if node["before"][axis] != 0 or node["after"][axis] != 0 or filler.scalar is None:
        return None
    paddings = (x for x in graph.consumers[joined.inputs[0]] if _are_alike(x, node))
    if not any(other.inputs[1] is filler for other in paddings):
        return None
    pieces = (apply(ops.pad, x, filler, **dict(node.attributes)) for x in joined.inputs)
    return apply(ops.concat, *pieces, axis=axis)


def _are_alike(first: Operation, second: Operation) -> bool:
    return (first.operator, first.attributes) == (second.operator, second.attributes)
