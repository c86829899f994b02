"""Weights that are quantized by blocks, and the products that read narrow weights as they lie.

A row's codes of 2, 4 or 8 bits are packed into 32-bit words, the first in the lowest bits. Each
block of a row has a scale and a zero point: `real = (code - zero) * scale`.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from operator import or_

from kilnc import te
from kilnc.base import dtypes
from kilnc.base.dims import Dim, Shape
from kilnc.base.dtypes import DType, float32, int32, uint32
from kilnc.base.target import WORD
from kilnc.compiler.ops.contractions import matmul
from kilnc.compiler.ops.elementwise import cast
from kilnc.compiler.ops.shapes import transpose
from kilnc.te import Expr, Tensor


@dataclass(frozen=True)
class BlockFormat:
    bits: int
    block: int  # Codes that share a scale. They fill whole words.
    length: int  # Of a row. Its last block is padded.
    rounds_activations: bool = False  # The model allows products to round theirs to 8 bits.

    @property
    def per_word(self) -> int:
        return 8 * WORD // self.bits

    def code(self, word: Expr, shift: Dim) -> Expr:
        return word >> te.index_value(shift).astype(uint32) & (1 << self.bits) - 1


def pack_words(codes: Tensor, *, bits: int) -> Tensor:
    """Each run of unsigned `codes` that fills a word, as that word."""
    count = 8 * WORD // bits

    def element(*at: Dim) -> Expr:
        run = (codes[[*at[:-1], at[-1] * count + place]] for place in range(count))
        return reduce(or_, (code.astype(uint32) << place * bits for place, code in enumerate(run)))

    return te.tabulate((*codes.shape[:-1], codes.shape[-1] // count), element, "pack_words")


def unpack_bytes(packed: Tensor, *, bits: int, length: Dim) -> Tensor:
    """The first `length` codes in each row of bytes."""
    count = 8 // bits

    def element(*at: Dim) -> Expr:
        shift = te.index_value(at[-1] % count * bits).astype(packed.dtype)
        return packed[[*at[:-1], at[-1] // count]] >> shift & (1 << bits) - 1

    return te.tabulate((*packed.shape[:-1], length), element, "unpack_bytes")


def _of_block(values: Tensor, row: Shape, block: Dim) -> Expr:
    return values[[*row, block] if values.rank else ()].astype(float32)


def dequantize_blocks(
    words: Tensor, scales: Tensor, zeros: Tensor, *, format: BlockFormat
) -> Tensor:
    """In float32. `zeros` has the shape of `scales`, or is one number for all blocks."""

    def element(*at: Dim) -> Expr:
        row, k, count = at[:-1], at[-1], format.per_word
        code = format.code(words[[*row, k // count]], k % count * format.bits)
        scale, zero = (_of_block(x, row, k // format.block) for x in (scales, zeros))
        return te.apply("mul", code.astype(int32).astype(float32) - zero, scale, strict=True)

    return te.tabulate((*words.shape[:-1], format.length), element, "dequantize_blocks")


def matmul_narrow(a: Tensor, weights: Tensor) -> Tensor:
    """`a @ weights`, whose 16-bit floats are widened in the kernel."""
    return matmul(a, cast(weights, dtype=a.dtype))


def matmul_blocks(
    a: Tensor, words: Tensor, scales: Tensor, zeros: Tensor, *, format: BlockFormat
) -> Tensor:
    """`a @ weights.T`, whose codes are dequantized in the kernel."""
    weights = dequantize_blocks(words, scales, zeros, format=format)
    return matmul(a, transpose(weights, order=(1, 0)))


def integer_matmul_blocks(
    a: Tensor,
    words: Tensor,
    scales: Tensor,
    a_scales: Tensor,
    a_sums: Tensor,
    zeros: Tensor | None = None,
    *,
    format: BlockFormat,
    block: int,
    dtype: DType,
) -> Tensor:
    """As `matmul_blocks`, for a matrix `a` that is quantized by blocks too, which may be shorter.

    Each block is summed in integers, with the codes as `dtype`. `a_sums` has each block's real sum,
    for the zero points; without `zeros`, it is multiplied by the common one already.

    One shift and one mask take from a word the codes that a dot instruction multiplies at once.
    Those are not neighbours, so `a` must come in the order of `in_dot_order`.
    """
    (rows, depth), columns = a.shape, words.shape[0]
    group, count, offset = WORD // dtype.bytes, format.per_word, signed_offset(format, dtype)

    def code(column: Dim, k: Dim) -> Expr:
        shift = k % group * dtype.bits + k % count // group * format.bits
        value = format.code(words[column, k // count], shift)
        return (value ^ offset if offset else value).astype(dtype)

    codes = te.tabulate((columns, depth), code, "codes")
    term, number = te.summed_index((0, block)), te.summed_index((0, depth // block), "block")

    def dot(row: Dim, at: Dim, column: Dim) -> Expr:
        k = at * block + term
        return te.sum(a[row, k].astype(int32) * codes[column, k].astype(int32), term)

    dots = te.tabulate((rows, depth // block, columns), dot, "dots")

    def element(row: Dim, column: Dim) -> Expr:
        own, shift = number // (format.block // block), a_sums[row, number]
        shift = shift if zeros is None else shift * _of_block(zeros, (column,), own)
        centred = dots[row, number, column].astype(float32) * a_scales[row, number] - shift
        return te.sum(centred * _of_block(scales, (column,), own), number)

    return te.tabulate((rows, columns), element, "matmul")


def reduce_blocks(x: Tensor, *, block: int, reducer: te.Reducer) -> Tensor:
    """Reduces each block of a matrix's rows."""
    k, shape = te.summed_index((0, block)), (x.shape[0], x.shape[1] // block)
    return te.tabulate(shape, lambda row, at: reducer(x[row, at * block + k], k), "reduce_blocks")


def signed_offset(format: BlockFormat, dtype: DType) -> int:
    """What a code loses when it is taken as `dtype`."""
    return 128 * (dtype is dtypes.int8 and format.bits == 8)


def in_dot_order(x: Tensor, *, format: BlockFormat, group: int) -> Tensor:
    """The last axis, in the order in which a word's codes come out of it, `group` at a time."""
    count = format.per_word

    def element(*at: Dim) -> Expr:
        k = at[-1]
        return x[[*at[:-1], k - k % count + k % group * (count // group) + k % count // group]]

    return te.tabulate(x.shape, element, "in_dot_order")
