"""Arm's dot-product instructions, which LLVM does not select by itself."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from kilnc.compiler.codegen.builder import Value, alignment

_LANES = 4


def _in_register(scalar: Value) -> Value:
    """As lane 0 of a vector, which is hidden from LLVM so that it is loaded by a plain `ldr`.

    `ld1r` and `ld1` take no offset, and so cost an addition each, and a vector port too.
    """
    builder, lanes = scalar.builder, 16 // alignment(scalar.element)
    vector = builder.insert(Value(builder, scalar.element, lanes, "poison"), scalar, 0)
    floats = vector.reinterpreted("float", _LANES).intrinsic("arithmetic.fence")
    return floats.reinterpreted(scalar.element, lanes)


def _by_element(word: Value) -> Value:
    """A dot instruction can broadcast one lane of an operand itself."""
    vector = _in_register(word)
    return word.builder.shuffle(vector, vector, [0] * _LANES)


def _dot(name: str, element: str, group: int, sums: Value, left: Value, right: Value) -> Value:
    if left.lanes == 1:  # Only the second operand can be broadcast.
        left, right = right, left
    words = left, _by_element(right) if right.lanes == 1 else right
    narrow = [word.resized(_LANES).reinterpreted(element, group * _LANES) for word in words]
    arguments = [sums.resized(_LANES), *narrow]
    result = sums.builder.call(f"@llvm.aarch64.neon.{name}", sums.element, arguments, _LANES)
    return result.resized(sums.lanes)


def sdot(sums: Value, left: Value, right: Value) -> Value:
    """Each lane of `sums`, plus the four products of the signed bytes in that lane."""
    return _dot("sdot.v4i32.v16i8", "i8", 4, sums, left, right)


def bfdot(sums: Value, left: Value, right: Value) -> Value:
    """`sdot` for pairs of bfloat16. It rounds to odd, and flushes subnormal numbers."""
    return _dot("bfdot.v4f32.v8bf16", "bfloat", 2, sums, left, right)


def _paired(
    name: str, element: str, group: int, sums: Value, top: Value, bottom: Value, columns: Value
) -> Value:
    """`top` and `bottom` are 64 bits of two rows, and `columns` has as much of two columns."""
    rows = sums.builder.shuffle(_in_register(top), _in_register(bottom), [0, 2])
    return _dot(
        name, element, group, sums, rows.reinterpreted("i32", _LANES), columns.resized(_LANES)
    )


DOTS: dict[str, Callable[..., Value]] = {
    "sdot": sdot,
    "bfdot": bfdot,
    "smmla": partial(_paired, "smmla.v4i32.v16i8", "i8", 4),
    "bfmmla": partial(_paired, "bfmmla", "bfloat", 2),
    # Of two blocks of 2 x 2 sums that lie side by side.
    "first_row": lambda left, right: left.builder.shuffle(left, right, [0, 1, 4, 5]),
    "second_row": lambda left, right: left.builder.shuffle(left, right, [2, 3, 6, 7]),
}
