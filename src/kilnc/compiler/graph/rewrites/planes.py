"""Images that stay in planes, because nothing around an operator has them channels-last.

A network of convolutions transposes its image once. A lone operator would spend most of its time
on the transposes in and out.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from kilnc.base import dims, dtypes
from kilnc.compiler import costs, ops
from kilnc.compiler.graph.folding import apply
from kilnc.compiler.graph.layouts import CONVOLUTIONS, POOLS, has_many_channels, stays_inside
from kilnc.compiler.graph.nodes import Graph, Node, Operation, constant

_CHANGE_LAYOUT = (*CONVOLUTIONS, ops.winograd_image, ops.line_image, ops.transpose)


def pad_planes(node: Operation, graph: Graph) -> Node | None:
    """pool(x, pads)  ->  pool(pad(x)), whose lanes run along a row with no masks."""
    if not node.is_a(*POOLS) or node.is_constant or stays_inside(node):
        return None
    (x,), window = node.inputs, node["window"]
    # A stride leaves few results to pay for the copy. Only masks made at run time cost more.
    if window.strides[-1] > 1 and (has_many_channels(x) or isinstance(x.shape[-1], int)):
        return None
    before, after = ((0, 0, *margins) for margins in window.margins)
    filler = constant(x.dtype.lowest if node.is_a(ops.max_pool) else 0, x.dtype)
    padded = apply(ops.pad, x, filler, before=before, after=after)
    if _pixels(padded) > costs.MAX_PADDED_GROWTH * _pixels(x) or not _is_alone(node, graph):
        return None
    attributes = dict(node.attributes) | {"window": replace(window, is_padded=True)}
    return apply(node.operator, padded, **attributes)


def multiply_planes(node: Operation, graph: Graph) -> Node | None:
    """convolve(x, w[:, :, 1, 1])  ->  w @ x, with each plane as a row."""
    if not node.is_a(ops.convolve) or node.is_constant or node["groups"] != 1:
        return None
    x, weights = node.inputs
    is_pointwise = {*weights.shape[2:], *node["strides"]} == {1} and weights.rank == x.rank
    if not (is_pointwise and weights.dtype is x.dtype is dtypes.float32 and has_many_channels(x)):
        return None
    if _pixels(x) < costs.MIN_PLANE_PIXELS or not _is_alone(node, graph):
        return None
    rows = apply(ops.reshape, x, shape=(*x.shape[:2], dims.product(x.shape[2:])))
    product = apply(ops.matmul, apply(ops.reshape, weights, shape=weights.shape[:2]), rows)
    return apply(ops.reshape, product, shape=node.shape)


def filter_planes(node: Operation, graph: Graph) -> Node | None:
    """Depthwise convolutions, such as blurs, whose lanes then run along a row."""

    def keeps_planes(other: Node) -> bool:
        return _is_filter(other) or not other.is_a(*_CHANGE_LAYOUT, *POOLS)

    if not (_is_filter(node) and _is_alone(node, graph, keeps_planes)):
        return None
    geometry = {key: node[key] for key in ("strides", "dilations")}
    return apply(ops.convolve_planes, *node.inputs, **geometry)


RULES = [pad_planes, multiply_planes, filter_planes]


def _is_filter(node: Node) -> bool:
    if not (isinstance(node, Operation) and node.is_a(ops.convolve)) or node.is_constant:
        return False
    x, weights = node.inputs
    is_depthwise = node["groups"] == x.shape[1] == node.shape[1] and weights.rank == x.rank
    if not (is_depthwise and weights.dtype is x.dtype is dtypes.float32):
        return False
    stride, width = node["strides"][-1], node.shape[-1]
    if has_many_channels(x):  # They fill the lanes too, whatever the width turns out to be.
        return stride == 1 and dims.limits(width)[0] >= costs.MIN_PLANE_WIDTH
    return stride <= 2 and dims.typical(width) > dims.typical(x.shape[1])


def _pixels(image: Node) -> int:
    return dims.typical(dims.product(image.shape[2:]))


def _keeps_planes(node: Node) -> bool:
    return not node.is_a(*_CHANGE_LAYOUT)


def _is_alone(
    start: Operation, graph: Graph, keeps_planes: Callable[[Node], bool] = _keeps_planes
) -> bool:
    """Whether tensors of its rank join `start` only to nodes that keep planes."""
    seen, pending = set[Node]([start]), list[Node]([start])
    while pending:
        node = pending.pop()
        sources = node.inputs if isinstance(node, Operation) else ()
        near = {x for x in (*sources, *graph.consumers[node]) if not x.is_constant} - seen
        if not all(map(keeps_planes, near)):
            return False
        seen |= near
        pending += (x for x in near if x.rank == start.rank)
    return True
