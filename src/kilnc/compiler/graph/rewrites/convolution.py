"""Convolutions that can do less: those with a gated input, and those with taps in the padding."""

from __future__ import annotations

import math

from kilnc.base import dims, dtypes
from kilnc.compiler import costs, ops
from kilnc.compiler.graph.choices import GraphChoices
from kilnc.compiler.graph.folding import apply
from kilnc.compiler.graph.nodes import Graph, Node, Operation
from kilnc.compiler.graph.rewriter import Rule

_GATED = ("image", "weights")


def gate_weights_rule(choices: GraphChoices) -> Rule:
    """convolve(x * gate, w)  ->  convolve(x, w * gate), with weights of its own for each image.

    The gate of squeeze-and-excite has one factor for each image and channel. A large image has
    far more pixels to multiply by it than there are filters.
    """

    def gate_weights(node: Operation, graph: Graph) -> Node | None:
        if not node.is_a(ops.convolve) or node["groups"] != 1 or node.is_constant:
            return None
        gated, weights = node.inputs
        is_plain = weights.is_constant and weights.dtype is gated.dtype is dtypes.float32
        if not (is_plain and gated.is_a(ops.multiply) and graph.has_one_consumer(gated)):
            return None
        (filters, channels, *window), ones = weights.shape, (1,) * (node.rank - 2)
        gate, image = sorted(gated.inputs, key=lambda x: x.shape == gated.shape)
        batch = gated.shape[0]
        if (gate.shape, image.shape, *window) != ((batch, channels, *ones), gated.shape, *ones):
            return None
        pixels = dims.typical(dims.product(image.shape[2:]))
        pays = pixels >= costs.GATED_PIXELS_PER_FILTER * dims.typical(filters)
        name = f"gate {gated.shape} before {weights.shape}"
        if choices.choose(name, node.origins, _GATED, _GATED[pays]) == "image":
            return None
        # Filters go last, so that packing a panel is a plain copy.
        rows = apply(ops.reshape, weights, shape=(filters, channels))
        gate = apply(ops.reshape, gate, shape=(batch, channels, 1))
        scaled = apply(ops.multiply, apply(ops.transpose, rows, order=(1, 0)), gate)
        own = apply(ops.transpose, scaled, order=(0, 2, 1))
        own = apply(ops.reshape, own, shape=(*own.shape, *ones))
        return apply(ops.convolve, image, own, **dict(node.attributes), by_image=True)

    return gate_weights


def drop_idle_taps(node: Operation, graph: Graph) -> Node | None:
    """Cuts off the taps that meet only zero padding, as on a small map with a dilated window."""
    padded = node.inputs[0] if node.is_a(ops.convolve) and node.dtype.is_float else None
    if not (isinstance(padded, Operation) and padded.is_a(ops.pad)):
        return None
    (image, filler), weights = padded.inputs, node.inputs[1]
    before, after = list(padded["before"]), list(padded["after"])
    geometry = zip(node["strides"], node["dilations"], strict=True)
    for axis, (stride, dilation) in enumerate(geometry if filler.scalar == 0 else (), 2):
        match before[axis], image.shape[axis], node.shape[axis], weights.shape[axis]:
            case int(margin), int(extent), int(outputs), int(taps) if margin >= 0:
                first = max(math.ceil((margin - (outputs - 1) * stride) / dilation), 0)
                end = min(math.ceil((margin + extent) / dilation), taps)
                if 0 < (length := end - first) < taps:
                    weights = apply(ops.slice_axis, weights, axis=axis, start=first, length=length)
                    before[axis] -= first * dilation
                    after[axis] -= (taps - end) * dilation
    if weights is node.inputs[1]:
        return None
    if any(margin != 0 for margin in before + after):
        image = apply(ops.pad, image, filler, before=tuple(before), after=tuple(after))
    return node.with_inputs([image, weights])
