"""Group and instance normalization of a convolution's result, by the moments of each channel.

Exporters write `reshape(normalize(reshape(x, [n, groups, -1])))`. That result has its channels
innermost, so a group is scattered all over it. But a channel's sums take whole vectors, and a
group's moments follow from its channels'. The rest is elementwise, and fuses with what comes next.
"""

from __future__ import annotations

from kilnc.base import dims, dtypes
from kilnc.base.traversal import topological
from kilnc.compiler import ops
from kilnc.compiler.graph.folding import apply
from kilnc.compiler.graph.layouts import CONVOLUTIONS, has_many_channels
from kilnc.compiler.graph.nodes import Graph, Node, Operation, constant
from kilnc.compiler.graph.rewrites.algebra import merge_reshapes


def normalize_by_channels(node: Operation, graph: Graph) -> Node | None:
    """normalize(x)  ->  (x - mean[channel]) * scale[channel]"""
    if not (node.is_a(ops.normalize) and node["axes"] == tuple(range(2, node.rank))):
        return None
    if dict(node.attributes).get("center") is False or not (x := _image_under(node.inputs[0])):
        return None
    space, groups = tuple(range(2, x.rank)), node.shape[1]
    mean = apply(ops.mean, x, axes=space)
    # As `x - mean`, it would be shared with the result, and so be stored.
    variance = apply(ops.mean, _squared_difference(mean, x), axes=space)
    if groups != x.shape[1]:
        own, mean = mean, _group_mean(mean, groups)
        variance = _group_mean(apply(ops.add, variance, _squared_difference(own, mean)), groups)
    padded = apply(ops.add, variance, constant(node["epsilon"], x.dtype))
    scale = apply(ops.reciprocal, apply(ops.sqrt, padded))
    result = apply(ops.multiply, apply(ops.subtract, x, mean), scale)
    return apply(ops.reshape, result, shape=node.shape)


def scale_by_channels(node: Operation, graph: Graph) -> Node | None:
    """reshape(x) * scale[group]  ->  reshape(x * scale[channel]), and likewise for a bias."""
    if not (node.is_a(ops.multiply, ops.add) and node.inputs[0].is_a(ops.reshape)):
        return None
    grouped, factor = node.inputs
    if not (factor.is_constant and node.rank > 2 and grouped.shape == node.shape):
        return None
    per_group = (node.shape[1], *[1] * (node.rank - 2))
    if factor.shape not in (per_group, (1, *per_group)):
        return None
    if not (x := _image_under(grouped)):
        return None
    column = apply(ops.reshape, factor, shape=(node.shape[1], *[1] * (x.rank - 2)))
    counts = ops.replaced((1,) * column.rank, 0, x.shape[1] // node.shape[1])
    # Without the copy, the repeat would be left to run time.
    factor = apply(ops.copy, apply(ops.repeat, column, counts=counts))
    return apply(ops.reshape, apply(node.operator, x, factor), shape=node.shape)


RULES = [normalize_by_channels, scale_by_channels, merge_reshapes]


def _image_under(grouped: Node) -> Node | None:
    """The convolved image that `grouped` is, or whose channels it has gathered into groups."""
    x = (
        grouped.inputs[0]
        if isinstance(grouped, Operation) and grouped.is_a(ops.reshape)
        else grouped
    )
    if min(x.rank, grouped.rank) < 3 or x.shape[0] != grouped.shape[0] or x.is_constant:
        return None
    channels, groups = x.shape[1], grouped.shape[1]
    if not (isinstance(channels, int) and isinstance(groups, int) and groups):
        return None
    if channels % groups or x.dtype is not dtypes.float32 or not has_many_channels(x):
        return None

    def sources(node: Node) -> list[Node]:
        if node.is_a(*CONVOLUTIONS, ops.transpose, ops.matmul) or not isinstance(node, Operation):
            return []
        return [source for source in node.inputs if source.rank == x.rank]

    return x if any(node.is_a(*CONVOLUTIONS) for node in topological([x], sources)) else None


def _squared_difference(x: Node, y: Node) -> Node:
    return apply(ops.small_power, apply(ops.subtract, x, y), exponent=2)


def _group_mean(moments: Node, groups: dims.Dim) -> Node:
    """Each channel sums its own group, so that readers need no division to find their value."""
    batch, channels = moments.shape[:2]
    if groups == 1:
        return apply(ops.mean, moments, axes=(1,))
    members = apply(ops.reshape, moments, shape=(batch, groups, channels // groups))
    repeated = apply(ops.repeat, members, counts=(1, channels // groups, 1))
    return apply(ops.reshape, apply(ops.mean, repeated, axes=(2,)), shape=moments.shape)
