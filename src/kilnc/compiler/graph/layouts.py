"""Layout assignment: the order of each buffer's axes, and which buffers are views of others.

Convolutions and pools keep channels innermost, and their consumers inherit that. A transpose that
keeps the last axis is done by its producer's stores. Padding and concatenation are *assembled*:
they run no copy, because their operands are written straight into strided views of the result.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from kilnc import te
from kilnc.base import dims
from kilnc.base.dims import Dim, Shape
from kilnc.base.target import CACHE_LINE, WORD
from kilnc.base.traversal import topological
from kilnc.compiler import costs, ops
from kilnc.compiler.graph.nodes import Graph, Input, Node, Operation
from kilnc.compiler.graph.operator_analysis import OperatorKind
from kilnc.compiler.graph.regions import Control, is_loop_state
from kilnc.ir.layout import Layout, Tag

Order = tuple[int, ...]

POOLS = (ops.max_pool, ops.sum_pool, ops.average_pool)
CONVOLUTIONS = (
    ops.convolve,
    ops.winograd_result,
    ops.winograd_strips,
    ops.line_result,
    ops.roi_align,
)


@dataclass
class BufferLayouts:
    orders: dict[Node, Order] = field(default_factory=dict)
    views: dict[Node, tuple[Operation, Shape]] = field(default_factory=dict)  # Parent, and origin.
    aliases: dict[Node, Node] = field(
        default_factory=dict
    )  # Stored as the result that reshapes them.
    assembled: set[Node] = field(default_factory=set)
    pitches: dict[Node, int] = field(default_factory=dict)  # Of the innermost axis, if padded.
    staggered: dict[Node, int] = field(default_factory=dict)  # How many of its outer axes.
    fixed: dict[Node, Layout] = field(default_factory=dict)  # Of caches.

    def order(self, node: Node) -> Order:
        return self.orders.get(node) or tuple(range(node.rank))

    def significant_order(self, node: Node) -> Order:
        """Without the axes of extent 1."""
        return tuple(axis for axis in self.order(node) if node.shape[axis] != 1)

    def owner(self, node: Node) -> Node:
        """The node whose buffer `node` lives in."""
        return (
            self.owner(self.views[node][0]) if node in self.views else self.aliases.get(node, node)
        )

    def layout(self, node: Node) -> Layout:
        if node in self.views:
            whole, start = self.views[node]
            return self.layout(whole).view(start)
        if node in self.fixed:
            return self.fixed[node]
        order, extents = self.order(node), node.shape
        if node in self.pitches:
            extents = ops.replaced(extents, order[-1], self.pitches[node])
        layout = Layout.dense(extents, Tag(order))
        if node in self.staggered:
            return layout.staggered(self.staggered[node], node.dtype)
        return layout


def choose_layouts(graph: Graph) -> tuple[Graph, BufferLayouts]:
    """The graph gains a copy wherever a tensor is needed somewhere other than where it is."""
    assigner = _LayoutAssigner(_materialize_results(graph))
    for node in assigner.graph.nodes:
        assigner.new[node] = node
        if isinstance(node, Operation) and not node.is_constant:
            assigner.new[node] = assigner.assign(node)
    graph, layouts = assigner.graph.mapped(assigner.new.__getitem__), assigner.layouts
    pitches = {node: _padded_pitch(node, graph, layouts) for node in graph.nodes}
    layouts.pitches = {node: pitch for node, pitch in pitches.items() if pitch}
    layouts.staggered = dict.fromkeys(_winograd_planes(graph), 2)
    return graph, layouts


@dataclass
class _LayoutAssigner:
    graph: Graph
    layouts: BufferLayouts = field(default_factory=BufferLayouts)
    new: dict[Node, Node] = field(default_factory=dict)
    channels_last: dict[Node, Node] = field(default_factory=dict)  # Copies that readers can share.

    def assign(self, old: Operation) -> Operation:
        layouts, inputs = self.layouts, [self.new[source] for source in old.inputs]
        if old.is_a(ops.cache):
            layouts.fixed[old] = old["layout"]
            return old
        if old.kind is OperatorKind.UPDATE:
            return self.assign_update(old, inputs)
        if old.kind is OperatorKind.OPAQUE:
            return self.assign_opaque(old, inputs)
        if old.is_a(ops.reshape) and old in self.graph.results:
            return self.assign_alias(old, inputs[0])
        if _wants_channels_last(old):
            image, wanted = inputs[0], _channels_last(inputs[0].rank)
            if not self.lies_in(image, wanted):
                inputs[0] = self.channels_last.setdefault(image, self.copy(image, wanted, old))
        order = _order(old, inputs, self.graph, layouts)
        starts = _view_origins(old, self.graph)
        for number, piece in enumerate(inputs[: len(starts)]):
            is_dense = _must_be_dense(old.inputs[number], self.graph)
            has_buffer = is_dense or piece in layouts.views or piece in inputs[:number]
            if has_buffer or not (_is_computed(piece) and self.lies_in(piece, order)):
                inputs[number] = self.copy(piece, order, old)
        node = old.with_inputs(inputs)
        node.is_constant = False
        layouts.orders[node] = order
        for piece, start in zip(inputs, starts, strict=False):
            layouts.assembled.add(node)
            layouts.views[piece] = node, start
        return node

    def assign_update(self, old: Operation, inputs: list[Node]) -> Operation:
        """An update's operand goes into the result's buffer, as a copy if it is shared."""
        base, order = inputs[0], tuple(range(old.rank))
        if isinstance(base, Operation) and base.is_a(ops.cache):
            self.layouts.views[node := old.with_inputs(inputs)] = base, (0,) * old.rank
            return node
        is_free = self.graph.has_one_consumer(old.inputs[0]) and base not in inputs[1:]
        is_free = is_free and _is_computed(base) and self.lies_in(base, order)
        if not is_free:
            base = self.copy(base, order, old)
        node = old.with_inputs([base, *inputs[1:]])
        self.layouts.orders[base] = order
        self.layouts.views[base] = node, (0,) * node.rank
        return node

    def assign_alias(self, old: Operation, source: Node) -> Operation:
        """The result's elements are stored in the shape that they had before the reshape."""
        node = old.with_inputs([stored := self.copy(source, tuple(range(source.rank)), old)])
        self.layouts.aliases[stored] = node
        self.layouts.assembled.add(node)
        return node

    def assign_opaque(self, old: Operation, inputs: list[Node]) -> Operation:
        """Operands are dense and row-major. A loop overwrites its state, and so gets a copy."""
        states = old.region.states if isinstance(old, Control) else 0
        for number, operand in enumerate(inputs):
            order, views = tuple(range(operand.rank)), self.layouts.views
            is_stored = _is_computed(operand) or _is_given(operand)
            is_dense = is_stored and self.lies_in(operand, order) and operand not in views
            if number < states or not is_dense:
                inputs[number] = self.copy(operand, order, old)
        return old.with_inputs(inputs)

    def lies_in(self, node: Node, order: Order) -> bool:
        significant = tuple(axis for axis in order if node.shape[axis] != 1)
        return self.layouts.significant_order(node) == significant

    def copy(self, node: Node, order: Order, reader: Operation) -> Node:
        duplicate = _run_time_copy(node)
        duplicate.origins, self.layouts.orders[duplicate] = reader.origins, order
        return duplicate


def _run_time_copy(node: Node) -> Operation:
    """A copy that is never folded: it has to land in the arena, or in the caller's array."""
    duplicate = Operation(ops.copy, (node,), ())
    duplicate.is_constant = False
    return duplicate


def _padded_pitch(node: Node, graph: Graph, layouts: BufferLayouts) -> int | None:
    """One more cache line for rows that would evict one another, or None."""
    has_rows = len(layouts.significant_order(node)) > 1
    if (
        not has_rows
        or not _is_computed(node)
        or _must_be_dense(layouts.aliases.get(node, node), graph)
    ):
        return None
    length = node.shape[layouts.order(node)[-1]]
    if not isinstance(length, int) or not length:
        return None
    if length * node.dtype.bytes % costs.CONFLICTING_PITCH:
        return None
    padded = length + CACHE_LINE // node.dtype.bytes
    return padded if _rows_stay_whole(node, length, graph) else None


def _winograd_planes(graph: Graph) -> Iterator[Node]:
    """The buffers whose two outer axes number the points of a tile.

    A transform walks the planes of all points together. For an image of 32, 64 or 128 pixels they
    would lie a multiple of 4 KB apart, and so compete for one set of the cache.
    """
    for node in graph.nodes:
        if node.is_a(ops.winograd_image):
            yield node
        elif node.is_a(ops.winograd_result):
            (products,) = node.inputs
            yield products.inputs[0] if products.is_a(ops.reshape) else products


def _rows_stay_whole(node: Node, length: int, graph: Graph) -> bool:
    """Whether no reshape joins rows, which with a gap between them would cost a division."""
    views = topological(
        [node], lambda one: (r for r in graph.consumers[one] if r.kind is OperatorKind.VIEW)
    )
    return all(
        length % (dims.typical(view.shape[-1]) or 1) == 0
        for view in views
        if view.is_a(ops.reshape) and view.shape
    )


def _is_computed(node: Node) -> bool:
    """Whether a kernel writes `node` at run time, in any layout that is asked of it."""
    is_written = isinstance(node, Operation) and node.kind is not OperatorKind.VIEW
    return is_written and not (node.is_constant or _is_given(node))


def _is_given(node: Node) -> bool:
    """Whether `node` is in memory in a layout that cannot be chosen: dense and row-major."""
    is_opaque = isinstance(node, Operation) and node.kind is OperatorKind.OPAQUE
    return is_opaque or isinstance(node, Input)


def _must_be_dense(node: Node, graph: Graph) -> bool:
    return node in graph.results or any(map(_is_given, graph.consumers[node]))


def _materialize_results(graph: Graph) -> Graph:
    """Each output and each data-dependent dimension gets a kernel that stores it."""
    seen: set[Node] = set()

    def own(node: Node) -> Node:
        if isinstance(node, Control):
            return node
        is_opaque = isinstance(node, Operation) and _is_given(node) and not is_loop_state(node)
        is_turned = _makes_channels_last(node) and has_many_channels(node)
        if isinstance(node, Operation) and node.is_a(ops.convolve):
            is_turned = is_turned and _wants_channels_last(node)
        if (
            node in seen
            or is_turned
            or not (_is_computed(node) or is_opaque or _is_aliased(node, graph))
        ):
            node = _run_time_copy(node)
        seen.add(node)
        return node

    # A dimension is read where its kernel is launched, and a region's results have no launch.
    sizes = {
        size: _run_time_copy(node) if node.is_a(ops.result) else node
        for size, node in graph.defined_sizes.items()
    }
    return replace(graph, defined_sizes=sizes).mapped(own)


def _is_aliased(node: Node, graph: Graph) -> bool:
    """Whether it is a reshape that no kernel stores cheaply: one that joins dynamic axes, where
    each vector would need a division, or one that cuts a product's rows."""
    if not (isinstance(node, Operation) and node.is_a(ops.reshape) and node.shape):
        return False
    last = node.inputs[0].shape[-1:]
    is_costly = bool(dims.symbols(last)) or node.inputs[0].is_a(ops.matmul)
    is_joined = is_costly and last != node.shape[-1:]
    is_known = graph.defined_sizes.keys().isdisjoint(node.instance.symbols)
    return is_joined and is_known and node in graph.outputs.values() and not graph.consumers[node]


def _channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def _wants_channels_last(node: Operation) -> bool:
    if node.is_a(*POOLS, ops.grid_sample) and not node.inputs[0].is_constant:
        return has_many_channels(node) and not (node.is_a(*POOLS) and stays_inside(node))
    if not node.is_a(ops.convolve) or node.inputs[0].is_constant:
        return node.is_a(ops.winograd_image, ops.winograd_strips, ops.line_image, ops.roi_align)
    image = node.inputs[0]
    in_words = image.dtype.is_integer and image.dtype.bytes < WORD
    return node["groups"] > 1 or in_words or has_many_channels(image)


def has_many_channels(image: Node) -> bool:
    return dims.typical(image.shape[1]) >= costs.MIN_CHANNELS_LAST


def stays_inside(pool: Operation) -> bool:
    """If so, lanes can run along a line of the image with no masks."""
    stage = pool.instance.stages[0]
    if stage.body is None or not stage.body.loads:
        return True
    is_linear = dims.stride(stage.body.loads[0].indices[-1], stage.axes[-1]) is not None
    return is_linear and not te.guarded_loads(stage.body)


def _makes_channels_last(node: Node) -> bool:
    if isinstance(node, Operation) and node.is_a(*POOLS, ops.grid_sample):
        return _wants_channels_last(node)
    return node.is_a(*CONVOLUTIONS)


def _order(node: Operation, inputs: list[Node], graph: Graph, layouts: BufferLayouts) -> Order:
    plain, consumers = tuple(range(node.rank)), graph.consumers[node]
    if node in graph.results:
        return plain
    if node.kind is OperatorKind.VIEW:
        return _view_order(node, layouts.order(inputs[0])) if inputs else plain
    feeds_convolution = any(_wants_channels_last(r) and r.inputs[0] is node for r in consumers)
    is_product = node.kind is OperatorKind.CONTRACTION or node.is_a(ops.attend)
    if _makes_channels_last(node) or (feeds_convolution and not (is_product or node.is_a(*POOLS))):
        return _channels_last(node.rank)
    order = plain
    if not is_product:
        alike = (layouts.order(source) for source in inputs if source.rank == node.rank)
        order = next((other for other in alike if other != plain), plain)
    transposed = len(consumers) == 1 and consumers[0].is_a(ops.transpose)
    if transposed and consumers[0]["order"][-1] == order[-1]:
        return tuple(consumers[0]["order"])
    return order


def _view_order(view: Operation, source_order: Order) -> Order:
    """The order in which a view's axes walk the memory under it."""
    if view.is_a(ops.repeat, ops.weave_phases):
        return source_order
    output, (source, *_) = view.instance.output, view.instance.inputs
    assert output.body is not None
    plain = tuple(range(view.rank))
    if not output.body.loads or output.body.loads[0].source is not source:
        return plain  # Such as a padding that crops everything, and reads only its filler.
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


def _view_origins(node: Operation, graph: Graph) -> list[Shape]:
    """Where each operand lies in an assembled result; nothing if a kernel should compute it."""
    if any(size in graph.defined_sizes for size in node.instance.symbols):
        return []  # Its buffer might not exist yet when the first operand is written.
    if node.is_a(ops.pad) and node.inputs[1].scalar is not None:
        grows = all(map(dims.is_nonnegative, node["before"] + node["after"]))
        return [node["before"]] if grows else []
    if not node.is_a(ops.concat):
        return []
    axis, starts = node["axis"], []
    # One kernel would test every row, and dynamic ones may be many and short.
    has_dynamic_rows = node.rank > 1 and not isinstance(node.shape[-1], int)
    if dims.typical(dims.product(node.shape)) <= costs.SMALL_CONCAT and not has_dynamic_rows:
        return []
    position: Dim = 0
    for piece in node.inputs:
        starts.append(ops.replaced((0,) * node.rank, axis, position))
        position += piece.shape[axis]
    return starts
