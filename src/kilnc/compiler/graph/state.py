"""Caches that grow in place: state whose output is its input with new entries appended.

    present = concat(past, new)  ->  append(cache, new)

The input and the output leave the graph. The cache is a strided view of a buffer that the stream
owns, with spare capacity along the axis that grows.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from kilnc.base import dims, dtypes
from kilnc.base.dtypes import DType
from kilnc.base.traversal import topological
from kilnc.compiler import ops
from kilnc.compiler.graph.folding import apply
from kilnc.compiler.graph.nodes import Graph, Input, Node, Operation
from kilnc.compiler.graph.rewriter import rewrite
from kilnc.compiler.graph.rewrites.narrow_weights import read_cache_in_place
from kilnc.ir.layout import Layout, Tag
from kilnc.runtime.artifacts.manifest import CACHE_PANEL, CAPACITY


@dataclass(frozen=True)
class Cache:
    past: Input
    name: str  # Of the output.
    present: Node
    axis: int
    dtype: DType  # As it is stored.
    in_panels: bool  # Of entries, as a product reads keys.

    @property
    def layout(self) -> Layout:
        shape, tag = self.present.shape, Tag.plain(self.present.rank)
        tag = replace(tag, blocks=((self.axis, CACHE_PANEL),) * self.in_panels)
        extents = ops.replaced(shape, self.axis, CACHE_PANEL * dims.size(CAPACITY))
        return replace(Layout.dense(extents, tag), has_slack=True)


def grow_in_place(graph: Graph, state: Mapping[str, str]) -> tuple[Graph, list[Cache]]:
    """`state` names the output that is fed back to each of some inputs."""
    is_rounded = any(
        x.is_a(ops.dequantize_blocks) and x["format"].rounds_activations
        for x in graph.nodes
        if isinstance(x, Operation)
    )
    caches, updates, new = list[Cache](), list[Node](), dict[Node, Node]()
    for past in (x for x in graph.inputs if state.get(x.name) in graph.outputs):
        present = graph.outputs[name := state[past.name]]
        if not (grown := _growth(past, present, graph)) or [*state.values()].count(name) > 1:
            continue
        # Where activations are rounded to 8 bits anyway, 16 are plenty for keys and values.
        dtype = dtypes.float16 if is_rounded and past.dtype is dtypes.float32 else past.dtype
        cache = Cache(past, name, present, grown["axis"], dtype, _is_read_as_keys(grown, graph))
        attributes = {"shape": grown.shape, "dtype": dtype, "layout": cache.layout}
        buffer = apply(ops.cache, number=len(caches), **attributes)
        _, *starts, entries = grown.inputs
        operands = buffer, *starts, apply(ops.cast, entries, dtype=dtype)
        options = {"wrap": False} if starts else {}
        update = apply(
            ops.overwrite if starts else ops.append, *operands, axis=cache.axis, **options
        )
        new[grown] = apply(ops.cast, update, dtype=grown.dtype)
        caches.append(cache)
        updates.append(update)
    if not caches:
        return graph, []
    graph = rewrite(_substituted(graph, new, updates, caches), [read_cache_in_place])
    return graph, caches


def _growth(past: Input, present: Node, graph: Graph) -> Operation | None:
    """The node that appends to `past`, if `present` is its result and nothing else reads `past`."""
    source: Node = past
    while graph.has_one_consumer(source) and _keeps_values(graph.consumers[source][0]):
        source = graph.consumers[source][0]
    while _keeps_values(present):
        present = present.inputs[0]
    if not (isinstance(present, Operation) and graph.consumers[source] == [present]):
        return None
    is_pair = present.is_a(ops.concat) and len(present.inputs) == 2
    if not (is_pair or present.is_a(ops.append_ragged)) or source in present.inputs[1:]:
        return None
    is_dynamic = isinstance(dims.as_atom(past.shape[present["axis"]]), dims.Symbol)
    is_known = graph.defined_sizes.keys().isdisjoint(dims.symbols(present.shape))
    return present if is_dynamic and is_known and source not in graph.results else None


def _keeps_values(node: Node) -> bool:
    """Float16 promotion leaves casts on both sides of the cache."""
    types = {node.dtype, *(x.dtype for x in node.inputs)}
    return node.is_a(ops.conform) or (
        node.is_a(ops.cast) and types == {dtypes.float16, dtypes.float32}
    )


def _is_read_as_keys(grown: Operation, graph: Graph) -> bool:
    def views(node: Node) -> list[Operation]:
        return [x for x in graph.consumers[node] if x.is_simple_view]

    is_turned = any(
        x.is_a(ops.transpose) and x["order"][-1] == x.rank - 2 for x in topological([grown], views)
    )
    return is_turned and grown["axis"] == grown.rank - 2


def _substituted(
    graph: Graph, replacements: Mapping[Node, Node], updates: list[Node], caches: list[Cache]
) -> Graph:
    new: dict[Node, Node] = {}

    def rebuilt(root: Node) -> Node:
        for node in list(topological([root], lambda x: () if x in new else x.inputs)):
            if node not in new and isinstance(node, Operation):
                new[node] = node.with_inputs(new[x] for x in node.inputs)
            new.setdefault(node, node)
        return new[root]

    for node in graph.nodes:
        new[node] = rebuilt(replacements.get(node, node))
        for part in (new[node], *new[node].inputs) if node in replacements else ():
            if isinstance(part, Operation) and isinstance(node, Operation):
                part.origins = part.origins or node.origins
    outputs = {x: y for x, y in graph.outputs.items() if all(x != cache.name for cache in caches)}
    inputs = tuple(x for x in graph.inputs if all(x is not cache.past for cache in caches))
    return replace(graph, inputs=inputs, outputs=outputs, updates=tuple(updates)).mapped(rebuilt)
