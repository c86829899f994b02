"""Separable pooling: a large window is taken one axis at a time.

max_pool(x, 13 x 13)  ->  max_pool(max_pool(x, 13 x 1), 1 x 13)
"""

from __future__ import annotations

import math
from dataclasses import replace

from kilnc.base import dims, dtypes
from kilnc.compiler import costs, ops
from kilnc.compiler.graph.folding import apply
from kilnc.compiler.graph.nodes import Graph, Node, Operation


def separate_pooling(node: Operation, graph: Graph) -> Node | None:
    """A mean of means needs a type that keeps their digits."""
    is_mean = node.is_a(ops.sum_pool, ops.average_pool) and node.inputs[0].dtype.is_float
    if not (
        node.is_a(ops.max_pool) or (is_mean and node.inputs[0].dtype.bits >= dtypes.float32.bits)
    ):
        return None
    (x,), window = node.inputs, node["window"]
    counts, separate = [dims.typical(extent) for extent in x.shape[2:]], 0
    taps = list(map(min, window.size, counts))
    for axis, extent in enumerate(node.shape[2:]):
        counts[axis] = dims.typical(extent)
        separate += math.prod(counts) * taps[axis]
    if math.prod(counts) * math.prod(taps) <= costs.SEPARATE_POOLING * separate:
        return None
    for axis in range(len(taps)):
        x = apply(node.operator, x, **{**dict(node.attributes), "window": _along(window, axis)})
    return x if x.shape == node.shape else None


def _along(window: ops.Window, axis: int) -> ops.Window:
    def only(values: dims.Shape, neutral: int) -> tuple[dims.Dim, ...]:
        return tuple(value if at == axis else neutral for at, value in enumerate(values))

    neutrals = {"size": 1, "strides": 1, "dilations": 1, "before": 0, "after": 0}
    return replace(window, **{key: only(getattr(window, key), x) for key, x in neutrals.items()})  # type: ignore[arg-type]
