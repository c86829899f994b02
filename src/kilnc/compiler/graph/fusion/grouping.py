"""Operator fusion: grouping nodes into kernels.

The graph is walked backwards. A node joins a group if all its consumers are in that group, and the
kernel keeps a form that one sketch covers:

- elementwise work, perhaps as the epilogue of one contraction or reduction, its *anchor*;
- stages that share *rows*: leading axes along which each needs only the same slice of the others.

Rows run through a contraction in two patterns. Attention is `attend`, or a matrix product with no
constant operand which follows a multi-stage operator; the product before that joins too. A *strip*
is a pointwise convolution, with the depthwise one before it.

Views belong to no group. Every kernel that reads one applies it to its own loads.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from kilnc.base import dims
from kilnc.base.target import Target
from kilnc.compiler import costs, ops
from kilnc.compiler.graph.choices import GraphChoices
from kilnc.compiler.graph.fusion.strips import choose_strips, depthwise_before
from kilnc.compiler.graph.layouts import BufferLayouts
from kilnc.compiler.graph.nodes import Graph, Node, Operation
from kilnc.compiler.graph.operator_analysis import AxisMap, OperatorKind

_MAX_VIEW_CHAIN = 16
_LIGHT = (OperatorKind.ELEMENTWISE, OperatorKind.VIEW)
_ALONE = (OperatorKind.UPDATE, OperatorKind.OPAQUE)
_MATMULS = (ops.matmul, ops.matmul_narrow, ops.matmul_blocks, ops.integer_matmul_blocks)
_OPTIONS = ("fused", "apart")


@dataclass(eq=False)
class FusionGroup:
    root: Operation
    strips: Collection[Node]  # The pointwise convolutions that are to run in strips.
    members: set[Node] = field(default_factory=set)
    anchored: bool = False
    rows: frozenset[int] | None = None  # The root's outer axes that all stages loop over together.
    is_attention: bool = False
    pointwise: Node | None = None  # The second convolution of a strip.


@dataclass(frozen=True)
class _Use:
    """How a group reads a node."""

    group: FusionGroup
    axes: AxisMap  # Relative to the group's root.
    once: bool = True  # No element is needed twice.
    aligned: bool = True  # Only through elementwise operators, or reshapes that keep the last axis.
    must_be_stored: bool = False  # As an operand that cannot be fused.

    def __and__(self, other: _Use) -> _Use:
        axes = tuple(a if a == b else None for a, b in zip(self.axes, other.axes, strict=True))
        same = self.axes == other.axes
        once, aligned = self.once and other.once and same, self.aligned and other.aligned and same
        return _Use(self.group, axes, once, aligned, self.must_be_stored or other.must_be_stored)


def fuse_by_choice(
    graph: Graph, layouts: BufferLayouts, choices: GraphChoices, target: Target
) -> list[FusionGroup]:
    """As `fuse`, but a tuning record may keep a contraction apart from its epilogue."""
    strips = choose_strips(graph, choices, target)
    groups, apart = fuse(graph, layouts, strips=strips), set[Node]()
    for group in groups:
        work = [
            x for x in group.members if isinstance(x, Operation) and x.kind is not OperatorKind.VIEW
        ]
        products = [x for x in work if x.kind is OperatorKind.CONTRACTION and x is not group.root]
        if products and len(work) > 1:
            parts = (f"{x.operator.__name__}{[y.shape for y in x.inputs]} {x.dtype}" for x in work)
            nodes = (origin for node in work for origin in node.origins)
            if choices.choose(f"fuse {sorted(parts)}", nodes, _OPTIONS, "fused") == "apart":
                apart.update(products)
    return fuse(graph, layouts, apart=apart, strips=strips) if apart else groups


def fuse(
    graph: Graph,
    layouts: BufferLayouts,
    constants: bool = False,
    apart: Iterable[Node] = (),
    strips: Collection[Node] = (),
) -> list[FusionGroup]:
    """The groups, in an order in which they can run. With `constants`, those of constant nodes."""
    uses: dict[Node, dict[FusionGroup, _Use]] = {node: {} for node in graph.nodes}
    pinned = graph.results | layouts.assembled | set(layouts.views) | _deep_views(graph)
    pinned = pinned.union(apart)
    groups: list[FusionGroup] = []
    for node in reversed(graph.nodes):
        if not isinstance(node, Operation) or (node.is_constant and not constants):
            continue
        own = list(uses[node].values())
        if node.kind is not OperatorKind.VIEW or node in pinned:
            may_fuse = len(own) == 1 and node not in pinned and not node.is_a(ops.copy)
            may_fuse = may_fuse and node.kind not in _ALONE
            if not (may_fuse and _try_fusing(node, own[0], layouts)):
                groups.append(FusionGroup(node, strips))
                own = [_Use(groups[-1], tuple(range(node.rank)))]
                _start_group(node, own[0], layouts)
            own[0].group.members.add(node)
        for use in own:
            for number, source in enumerate(node.inputs):
                through = _use_of_input(node, number, use, node in layouts.assembled)
                before = uses[source].get(use.group)
                uses[source][use.group] = through & before if before else through
    return groups[::-1]


def _deep_views(graph: Graph) -> set[Node]:
    """Views at which to cut chains so long that their composed indices would grow without bound."""
    depth: dict[Node, int] = {}
    for node in graph.nodes:
        if isinstance(node, Operation) and node.kind is OperatorKind.VIEW:
            below = max((depth.get(source, 0) for source in node.inputs), default=0)
            depth[node] = below % _MAX_VIEW_CHAIN + 1
    return {node for node, count in depth.items() if count == _MAX_VIEW_CHAIN}


def _use_of_input(node: Operation, number: int, use: _Use, assembled: bool) -> _Use:
    """How the group reads input `number` of `node`."""
    instance, group, source = node.instance, use.group, node.inputs[number]
    axes = tuple(None if axis is None else use.axes[axis] for axis in instance.axis_maps[number])
    regroups_rows = node.is_a(ops.reshape) and source.shape[-1:] == node.shape[-1:]
    pointwise = node.operator in ops.ELEMENTWISE or node.is_a(ops.copy)
    elementwise = pointwise and source.shape == node.shape
    rereads = node.kind is OperatorKind.REDUCTION and not instance.reads_once[number]
    must_be_stored = use.must_be_stored or assembled or rereads
    must_be_stored = must_be_stored or node.kind in (OperatorKind.TRANSFORM, *_ALONE)
    if node.kind is OperatorKind.CONTRACTION:
        is_chained = node is group.pointwise or (group.is_attention and _follows_softmax(node))
        must_be_stored = not (is_chained and number == 0)
    must_be_stored = must_be_stored or (node.is_a(ops.attend) and number > 0)
    once = use.once and instance.reads_once[number]
    return _Use(group, axes, once, use.aligned and (elementwise or regroups_rows), must_be_stored)


def _follows_softmax(product: Operation) -> bool:
    """Whether this multiplies the result of a softmax or the like by a tensor that is no weight."""
    if not product.is_a(ops.matmul) or product.inputs[1].is_constant:
        return False
    node = product.inputs[0]
    for _ in range(costs.MAX_FUSED_STAGES):
        if not isinstance(node, Operation) or node.kind not in _LIGHT:
            break
        node = next((source for source in node.inputs if source.shape == node.shape), node)
    return isinstance(node, Operation) and node.kind is OperatorKind.MULTI_STAGE


def _start_group(node: Operation, use: _Use, layouts: BufferLayouts) -> None:
    """Classifies the root. If no sketch covers it, only elementwise producers may join it."""
    if node.kind not in _LIGHT + _ALONE and not _try_fusing(node, use, layouts):
        use.group.anchored = True


def _try_fusing(node: Operation, use: _Use, layouts: BufferLayouts) -> bool:
    """Whether `node` may join the group. If so, the group notes the form that it then has."""
    group = use.group
    stages = sum(len(x.instance.stages) for x in group.members if isinstance(x, Operation))
    if use.must_be_stored or stages >= costs.MAX_FUSED_STAGES:
        return False
    if group.anchored and node.is_a(ops.quantize, ops.requantize):
        return False  # Its float operand cannot join, and would be larger to store.
    if node.kind is OperatorKind.ELEMENTWISE:
        return (use.once and group.rows is None) or _try_sharing_rows(use, use.axes, layouts)
    anchors = node.kind in (OperatorKind.CONTRACTION, OperatorKind.TRANSFORM)
    if group.pointwise:
        is_own = node is depthwise_before(group.pointwise)
        return is_own and _try_sharing_rows(use, use.axes, layouts)
    if anchors and group.rows is not None:
        weightless = node.is_a(ops.matmul) and not any(source.is_constant for source in node.inputs)
        return group.is_attention and weightless and _try_sharing_rows(use, use.axes, layouts)
    if not anchors:
        kept = next(iter(node.instance.axis_maps), ())
        axes = tuple(use.axes[axis] for axis in kept if axis is not None)
        stands_alone = node.kind is OperatorKind.REDUCTION and use.aligned and group.rows is None
        if not stands_alone:
            joins = _try_sharing_rows(use, axes, layouts)
            group.is_attention |= joins and node.is_a(ops.attend)
            return joins
    if group.anchored or not use.aligned or not _same_order(node, group.root, layouts):
        return False
    if _follows_softmax(node) and node.shape == group.root.shape:
        group.is_attention = _try_sharing_rows(use, use.axes[:-1], layouts)
    may_strip = node in group.strips and node.shape == group.root.shape
    if may_strip and _try_sharing_rows(use, (use.axes[0], *use.axes[2:]), layouts):
        group.pointwise = node
    group.anchored = not (group.is_attention or group.pointwise)
    return True


def _same_order(node: Node, root: Node, layouts: BufferLayouts) -> bool:
    """Whether the vector lanes that suit `node` also suit the stores of `root`."""
    ours, theirs = (layouts.significant_order(one) for one in (node, root))
    if node.shape == root.shape:
        return ours[-1:] == theirs[-1:]
    plain = ours == tuple(sorted(ours)) and theirs == tuple(sorted(theirs))
    return plain and node.is_a(*_MATMULS) and node.inputs[1].rank == 2


def _try_sharing_rows(use: _Use, axes: AxisMap, layouts: BufferLayouts) -> bool:
    """Whether the group's rows can lie along `axes`. If it has none yet, they are set."""
    group, root = use.group, use.group.root
    order = layouts.significant_order(root)
    if group.rows is not None:
        return group.rows <= set(axes)
    count = next((at for at, axis in enumerate(order) if axis not in axes), len(order))
    row = dims.product(root.shape[axis] for axis in order[count:])
    if group.anchored or count == len(order) or (count == 0 and len(order) > 1):
        return False
    if dims.typical(row) > costs.MAX_FUSED_ROW:
        return False
    group.rows = frozenset(order[:count])
    return True
