"""Grouped-query attention: the heads that share keys become rows of one head, to read them once.

softmax(q[heads, length] @ repeat(k)) @ repeat(v)  ->  softmax(q[groups, length * each] @ k) @ v
"""

from __future__ import annotations

from kilnc.base import dims
from kilnc.base.traversal import topological
from kilnc.compiler import ops
from kilnc.compiler.graph.folding import apply
from kilnc.compiler.graph.nodes import Graph, Node, Operation


def group_queries(node: Operation, graph: Graph) -> Node | None:
    if not node.is_a(ops.matmul) or node.rank != 4 or any(x.rank != 4 for x in node.inputs):
        return None
    (weights, values), (batch, heads, length, size) = node.inputs, node.shape
    if (each := _repeats(values)) == 1 or not (chain := _from_scores(weights, graph, node)):
        return None
    queries, keys = chain[0].inputs
    if keys.rank != 4 or _repeats(keys) != each:
        return None
    groups = heads // each

    def shared(x: Node) -> Node:
        return apply(ops.slice_axis, x, axis=1, start=0, length=groups, step=each)

    def regrouped(x: Node) -> Node:
        own, count, rows, last = (1,) * (4 - x.rank) + x.shape
        if count == rows == 1:
            return x
        x = apply(ops.expand, x, shape=(own, count, length, last))
        if count == 1:
            return apply(ops.repeat, x, counts=(1, 1, each, 1))
        x = apply(ops.reshape, x, shape=(own, groups, each, length, last))
        x = apply(ops.transpose, x, order=(0, 1, 3, 2, 4))
        return apply(ops.reshape, x, shape=(own, groups, length * each, last))

    new: dict[Node, Node] = {chain[0]: chain[0].with_inputs([regrouped(queries), shared(keys)])}
    for link in chain[1:]:
        new[link] = link.with_inputs(new.get(x) or regrouped(x) for x in link.inputs)
    mixed = node.with_inputs([new[weights], shared(values)])
    split = apply(ops.reshape, mixed, shape=(batch, groups, length, each, size))
    return apply(ops.reshape, apply(ops.transpose, split, order=(0, 1, 3, 2, 4)), shape=node.shape)


def _repeats(view: Node) -> int:
    """How many neighbouring heads of `view` are the same one."""
    heads, chain = view.shape[1], [view]
    while isinstance(last := chain[-1], Operation) and last.is_simple_view:
        chain.append(last.inputs[0])
    if not isinstance(heads, int) or len(chain) == 1:
        return 1
    axes = [dims.Variable(f"i{axis}", extent) for axis, extent in enumerate(view.shape)]
    at = tuple(axis.index for axis in axes)
    for link in (x for x in chain[:-1] if isinstance(x, Operation)):
        if not (loads := link.instance.output.at(at).loads):
            return 1
        at = loads[0].indices
    places = [[dims.substitute(x, {axes[1]: h}) for x in at] for h in range(heads)]
    each = places.count(places[0]) if places else 1
    is_regular = heads % each == 0 and all(x == places[h - h % each] for h, x in enumerate(places))
    return each if is_regular else 1


def _from_scores(weights: Node, graph: Graph, reader: Node) -> list[Operation] | None:
    """The nodes from the product that makes the scores to `weights`, if nothing else reads them."""

    def is_along_rows(x: Node) -> bool:
        is_softmax = isinstance(x, Operation) and x.is_a(ops.softmax) and x["axes"] == (3,)
        return (is_softmax or x.is_a(*ops.ELEMENTWISE)) and x.shape[1:2] == weights.shape[1:2]

    chain: list[Operation] = []
    for node in topological([weights], lambda x: x.inputs if is_along_rows(x) else ()):
        is_first = not chain and node.is_a(ops.matmul) and node.shape[1:2] == weights.shape[1:2]
        is_next = is_along_rows(node) and any(x in chain for x in node.inputs)
        if isinstance(node, Operation) and node.rank == 4 and (is_first or is_next):
            chain.append(node)
    readers = {x for link in chain for x in graph.consumers[link]}
    is_private = readers <= {*chain, reader} and graph.results.isdisjoint(chain)
    return chain if is_private and chain[-1:] == [weights] else None
