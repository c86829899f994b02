"""Strips: a depthwise convolution feeds a pointwise one through the cache, in runs of pixels."""

from __future__ import annotations

from kilnc.base import dims, dtypes
from kilnc.base.target import Target
from kilnc.compiler import ops
from kilnc.compiler.graph.choices import GraphChoices
from kilnc.compiler.graph.nodes import Graph, Node, Operation


def depthwise_before(node: Node) -> Operation | None:
    """The depthwise convolution whose activation `node` convolves pointwise, if it does."""
    if not _has_float_weights(node) or dims.product(node.inputs[1].shape[2:]) != 1:
        return None
    source, weights = node.inputs
    if source.shape[1:] != (weights.shape[1], *node.shape[2:]):
        return None
    while source.is_a(*ops.ELEMENTWISE):
        others = [x for x in source.inputs if not x.is_constant]
        if any(x.shape != source.shape for x in others):
            return None  # Such as the gate of squeeze-and-excite, which needs the whole image.
        source = others[0]
    is_depthwise = _has_float_weights(source) and source.inputs[1].shape[:2] == (
        weights.shape[1],
        1,
    )
    return source if is_depthwise and isinstance(source, Operation) else None


def _has_float_weights(node: Node) -> bool:
    is_run = node.is_a(ops.convolve) and not node.inputs[0].is_constant
    return is_run and node.inputs[1].is_constant and node.inputs[1].dtype is dtypes.float32


def choose_strips(graph: Graph, choices: GraphChoices, target: Target) -> set[Node]:
    """Only where tuning has found that they pay. On Zen 3 they tie, or lose up to 15%."""
    chosen: set[Node] = set()
    for node in () if target.gpu else graph.nodes:
        if isinstance(node, Operation) and (depthwise := depthwise_before(node)):
            name = f"strips {depthwise.inputs[1].shape} into {node.shape}"
            nodes = (*depthwise.origins, *node.origins)
            if choices.choose(name, nodes, ("whole", "strips"), "whole") == "strips":
                chosen.add(node)
    return chosen
