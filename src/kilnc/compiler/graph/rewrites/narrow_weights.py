"""Operands that decode: narrow weights stay narrow, and the kernels that read them convert them.

    x @ float32(w)            ->  matmul_narrow(x, w)
    x @ dequantize_blocks(w)  ->  matmul_blocks(x, w)
    decode(table)[ids]        ->  decode(table[ids])

Any other reader gets weights that were widened when compiling.
"""

from __future__ import annotations

from kilnc.base import dtypes
from kilnc.base.dtypes import float32
from kilnc.compiler import ops
from kilnc.compiler.graph.folding import apply
from kilnc.compiler.graph.nodes import Graph, Node, Operation
from kilnc.compiler.graph.operator_analysis import OperatorKind


def narrow_form(node: Node) -> Node | None:
    """The 16-bit floats that `node` is a widened view of, in its shape."""
    if not isinstance(node, Operation) or node.dtype is not float32:
        return None
    if node.is_a(ops.cast):
        source = node.inputs[0]
        return source if source.dtype in (dtypes.float16, dtypes.bfloat16) else None
    if not (node.kind is OperatorKind.VIEW or node.is_a(ops.concat)):
        return None
    parts = list(filter(None, map(narrow_form, node.inputs)))
    is_whole = len(parts) == len(node.inputs) and len({x.dtype for x in parts}) == 1
    return node.with_inputs(parts) if is_whole else None


def blocks_under(product: Operation) -> Operation | None:
    """The weights of a matrix product, if they are quantized by blocks of its sum."""
    if not product.is_a(ops.matmul) or product.is_constant or product.dtype is not float32:
        return None
    weights = product.inputs[1]
    if not (isinstance(weights, Operation) and weights.is_a(ops.transpose) and weights.rank == 2):
        return None
    (blocks,) = weights.inputs
    is_match = blocks.is_a(ops.dequantize_blocks) and blocks.is_constant
    return blocks if is_match and isinstance(blocks, Operation) else None


def decode_blocks_in_product(node: Operation, graph: Graph) -> Node | None:
    if not (blocks := blocks_under(node)):
        return None
    return apply(ops.matmul_blocks, node.inputs[0], *blocks.inputs, format=blocks["format"])


def widen_in_product(node: Operation, graph: Graph) -> Node | None:
    if not node.is_a(ops.matmul) or node.is_constant or not node.inputs[1].is_constant:
        return None
    weights = narrow_form(node.inputs[1])
    return weights and apply(ops.matmul_narrow, node.inputs[0], weights)


def decode_after_gather(node: Operation, graph: Graph) -> Node | None:
    if not node.is_a(ops.gather) or node.is_constant or not node.inputs[0].is_constant:
        return None
    table, indices = node.inputs
    if narrow := narrow_form(table):
        return apply(ops.cast, node.with_inputs([narrow, indices]), dtype=float32)
    if not isinstance(table, Operation) or not table.is_a(ops.dequantize_blocks):
        return None
    parts = (node.with_inputs([x, indices]) if x.rank else x for x in table.inputs)
    return table.with_inputs(parts) if node["axis"] < table.rank - 1 else None


def gather_from_tied_weights(node: Operation, graph: Graph) -> Node | None:
    """table[ids]  ->  table.T[:, ids].T, if a product reads `table.T`, so that one copy serves."""
    if not node.is_a(ops.gather) or node.is_constant or node["axis"] != 0:
        return None
    table, indices = node.inputs
    for turned in graph.consumers[table] if table.is_constant and table.rank == 2 else ():
        products = (x for x in graph.consumers[turned] if x.is_a(ops.matmul, ops.matmul_narrow))
        if turned.is_a(ops.transpose) and any(x.inputs[1] is turned for x in products):
            columns = apply(ops.gather, turned, indices, axis=1)
            return apply(ops.transpose, columns, order=(*range(1, node.rank), 0))
    return None


def is_cached(node: Node) -> bool:
    """Whether `node` is a view of a cache."""
    while isinstance(node, Operation) and node.is_simple_view:
        (node,) = node.inputs
    return node.is_a(ops.append, ops.overwrite) and node.inputs[0].is_a(ops.cache)


def read_cache_in_place(node: Operation, graph: Graph) -> Node | None:
    """A product widens a cache's entries as it loads them, so that no copy is made."""
    narrow = narrow_form(node.inputs[1]) if node.is_a(ops.matmul) else None
    return node.with_inputs([node.inputs[0], narrow]) if narrow and is_cached(narrow) else None
