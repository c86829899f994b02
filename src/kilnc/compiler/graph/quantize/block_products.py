"""Products with weights that are quantized by blocks, in integers where the model allows it.

The activations are rounded to 8 bits, with a scale for each short block of a row: language models
have outliers so large that a scale for the whole row would round the rest to zero.
"""

from __future__ import annotations

from kilnc import te
from kilnc.base import dims, dtypes
from kilnc.base.dtypes import DType, float32, int8, int16, int32
from kilnc.base.target import WORD, Target
from kilnc.compiler import ops
from kilnc.compiler.graph.folding import apply
from kilnc.compiler.graph.nodes import Graph, Node, Operation, constant
from kilnc.compiler.graph.rewriter import Rule
from kilnc.compiler.graph.rewrites.narrow_weights import blocks_under

_MAX_BLOCK = 32  # Activations that share a scale.


def block_product_rule(target: Target) -> Rule:
    def use_integers(node: Operation, graph: Graph) -> Node | None:
        weights = blocks_under(node)
        if not (weights and (format := weights["format"]).rounds_activations):
            return None
        if not (types := _operand_types(format, target)):
            return None
        (words, scales, zeros), block = weights.inputs, min(format.block, _MAX_BLOCK)
        codes, steps, sums = _quantized(node.inputs[0], format, block, types[0])
        zeros = apply(ops.cast, zeros, dtype=float32) if not zeros.rank else zeros
        if offset := ops.signed_offset(format, types[1]):
            zeros = apply(ops.cast, zeros, dtype=float32)
            zeros = apply(ops.subtract, zeros, constant(offset, float32))
        shifts = [sums, zeros] if zeros.rank else [apply(ops.multiply, sums, zeros)]
        attributes = {"format": format, "block": block, "dtype": types[1]}
        rows = apply(ops.integer_matmul_blocks, codes, words, scales, steps, *shifts, **attributes)
        return apply(ops.reshape, rows, shape=node.shape)

    return use_integers


def _operand_types(format: ops.BlockFormat, target: Target) -> tuple[DType, DType] | None:
    """Of the activations and the weights, for the best dot instruction that is exact."""
    pairs = [(int8, dtypes.uint8), (int8, int8), (int8, dtypes.nibble), (int16, int16)]
    suited = (x for x in pairs if x[1] is not dtypes.nibble or format.bits <= 4)
    return next((pair for pair in suited if target.dot(*pair, int32)), None)


def _quantized(
    x: Node, format: ops.BlockFormat, block: int, dtype: DType
) -> tuple[Node, Node, Node]:
    """The codes of `x` as a matrix, and each block's scale and real sum."""
    rows, count = dims.product(x.shape[:-1]), dims.ceil_div(format.length, block)
    x = apply(ops.reshape, x, shape=(rows, format.length))
    if rest := count * block - format.length:
        x = apply(ops.pad, x, constant(0, float32), before=(0, 0), after=(0, rest))

    def by_block(values: Node, reducer: te.Reducer) -> Node:
        return apply(ops.reduce_blocks, values, block=block, reducer=reducer)

    steps = apply(
        ops.multiply, by_block(apply(ops.absolute, x), te.max), constant(1 / 127, float32)
    )
    ordered = apply(ops.in_dot_order, x, format=format, group=WORD // dtype.bytes)
    each = apply(ops.repeat, steps, counts=(1, block))
    codes = apply(ops.quantize, ordered, each, constant(0, dtype))
    totals = by_block(apply(ops.cast, codes, dtype=int32), te.sum)
    return codes, steps, apply(ops.multiply, apply(ops.cast, totals, dtype=float32), steps)
