"""Attention in the form that a schedule can run by blocks of keys, in memory linear in the length.

    softmax(scores + mask) @ values  ->  attend(scores + mask, values, visible_tiles(mask))

A mask that is made from positions, or from a vector of keys, is computed where it is added, and so
is never stored. The block mask is the same for all heads and layers, which CSE finds.
"""

from __future__ import annotations

from kilnc import te
from kilnc.base import dims, dtypes
from kilnc.base.traversal import topological
from kilnc.compiler import costs, ops
from kilnc.compiler.graph.folding import apply
from kilnc.compiler.graph.nodes import Graph, Node, Operation, constant
from kilnc.compiler.graph.operator_analysis import OperatorKind


def recognize_attention(node: Operation, graph: Graph) -> Node | None:
    if not node.is_a(ops.matmul) or node.attributes or node.dtype is not dtypes.float32:
        return None
    weights, values = node.inputs
    condition, softmax = _zeroed(weights)
    if values.is_constant or not (isinstance(softmax, Operation) and softmax.is_a(ops.softmax)):
        return None
    is_nan = condition is not None and condition.is_a(ops.isnan) and softmax in condition.inputs
    readers = {node} if condition is None else {weights, *[condition] * is_nan}
    is_private = set(graph.consumers[softmax]) == readers and softmax not in graph.results
    if softmax["axes"] != (softmax.rank - 1,) or not (
        is_private and graph.has_one_consumer(weights)
    ):
        return None
    if condition and not is_nan and condition.shape[-1:] not in ((), (1,)):
        return None
    scores, bias = _masked_scores(softmax.inputs[0], graph)
    visible = [_inlining(ops.visible_tiles, [bias])] if _may_hide_blocks(bias, scores) else []
    result = apply(ops.attend, scores, values, *visible, **({"or_zero": True} if is_nan else {}))
    if condition and not is_nan:
        return apply(ops.where, condition, constant(0, node.dtype), result)
    return result


def _zeroed(node: Node) -> tuple[Node | None, Node]:
    """`(condition, x)` if `node` is `where(condition, 0, x)`, as for queries that see no key."""
    if node.is_a(ops.where) and node.inputs[1].scalar == 0 and node.inputs[2].shape == node.shape:
        return node.inputs[0], node.inputs[2]
    return None, node


def _masked_scores(node: Node, graph: Graph) -> tuple[Node, Node]:
    """`node` with its masks inlined, and what they would make of scores that are all zero."""
    is_masking = node.is_a(ops.add, ops.subtract, ops.where, ops.maximum)
    if not (isinstance(node, Operation) and is_masking and graph.has_one_consumer(node)):
        return node, constant(0, node.dtype)
    found = [x for x in node.inputs if x.shape == node.shape and _comes_from_product(x)]
    terms = node.inputs[:1] if node.is_a(ops.subtract) else node.inputs[-2:]
    if len(found) != 1 or found[0] not in terms:
        return node, constant(0, node.dtype)
    inner, side = _masked_scores(found[0], graph), node.inputs.index(found[0])
    if node.is_a(ops.add) and _is_zero(node.inputs[1 - side]):
        return inner
    scores, bias = ([*node.inputs[:side], own, *node.inputs[side + 1 :]] for own in inner)
    return _inlining(node.operator, scores, inner[0]), apply(node.operator, *bias)


def _is_zero(mask: Node) -> bool:
    """Exporters spell out a mask even where nothing is masked."""
    copy = _inlining(ops.copy, [mask])
    return isinstance(copy, Operation) and copy.instance.output.body is te.const(0, mask.dtype)


def _comes_from_product(node: Node) -> bool:
    light = (OperatorKind.ELEMENTWISE, OperatorKind.VIEW)
    size = dims.product(node.shape)

    def sources(one: Node) -> list[Node]:
        is_light = isinstance(one, Operation) and one.kind in light
        return [x for x in one.inputs if is_light and dims.product(x.shape) == size]

    return any(one.is_a(ops.matmul) for one in topological([node], sources))


def _may_hide_blocks(bias: Node, scores: Node) -> bool:
    """A bias for each head is as large as the scores, and would take as long to look through."""
    if bias.rank < 2 or bias.shape[-1] != scores.shape[-1] or scores.shape[-2] == 1:
        return False
    is_shared = bias.shape != scores.shape or bias.shape[-3:-2] in ((), (1,))
    is_long = dims.limits(scores.shape[-1])[1] > costs.MAX_UNBLOCKED_KEYS
    return is_shared and is_long and bias.shape[-2] in (1, scores.shape[-2])


def _is_recomputed(node: Node) -> bool:
    """Whether it is light work on a whole square of queries and keys, or on positions alone."""

    def is_light(one: Node) -> bool:
        is_view = isinstance(one, Operation) and one.kind is OperatorKind.VIEW
        return is_view or one.is_a(*ops.ELEMENTWISE)

    if is_light(node) and node.rank > 1 and 1 not in node.shape[-2:]:
        return True
    sources = topological([node], lambda one: one.inputs if is_light(one) else ())
    return all(is_light(one) or one.scalar is not None for one in sources)


def _inlining(operator: ops.Operator, operands: list[Node], kept: Node | None = None) -> Node:
    """`operator` on `operands`, with the masks among them inlined, unless that would be costly."""
    nodes = list(topological(operands, lambda x: x.inputs * (x is not kept and _is_recomputed(x))))
    inner = [x for x in nodes if x is not kept and _is_recomputed(x)]
    inputs = [x for x in nodes if x not in inner]
    work = sum(x.is_a(*ops.ELEMENTWISE) and 1 not in x.shape[-2:] for x in inner)
    is_smaller = all(x is kept or x.rank < 2 or 1 in x.shape[-2:] for x in inputs)
    if not (inner and is_smaller and work <= costs.MAX_INLINED_MASK):
        return apply(operator, *operands)
    number = {node: at for at, node in enumerate((*inputs, *inner))}.__getitem__

    def call(node: Node) -> ops.Call:
        if isinstance(node, Operation):
            return ops.Call(node.operator, tuple(map(number, node.inputs)), node.attributes)
        contents = {"dtype": node.dtype, "elements": node.elements, "shape": node.shape}
        return ops.Call(ops.literal, (), tuple(contents.items()))

    calls = (*map(call, inner), ops.Call(operator, tuple(map(number, operands)), ()))
    return Operation(ops.formula, tuple(inputs), (("calls", calls),))
