"""The nodes that must be assigned to backends, their dependencies, and subgraphs of them.

Nodes are numbered in a topological order, and a set of nodes is a bit mask (`node_sets.py`). A node
that depends only on weights and shapes is not assigned, but *replicated* into each subgraph that
needs it. So weights stay constants in every region, and shape arithmetic can still be folded.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any

import onnx
import xxhash
from onnx import helper, numpy_helper

from kilnc.base.errors import ModelError
from kilnc.base.traversal import topological
from kilnc.compiler.onnx import protos
from kilnc.partition.node_sets import members, union
from kilnc.partition.typed_graph import TypedGraph
from kilnc.runtime.backends import NATIVE, Site

_MAX_STRUCTURAL = 64  # Elements. Smaller weights may be axes or shapes.


class DataflowGraph:
    def __init__(self, typed: TypedGraph, backends_of: Callable[[str], frozenset[str]]) -> None:
        """`backends_of` maps a key of `typed.sites` to the backends that can run that node."""
        self.typed, self.outputs = typed, typed.source.outputs
        self._reads = {name: protos.reads(site.node) for name, site in typed.sites.items()}
        self._weights = set(typed.weights)
        for site in typed.sites.values():  # No output of a node that must run anyway is a weight.
            if any(x in self.outputs or x not in typed.weights for x in site.node.output if x):
                self._weights.difference_update(site.node.output)
        self._producers = {x: node for x, node in typed.producers.items() if x not in self._weights}
        self._replicated = self._find_replicated(backends_of)

        assigned = set(topological(self._producers_of(self.outputs), self._dependencies))
        dependencies = {name: self._dependencies(name) for name in typed.sites if name in assigned}
        self.order = _group_by_support(dependencies, lambda name: NATIVE in backends_of(name))
        self.numbers = {name: at for at, name in enumerate(self.order)}
        self.sites = [typed.sites[name] for name in self.order]
        self.everything = (1 << len(self.order)) - 1
        self.predecessors = [self.node_set(dependencies[name]) for name in self.order]
        self.successors = [0] * len(self.order)
        self._inputs = list(map(self._external_inputs, self.order))
        self._users: dict[str, int] = defaultdict(int)
        for at, values in enumerate(self._inputs):
            for value in values:
                self._users[value] |= 1 << at
            for predecessor in members(self.predecessors[at]):
                self.successors[predecessor] |= 1 << at
        # The number of the node that computes each value.
        self.computed = {x: at for at, site in enumerate(self.sites) for x in site.node.output if x}

    def _find_replicated(self, backends_of: Callable[[str], frozenset[str]]) -> set[str]:
        """A node is replicated only if every backend that can run a consumer can run it too."""
        static, wanted = self.typed.static, defaultdict[str, frozenset[str]](frozenset)
        for name, values in self._reads.items():
            for value in values:
                wanted[value] |= backends_of(name)
        replicated: set[str] = set()
        for name, site in self.typed.sites.items():
            outputs = set(filter(None, site.node.output))
            if outputs <= static and outputs.isdisjoint(self.outputs):
                producers = self._producers_of(x for x in self._reads[name] if x in static)
                is_supported = all(wanted[value] <= backends_of(name) for value in outputs)
                if outputs <= self._weights or (is_supported and replicated.issuperset(producers)):
                    replicated.add(name)
        return replicated

    def _producers_of(self, values: Iterable[str]) -> list[str]:
        return [self._producers[value] for value in values if value in self._producers]

    def _with_replicas(self, name: str) -> Iterator[str]:
        """A node, after the replicated nodes that it needs."""

        def replicas(node: str) -> list[str]:
            return [x for x in self._producers_of(self._reads[node]) if x in self._replicated]

        return topological([name], replicas)

    def _external_inputs(self, name: str) -> list[str]:
        """The values that a node and its replicas read from elsewhere, weights included."""
        values = dict.fromkeys(x for node in self._with_replicas(name) for x in self._reads[node])
        return [value for value in values if self._producers.get(value) not in self._replicated]

    def _dependencies(self, name: str) -> list[str]:
        return self._producers_of(self._external_inputs(name))

    def node_set(self, names: Iterable[str]) -> int:
        return union(1 << self.numbers[name] for name in names)

    def needs(self, nodes: int) -> int:
        """The other nodes whose outputs `nodes` read."""
        return union(self.predecessors[at] for at in members(nodes)) & ~nodes

    @cached_property
    def _descendants(self) -> list[int]:
        found = list(self.successors)
        for at in reversed(range(len(found))):
            found[at] |= union(found[successor] for successor in members(self.successors[at]))
        return found

    def is_convex(self, nodes: int) -> bool:
        """Whether no path leaves `nodes` and comes back."""
        return not union(self._descendants[at] for at in members(nodes)) & self.needs(nodes)

    @cached_property
    def cut_sizes(self) -> list[int]:
        """For each node, how many elements are live across a cut just before it."""
        changes = [0] * (len(self.sites) + 1)
        for value, at in self.computed.items():
            changes[at + 1] += self.typed.elements(value)
            changes[max(self._users[value].bit_length(), at + 1)] -= self.typed.elements(value)
        return list(itertools.accumulate(changes))

    def boundary(self, nodes: int, exposed: Container[str] = ()) -> tuple[list[str], list[str]]:
        """A region's inputs and outputs. Any `exposed` value that it computes is an output too."""
        made = dict.fromkeys(x for at in members(nodes) for x in self.sites[at].node.output if x)
        read = dict.fromkeys(x for at in members(nodes) for x in self._inputs[at])
        return (
            [x for x in read if x not in made and x not in self._weights],
            [x for x in made if x in exposed or x in self.outputs or self._users[x] & ~nodes],
        )

    def subgraph(self, nodes: int, exposed: Container[str] = ()) -> Subgraph:
        read = dict.fromkeys(x for at in members(nodes) for x in self._inputs[at])
        names = (name for at in members(nodes) for name in self._with_replicas(self.order[at]))
        sites = [self.typed.sites[name] for name in dict.fromkeys(names)]
        weights = [value for value in read if value in self._weights]
        return Subgraph(self.typed, sites, *self.boundary(nodes, exposed), weights)

    def node_names(self, regions: list[int]) -> list[list[str]]:
        """For each region. A replicated node is listed in the first region that needs it."""
        owners = {self.order[at]: n for n, nodes in enumerate(regions) for at in members(nodes)}
        for name, values in reversed(self._reads.items()):
            for producer in map(self.typed.producers.get, values):
                if producer is not None and producer not in self.numbers:
                    owners[producer] = min(owners.get(producer, owners[name]), owners[name])
        names: list[list[str]] = [[] for _ in regions]
        for name, site in self.typed.sites.items():
            names[owners[name]].append(protos.node_name(site.node))
        return names


def _group_by_support(needs: dict[str, list[str]], is_native: Callable[[str], bool]) -> list[str]:
    """A topological order that switches between native and other nodes only when it must."""
    positions = {name: at for at, name in enumerate(needs)}
    ready: dict[bool, list[tuple[int, str]]] = {True: [], False: []}
    order, native = list[str](), True
    try:
        (sorter := TopologicalSorter(needs)).prepare()
    except CycleError as error:
        node = error.args[1][0]
        raise ModelError(f"Node {node!r} depends on its own output. Rename that value.") from None
    while sorter.is_active():
        for name in sorter.get_ready():
            heapq.heappush(ready[is_native(name)], (positions[name], name))
        native = native if ready[native] else not native
        order.append(heapq.heappop(ready[native])[1])
        sorter.done(order[-1])
    return order


@dataclass(frozen=True)
class Subgraph:
    typed: TypedGraph
    sites: list[Site]
    inputs: list[str]
    outputs: list[str]
    weights: list[str]

    def _without_weights(self) -> onnx.ModelProto:
        graph = onnx.GraphProto(name="region", node=(site.node for site in self.sites))
        for infos, names in (graph.input, self.inputs), (graph.output, self.outputs):
            infos.extend(helper.make_value_info(name, self.typed.types[name]) for name in names)
        return self.typed.model_of(graph)

    def _tensors(self) -> Iterator[onnx.TensorProto]:
        return (self.typed.source.inline(self.typed.weights[name]) for name in self.weights)

    def model(self) -> onnx.ModelProto:
        (model := self._without_weights()).graph.initializer.extend(self._tensors())
        return model

    def serialize(self) -> list[bytes]:
        """The graph and then each weight, as `assemble` takes them."""
        parts: Iterable[Any] = itertools.chain([self._without_weights()], self._tensors())
        return [part.SerializeToString() for part in parts]

    def weights_digest(self) -> str:
        digest = xxhash.xxh3_128()
        for tensor in self._tensors():
            digest.update(tensor.SerializeToString())
        return digest.hexdigest()

    def structure_digest(self) -> str:
        """Covers all that speed depends on, which excludes names and the values of most weights."""
        typed, digest, numbers = self.typed, xxhash.xxh3_128(), dict[str, int]()

        def numbered(names: Iterable[str]) -> list[int]:
            return [numbers.setdefault(name, len(numbers)) for name in names]

        for site in self.sites:
            edges = numbered(site.node.input), numbered(site.node.output)
            digest.update(repr((site.operator, site.opset, edges)).encode())
            for attribute in site.node.attribute:
                digest.update(attribute.SerializeToString())
        for name in (*self.inputs, *self.weights, *self.outputs):
            digest.update(repr((numbered([name]), name in self.weights)).encode())
            digest.update(typed.types[name].SerializeToString())
        for tensor in map(typed.weights.__getitem__, self.weights):
            if tensor.data_type != tensor.FLOAT and math.prod(tensor.dims) <= _MAX_STRUCTURAL:
                values = numpy_helper.to_array(typed.source.inline(tensor))
                digest.update(repr(values.tolist()).encode())
        return digest.hexdigest()
