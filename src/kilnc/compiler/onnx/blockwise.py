"""Importing tensors that are quantized by blocks, which several operators spell differently."""

from __future__ import annotations

import numpy as np

from kilnc.base import dims, dtypes
from kilnc.base.dtypes import float32, uint8
from kilnc.base.traversal import topological
from kilnc.compiler import ops
from kilnc.compiler.graph.folding import apply
from kilnc.compiler.graph.nodes import Constant, Node, constant
from kilnc.compiler.graph.rewrites.narrow_weights import narrow_form
from kilnc.compiler.onnx.builders import cast, decoded, fitted, move_axis
from kilnc.ir.layout.elements import CODES


def code_bits(x: Node) -> int | None:
    """Of integers that can be packed into words."""
    if x.dtype.name not in ("int2", "uint2", "int4", "uint4", "int8", "uint8"):
        return None
    return CODES[x.dtype].bits if x.dtype.is_code else 8


def from_bytes(packed: Node, scales: Node, zeros: Node, format: ops.BlockFormat) -> Node:
    """The real values of rows whose bytes hold codes, the first in the lowest bits."""
    size = dims.round_up(format.length, format.block) * format.bits // 8
    words = apply(ops.pack_words, fitted(packed, packed.rank - 1, size), bits=8)
    return _dequantized(words, scales, zeros, format)


def from_codes(x: Node, scales: Node, zeros: Node, axis: int, bits: int, block: int) -> Node:
    """The real values of integers in blocks along a static `axis`. `zeros` may be a scalar."""
    format, last = ops.BlockFormat(bits, block, dims.typical(x.shape[axis])), x.rank - 1

    def unsigned(values: Node) -> Node:
        offset = constant((1 << bits - 1) * values.dtype.name.startswith("int"), uint8)
        return apply(ops.add, cast(decoded(values), uint8), offset)

    def in_rows(values: Node) -> Node:
        return move_axis(values, axis, last) if values.rank else values

    codes = fitted(in_rows(unsigned(x)), last, dims.round_up(format.length, block))
    words = apply(ops.pack_words, codes, bits=bits)
    return move_axis(
        _dequantized(words, in_rows(scales), in_rows(unsigned(zeros)), format), last, axis
    )


def _dequantized(words: Node, scales: Node, zeros: Node, format: ops.BlockFormat) -> Node:
    parts = words, narrow_form(scales) or _narrowest(scales), zeros
    return cast(apply(ops.dequantize_blocks, *parts, format=format), scales.dtype)


def _narrowest(scales: Node) -> Node:
    """In 16 bits if that loses nothing, as when the weights were quantized from 16 bits."""
    sources = list(topological([scales]))
    is_view = all(x.is_a(ops.reshape, ops.transpose) for x in sources[1:])
    if scales.dtype is not float32 or not (is_view and isinstance(stored := sources[0], Constant)):
        return scales
    for dtype in (dtypes.bfloat16, dtypes.float16):
        with np.errstate(over="ignore"):
            if np.array_equal((values := stored.read()).astype(dtype.numpy), values):
                return cast(scales, dtype)
    return scales
