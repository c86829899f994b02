"""Winograd's convolution, where its fewer multiplications outweigh its larger weights.

convolve(x, w)  ->  winograd_result(winograd_image(x) @ winograd_weights(w))

That is for 3 x 3 windows, and on a large image it is one kernel, which goes by strips. Any other
window, dilated or not, can be transformed along one axis.
"""

from __future__ import annotations

import math
from collections import Counter

from kilnc.base import dims, dtypes
from kilnc.base.dtypes import DType
from kilnc.base.target import WORD, Target
from kilnc.compiler import costs, ops
from kilnc.compiler.graph.choices import GraphChoices, Option
from kilnc.compiler.graph.folding import apply
from kilnc.compiler.graph.nodes import Graph, Node, Operation, constant
from kilnc.compiler.graph.operator_analysis import Instance
from kilnc.compiler.graph.rewriter import Rule

# The other options are 0 for the direct form, and the sizes of square tiles.
_LINES, _STRIPS = "lines", "strips"
_STRIP_TILE = max(ops.TILE_SIZES)
_MAX_INTEGER_CHANNELS = dtypes.int32.highest // (4 * 9 * 255**2)  # Sums come out 4 times as large.


def winograd_rule(target: Target, bfloat16: bool, choices: GraphChoices) -> Rule:
    """With `bfloat16`, Winograd's form competes with a direct convolution in that type."""
    advantage = costs.WINOGRAD_MIN_GAIN
    if bfloat16:
        advantage *= max(dot.group * dot.rows for dot in target.dots_on([dtypes.bfloat16]))

    work = Counter[Instance]()

    def use_winograd(node: Operation, graph: Graph) -> Node | None:
        if not node.is_a(ops.convolve):
            return None
        if node.inputs[0].dtype is dtypes.int16 and node.dtype is dtypes.int32:
            return _by_winograd(node, 2) if pays_in_integers(node, target) else None
        if node.dtype is not dtypes.float32 or not _is_eligible(node):
            return None
        options: list[Option] = [
            0,
            *ops.TILE_SIZES * _is_square(node),
            *[_LINES] * bool(_line(node)),
            *[_STRIPS] * _is_square(node),
        ]
        if len(options) == 1:
            return None
        name = f"convolve {node.shape} by {node.inputs[1].shape}" + " in bfloat16" * bfloat16
        cycles = {
            x: _cycles(node, x, target) * (advantage if x else 1) for x in options if x != _STRIPS
        }
        if not work:  # Of the graph as it came, since this rule takes its convolutions away.
            for other in (x for x in graph.nodes if isinstance(x, Operation) and not x.is_constant):
                work[other.instance] += other.instance.operations
        if work[node.instance] < costs.WINOGRAD_MIN_SHARE * work.total():
            cycles[0] = 0
        best = min(cycles, key=cycles.__getitem__)
        best = _STRIPS if best == _STRIP_TILE and _pays_in_strips(node, target) else best
        chosen = choices.choose(name, node.origins, options, best)
        if chosen == _STRIPS:
            return _by_winograd(node, _STRIP_TILE, in_strips=True)
        if isinstance(chosen, str):
            return _by_lines(node)
        return _by_winograd(node, chosen) if chosen else None

    return use_winograd


def _is_eligible(node: Operation) -> bool:
    if not node.is_a(ops.convolve) or node.is_constant or node["groups"] != 1:
        return False
    weights = node.inputs[1]
    is_wide = min(map(dims.typical, weights.shape[:2])) >= costs.WINOGRAD_MIN_CHANNELS
    return is_wide and weights.is_constant


def _is_square(node: Operation) -> bool:
    is_plain = (node["strides"], node["dilations"]) == ((1, 1), (1, 1))
    return is_plain and node.inputs[1].shape[2:] == (3, 3)


def _line(node: Operation) -> ops.Line | None:
    """The axis with the most taps, and then the least waste, among those with no stride."""
    axes = zip(node.inputs[1].shape[2:], node["dilations"], strict=True)
    lines = [ops.Line(axis, dims.typical(taps), step) for axis, (taps, step) in enumerate(axes)]

    def is_possible(line: ops.Line) -> bool:
        # A dilated tile spans so many pixels that an image of unknown size may not fill one.
        is_unknown = len(lines) > 1 and not isinstance(node.shape[2 + line.axis], int)
        is_risky = is_unknown and node["dilations"][line.axis] > 2
        return line.taps > 1 and node["strides"][line.axis] == 1 and not is_risky

    def merit(line: ops.Line) -> tuple[int, float]:
        extent = dims.typical(node.shape[2 + line.axis])
        return line.taps, round(extent / max(dims.typical(line.tiles(extent)), 1), 1)

    return max(filter(is_possible, lines), key=merit, default=None)


def _pays_in_strips(node: Operation, target: Target) -> bool:
    """Strips keep the transformed image out of memory, but each of them reads all the weights."""
    batch, filters, *space = map(dims.typical, node.shape)
    channels = dims.typical(node.inputs[1].shape[1])
    rows, columns = (math.ceil(extent / _STRIP_TILE) for extent in space)
    transformed = (_STRIP_TILE + 2) ** 2 * batch * rows * columns * (channels + filters)
    kept = min(columns, max(costs.STRIP_TILES)) * (channels + filters)
    is_large = transformed * node.dtype.bytes > target.max_cached_bytes / 2
    return is_large and channels * filters <= costs.WINOGRAD_STRIP_TRAFFIC * kept


def pays_in_integers(node: Operation, target: Target) -> bool:
    """For a convolution of bytes centred in 16 bits, which leaves room to transform them."""
    if not (_is_eligible(node) and _is_square(node)):
        return False
    if dims.limits(node.inputs[1].shape[1])[1] > _MAX_INTEGER_CHANNELS:
        return False
    direct, tiled = (_cycles(node, size, target, dtypes.int16) for size in (0, 2))
    return tiled * costs.WINOGRAD_MIN_GAIN < direct


def _cycles(
    node: Operation, option: Option, target: Target, dtype: DType = dtypes.float32
) -> float:
    batch, filters, *space = map(dims.typical, node.shape)
    _, channels, *window = map(dims.typical, node.inputs[1].shape)
    points, taps = 1, math.prod(window)  # Each point of a tile is a convolution with such taps.
    if option == _LINES and (line := _line(node)):
        points, taps = line.points, taps // line.taps * line.pieces
        space[line.axis] = dims.typical(line.tiles(space[line.axis]))
    elif isinstance(option, int) and option:
        points, taps, space = (option + 2) ** 2, 1, [math.ceil(x / option) for x in space]
    tiles = batch * math.prod(space)
    vectors_in, vectors_out = (math.ceil(count / target.lanes) for count in (channels, filters))
    rate = target.core.fma_ports / (1 if target.fused_multiply_add else 2)
    arithmetic = points * taps * tiles * channels * vectors_out / (rate * WORD / dtype.bytes)
    weights = points * taps * channels * filters * dtype.bytes
    # By one core's bandwidth, so that the choice and its rounding do not depend on the threads.
    streaming = weights / (target.core.memory_bandwidth * costs.WINOGRAD_BANDWIDTH_SHARE)
    transformed = points * tiles * (vectors_in + vectors_out)
    transforms = transformed * costs.WINOGRAD_TRANSFORM_CYCLES * target.lanes / 8
    # Measured: at twice the rate of multiplication, little of the streaming is hidden.
    busy = arithmetic + streaming if dtype.is_integer else max(arithmetic, streaming)
    return busy + (transforms if option else 0)


def _by_winograd(node: Operation, size: int, in_strips: bool = False) -> Node:
    x, weights = node.inputs
    before: dims.Shape = (0, 0, 0, 0)
    after = (0, 0, *(-extent % size for extent in node.shape[2:]))
    if isinstance(x, Operation) and x.is_a(ops.pad) and x.inputs[1].scalar == 0:
        before, after = x["before"], tuple(map(dims.total, zip(x["after"], after, strict=True)))
        x = x.inputs[0]
    if any(margin != 0 for margin in before + after):
        x = apply(ops.pad, x, constant(0, x.dtype), before=before, after=after)
    weights = apply(ops.winograd_weights, weights, size=size)
    if in_strips:
        return apply(ops.winograd_strips, x, weights, size=size, shape=node.shape)
    image = apply(ops.winograd_image, x, size=size)
    points, tiles = image.shape[:2], image.shape[2:-1]
    rows = apply(ops.reshape, image, shape=(*points, dims.product(tiles), image.shape[-1]))
    products = apply(ops.matmul, rows, weights, **({"widen": True} if x.dtype.is_integer else {}))
    by_tile = apply(ops.reshape, products, shape=(*points, *tiles, node.shape[1]))
    return apply(ops.winograd_result, by_tile, size=size, shape=node.shape)


def _by_lines(node: Operation) -> Node:
    (x, weights), line = node.inputs, _line(node)
    assert line is not None
    forward, back = (constant(matrix, node.dtype) for matrix in line.matrices[1:])
    image = apply(ops.line_image, x, line=line, outputs=node.shape[2 + line.axis])
    weights = apply(ops.line_weights, weights, forward, line=line)
    geometry = {name: node[name] for name in ("strides", "dilations")}
    products = apply(ops.line_products, image, weights, **geometry)
    return apply(ops.line_result, products, back, line=line, shape=node.shape)
