"""Products and embedding tables whose weights are quantized by blocks."""

from __future__ import annotations

from kilnc.base import dims, dtypes
from kilnc.base.errors import ModelError, UnsupportedError
from kilnc.compiler import ops
from kilnc.compiler.graph.folding import apply
from kilnc.compiler.graph.nodes import Node, constant
from kilnc.compiler.onnx import blockwise
from kilnc.compiler.onnx.attributes import axis_of, static_size
from kilnc.compiler.onnx.builders import biased, cast, conformed, filled, move_axis, reshaped
from kilnc.compiler.onnx.operators.contractions import matmul
from kilnc.compiler.onnx.table import MICROSOFT, operator

_INT8_ACCURACY = 4


def _check_format(bits: int, block: int) -> None:
    if bits not in (2, 4, 8) or block < 16 or block.bit_count() != 1:
        problem = "kilnc reads codes of 2, 4 or 8 bits, in blocks of 16, 32, 64 and so on"
        raise UnsupportedError(f"{problem}, not {bits} bits in blocks of {block}.")


def _packed_zeros(zeros: Node | None, scales: Node, bits: int) -> Node:
    """One for each scale, from rows of bytes. By default they are the middle code."""
    if zeros is None:
        return constant(1 << bits - 1, dtypes.uint8)
    if zeros.dtype.is_float:
        return reshaped(zeros, scales.shape)
    *rows, count = scales.shape
    zeros = reshaped(zeros, (*rows, dims.ceil_div(count * bits, 8)))
    return apply(ops.unpack_bytes, zeros, bits=bits, length=count)


@operator("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    x: Node,
    packed: Node,
    scales: Node,
    zeros: Node | None = None,
    groups: Node | None = None,
    bias: Node | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Node:
    _check_format(bits, block_size)
    if weight_prepacked:
        raise UnsupportedError("The weights are packed for one of ONNX Runtime's GPU kernels.")
    if 0 in packed.shape:  # A projection that is left out.
        return biased(filled(0, (*x.shape[:-1], N), x.dtype), bias)
    count = dims.ceil_div(K, block_size)
    packed, scales = (
        reshaped(packed, (N, count * block_size * bits // 8)),
        reshaped(scales, (N, count)),
    )
    zeros = _packed_zeros(zeros, scales, bits)
    if groups:  # Each row of the matrix names its block.
        groups = conformed(groups, (K,), "`g_idx`")
        scales, zeros = (
            apply(ops.gather, y, groups, axis=1) if y.rank else y for y in (scales, zeros)
        )
        codes, zeros = (
            cast(y, x.dtype) for y in (apply(ops.unpack_bytes, packed, bits=bits, length=K), zeros)
        )
        weights = apply(ops.multiply, apply(ops.subtract, codes, zeros), scales)
    else:
        format = ops.BlockFormat(bits, block_size, K, accuracy_level == _INT8_ACCURACY)
        weights = blockwise.from_bytes(packed, scales, zeros, format)
    return biased(matmul(x, move_axis(weights, 0, 1)), bias)


@operator("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    data: Node,
    indices: Node,
    scales: Node,
    zeros: Node | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Node:
    """ONNX Runtime gives zeros for an index that is out of range. Here that is an error."""
    axis, is_packed = axis_of(quantize_axis, data.rank), data.dtype is dtypes.uint8
    if not (own_bits := blockwise.code_bits(data)):
        raise UnsupportedError(f"kilnc reads tables of integers, not of {data.dtype}.")
    _check_format(bits := bits if is_packed else own_bits, block_size)
    length = static_size(data.shape[axis], "quantized axis") * own_bits // bits
    blocks = ops.replaced(data.shape, axis, dims.ceil_div(length, block_size))
    scales = conformed(scales, blocks, "scales")
    if is_packed and axis == data.rank - 1:
        format = ops.BlockFormat(bits, block_size, length)
        table = blockwise.from_bytes(data, scales, _packed_zeros(zeros, scales, bits), format)
    elif own_bits != bits:
        raise ModelError("Codes that share bytes must be quantized along the last axis.")
    else:
        zeros = (
            conformed(zeros, blocks, "zero points")
            if zeros
            else constant(128 * is_packed, data.dtype)
        )
        table = blockwise.from_codes(data, scales, zeros, axis, bits, block_size)
    return apply(ops.gather, table, indices, axis=axis_of(gather_axis, data.rank))
