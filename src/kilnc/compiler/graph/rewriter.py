"""The rewrite engine: rules to a fixed point, with common subexpression elimination (CSE).

Dead code elimination (DCE) needs no pass: a graph is only the nodes that its outputs reach.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from kilnc.base.traversal import topological
from kilnc.compiler.graph.nodes import Constant, Graph, Node, Operation

# Returns a node's replacement, or None. The graph tells the rule about other consumers.
Rule = Callable[[Operation, Graph], Node | None]


def rewrite(graph: Graph, rules: Sequence[Rule]) -> Graph:
    """Sweep until no rule applies."""
    while True:
        swept = _sweep(graph, rules)
        if swept.nodes == graph.nodes and swept.outputs == graph.outputs:
            return graph
        graph = swept


def _sweep(graph: Graph, rules: Sequence[Rule]) -> Graph:
    """Rules see the graph as it was. A node with a rewritten input waits for the next sweep."""
    new: dict[Node, Node] = {}
    unique: dict[Hashable, Node] = {}
    rewritten: set[Node] = set()

    def adopt(node: Node) -> Node:
        if isinstance(node, Operation):
            node = node.with_inputs(new[source] for source in node.inputs)
        duplicate = unique.setdefault(_identity(node), node)
        if (
            duplicate is not node
            and isinstance(duplicate, Operation)
            and isinstance(node, Operation)
        ):
            duplicate.origins = tuple(dict.fromkeys(duplicate.origins + node.origins))
        return duplicate

    for node in graph.nodes:
        replacement = None
        if isinstance(node, Operation) and rewritten.isdisjoint(node.inputs):
            replacement = next(filter(None, (rule(node, graph) for rule in rules)), None)
        if replacement is None:
            new[node] = adopt(node)
            continue
        assert isinstance(node, Operation)
        assert (replacement.shape, replacement.dtype) == (node.shape, node.dtype)
        made = list(topological([replacement], lambda part: () if part in new else part.inputs))
        origins = _origins_between(node, {part for part in made if part in new})
        for part in [part for part in made if part not in new]:
            if isinstance(part, Operation):
                part.origins = part.origins or origins
            new[part] = adopt(part)
        new[node] = new[replacement]
        rewritten.add(node)
    return graph.mapped(new.__getitem__)


def _origins_between(node: Operation, kept: set[Node], depth: int = 8) -> tuple[str, ...]:
    """The origins of `node`, and of the producers that its replacement has absorbed."""
    found: list[str] = []
    for source in node.inputs if depth else ():
        if isinstance(source, Operation) and source not in kept and not source.is_constant:
            found += _origins_between(source, kept, depth - 1)
    return tuple(dict.fromkeys([*found, *node.origins]))


def _identity(node: Node) -> Hashable:
    if isinstance(node, Operation):
        return node.operator, node.inputs, node.attributes
    if isinstance(node, Constant) and node.scalar is not None:
        return node.shape, node.elements
    return node
