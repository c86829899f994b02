"""Choosing, across the graph, where each tensor's elements lie.

Convolutions keep channels innermost, and what follows them inherits that. A transpose that only
regroups rows is done by its producer's stores. Padding and concatenation are *assembled*: they run
no copy, because their operands are written straight into windows on the result.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from kilnc import dims, ops
from kilnc.dims import Dim, Shape
from kilnc.graph.forms import Form
from kilnc.graph.nodes import Graph, Node, Operation, topological
from kilnc.layout import Layout, Tag
from kilnc.target import CACHE_LINE

Order = tuple[int, ...]

_FEW_CHANNELS = (
    8  # Below this, a convolution reads planes in place more cheaply than it transposes.
)
_FEW_ELEMENTS = 1024
_UNLUCKY_PITCH = 512  # Bytes.


@dataclass
class Placement:
    orders: dict[Node, Order] = field(default_factory=dict)
    windows: dict[Node, tuple[Operation, Shape]] = field(default_factory=dict)  # Whole, and start.
    assembled: set[Node] = field(default_factory=set)
    pitches: dict[Node, int] = field(default_factory=dict)  # Of the innermost axis, if padded.

    def order(self, node: Node) -> Order:
        return self.orders.get(node) or tuple(range(node.rank))

    def significant_order(self, node: Node) -> Order:
        return tuple(axis for axis in self.order(node) if node.shape[axis] != 1)

    def owner(self, node: Node) -> Node:
        """The node whose buffer `node` lives in."""
        return self.owner(self.windows[node][0]) if node in self.windows else node

    def layout(self, node: Node) -> Layout:
        if node in self.windows:
            whole, start = self.windows[node]
            return self.layout(whole).window(start)
        order, extents = self.order(node), node.shape
        if node in self.pitches:
            extents = ops.replaced(extents, order[-1], self.pitches[node])
        return Layout.dense(extents, Tag(order))


def choose_layouts(graph: Graph) -> tuple[Graph, Placement]:
    """The graph gains a copy wherever a tensor is needed somewhere other than where it is."""
    graph = _own_results(graph)
    placement = Placement()
    new: dict[Node, Node] = {}

    def copy(node: Node, order: Order, origins: tuple[str, ...]) -> Node:
        duplicate = Operation(ops.copy, (node,), ())
        duplicate.origins, duplicate.is_constant = origins, False
        placement.orders[duplicate] = order
        return duplicate

    def lies_in(node: Node, order: Order) -> bool:
        return placement.significant_order(node) == tuple(a for a in order if node.shape[a] != 1)

    converted: dict[Node, Node] = {}
    for old in graph.nodes:
        new[old] = old
        if not isinstance(old, Operation) or old.is_constant:
            continue
        inputs = [new[source] for source in old.inputs]
        if _wants_channels_last(old) and not lies_in(
            inputs[0], order := _channels_last(inputs[0].rank)
        ):
            inputs[0] = converted.setdefault(inputs[0], copy(inputs[0], order, old.origins))
        order = _order(old, inputs, graph, placement)
        starts = _window_starts(old, graph)
        for number in range(len(starts)):
            piece = inputs[number]
            taken = piece in placement.windows or piece in inputs[:number]
            if (
                taken
                or old.inputs[number] in graph.results
                or not (_is_computed(piece) and lies_in(piece, order))
            ):
                inputs[number] = copy(piece, order, old.origins)
        node = new[old] = old.with_inputs(inputs)
        node.is_constant = False
        placement.orders[node] = order
        if starts:
            placement.assembled.add(node)
            placement.windows.update(
                (piece, (node, at)) for piece, at in zip(inputs, starts, strict=False)
            )
    graph = graph.mapped(new.__getitem__)
    placement.pitches = {
        node: pitch for node in graph.nodes if (pitch := _padded_pitch(node, graph, placement))
    }
    return graph, placement


def _padded_pitch(node: Node, graph: Graph, placement: Placement) -> int | None:
    """Rows a large power of two apart fall into the same few cache sets, and evict each other."""
    if (
        not _is_computed(node)
        or node in graph.results
        or len(placement.significant_order(node)) < 2
    ):
        return None
    length = node.shape[placement.order(node)[-1]]
    if not isinstance(length, int) or length * node.dtype.bytes % _UNLUCKY_PITCH or not length:
        return None
    return (
        length + CACHE_LINE // node.dtype.bytes if _rows_stay_whole(node, length, graph) else None
    )


def _rows_stay_whole(node: Node, length: int, graph: Graph) -> bool:
    """Whether no reshape joins rows, which with a gap between them would cost a division."""
    views = topological([node], lambda one: (r for r in graph.readers[one] if r.form is Form.VIEW))
    return all(
        length % (dims.typical(view.shape[-1]) or 1) == 0
        for view in views
        if view.is_a(ops.reshape) and view.shape
    )


def _is_computed(node: Node) -> bool:
    """Whether a kernel writes it at run time."""
    return isinstance(node, Operation) and not node.is_constant and node.form is not Form.VIEW


def _own_results(graph: Graph) -> Graph:
    """Each output and each defined size becomes the result of a kernel of its own."""
    seen: set[Node] = set()

    def own(node: Node) -> Node:
        if node in seen or not _is_computed(node):
            node = Operation(ops.copy, (node,), ())
            node.is_constant = False
        seen.add(node)
        return node

    return graph.mapped(own)


def _channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def _wants_channels_last(node: Operation) -> bool:
    if not node.is_a(ops.convolve) or node.inputs[0].is_constant:
        return node.is_a(ops.winograd_image)
    return node["groups"] > 1 or dims.typical(node.inputs[0].shape[1]) >= _FEW_CHANNELS


def _order(node: Operation, inputs: list[Node], graph: Graph, placement: Placement) -> Order:
    plain, readers = tuple(range(node.rank)), graph.readers[node]
    if node in graph.results:
        return plain
    if node.form is Form.VIEW:
        return _view_order(node, placement.order(inputs[0])) if inputs else plain
    feeds_convolution = any(_wants_channels_last(r) and r.inputs[0] is node for r in readers)
    if node.is_a(ops.convolve, ops.winograd_result) or (
        feeds_convolution and node.form is not Form.CONTRACTION
    ):
        return _channels_last(node.rank)
    order = plain
    if node.form is not Form.CONTRACTION:
        alike = (placement.order(source) for source in inputs if source.rank == node.rank)
        order = next((other for other in alike if other != plain), plain)
    if (
        len(readers) == 1
        and readers[0].is_a(ops.transpose)
        and readers[0]["order"][-1] == order[-1]
    ):
        return tuple(readers[0]["order"])
    return order


def _view_order(view: Operation, source_order: Order) -> Order:
    """The order in which a view's axes walk the memory under it."""
    output, (source, *_) = view.instance.output, view.instance.inputs
    assert output.body is not None
    plain = tuple(range(view.rank))
    if not output.body.loads:
        return plain
    offset = Layout.dense(source.shape, Tag(source_order)).offset(output.body.loads[0].indices)
    strides = {
        at: dims.stride(offset, axis) for at, axis in enumerate(output.axes) if axis.extent != 1
    }
    known = {
        at: abs(dims.typical(step))
        for at, step in strides.items()
        if step and not dims.varies(step)
    }
    if len(known) < len(strides):
        return plain
    moving = iter(sorted(known, key=lambda at: -known[at]))
    return tuple(next(moving) if axis in known else axis for axis in plain)


def _window_starts(node: Operation, graph: Graph) -> list[Shape]:
    """Where each operand lies in an assembled result; nothing if a kernel should compute it."""
    if any(size in graph.defined_sizes for size in node.instance.symbols):
        return []  # Its buffer might not exist yet when the first operand is written.
    if node.is_a(ops.pad) and node.inputs[1].scalar is not None:
        grows = all(map(dims.is_nonnegative, node["before"] + node["after"]))
        return [node["before"]] if grows else []
    if not node.is_a(ops.concat) or dims.typical(dims.product(node.shape)) <= _FEW_ELEMENTS:
        return []
    axis, starts = node["axis"], []
    position: Dim = 0
    for piece in node.inputs:
        starts.append(ops.replaced((0,) * node.rank, axis, position))
        position += piece.shape[axis]
    return starts
