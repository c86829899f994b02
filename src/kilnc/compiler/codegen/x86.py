"""The x86 dot-product and bfloat16 instructions, which LLVM does not select by itself."""

from __future__ import annotations

from collections.abc import Callable

from kilnc.base.target import WORD
from kilnc.compiler.codegen.builder import Value

_LANES = 16


def vdpbf16ps(sums: Value, left: Value, right: Value) -> Value:
    """Each lane of `sums`, plus both products of the bfloat16 pairs in `left` and `right`."""
    pairs = (word.resized(_LANES).reinterpreted("bfloat", 2 * _LANES) for word in (right, left))
    name = "@llvm.x86.avx512bf16.dpbf16ps.512"
    result = sums.builder.call(name, "float", [sums.resized(_LANES), *pairs], _LANES)
    return result.resized(sums.lanes)


def vcvtneps2bf16(value: Value) -> Value:
    """The bits of the nearest bfloat16. Like the dot product, it flushes subnormal numbers."""
    name = "@llvm.x86.avx512bf16.cvtneps2bf16.512"
    narrow = value.builder.call(name, "bfloat", [value.resized(_LANES)], _LANES)
    return narrow.to("bitcast", "i16").resized(value.lanes)


def _register_lanes(value: Value) -> int:
    return value.builder.module.target.vector_bytes // WORD


def vpdpbusd(sums: Value, unsigned: Value, signed: Value) -> Value:
    """Each lane of `sums`, plus the four products of the bytes in that lane. It never saturates."""
    lanes = _register_lanes(sums)
    fours = (word.resized(lanes).reinterpreted("i8", 4 * lanes) for word in (unsigned, signed))
    name = f"@llvm.x86.avx512.vpdpbusd.{32 * lanes}"
    return sums.builder.call(name, "i32", [sums.resized(lanes), *fours], lanes).resized(sums.lanes)


def pmaddwd(sums: Value, left: Value, right: Value) -> Value:
    """`vpdpbusd` for pairs of int16. With VNNI, LLVM fuses it and the addition."""
    lanes = _register_lanes(sums)
    pairs = [word.resized(lanes).reinterpreted("i16", 2 * lanes) for word in (left, right)]
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes]
    total = sums + sums.builder.call(f"@llvm.x86.{name}", "i32", pairs, lanes).resized(sums.lanes)
    return _fenced(total)


def _fenced(sums: Value) -> Value:
    """Unfenced, LLVM adds the products of several steps to one another first, and spills them."""
    fence = f"@llvm.arithmetic.fence.v{sums.lanes}f32"
    fenced = sums.builder.call(fence, "float", [sums.to("bitcast", "float")], sums.lanes)
    return fenced.to("bitcast", "i32")


def _pair_sums(unsigned: Value, signed: Value) -> Value:
    """The products of neighbouring bytes, added in 16 bits."""
    lanes = _register_lanes(signed)
    fours = [word.resized(lanes).reinterpreted("i8", 4 * lanes) for word in (unsigned, signed)]
    name = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}[lanes]
    return signed.builder.call(f"@llvm.x86.{name}", "i16", fours, 2 * lanes)


def add_halves(halves: Value) -> Value:
    """The sum of the two int16 in each lane."""
    return _widened(halves.builder.constant(0, "i32", halves.lanes), halves)


def _widened(sums: Value, halves: Value) -> Value:
    return pmaddwd(sums, halves, sums.builder.constant(0x10001, "i32", halves.lanes))


def pmaddubsw(sums: Value, signed: Value, unsigned: Value) -> Value:
    """`vpdpbusd` without VNNI, in three instructions. It is exact for an int7 operand."""
    return _widened(sums, _pair_sums(unsigned, signed).reinterpreted("i32", _register_lanes(sums)))


def pmaddubsw_twice(sums: Value, *words: Value) -> Value:
    """Two steps in five instructions, of which three multiply. It is exact for `summable_int7`."""
    first, second = (_pair_sums(words[at + 1], words[at]) for at in (0, 2))
    return _widened(sums, (first + second).reinterpreted("i32", _register_lanes(sums)))


def pmaddubsw_nibbles(sums: Value, nibbles: Value, signed: Value) -> Value:
    return pmaddubsw(sums, signed, nibbles)


def pmaddubsw_halves(halves: Value, nibbles: Value, signed: Value) -> Value:
    """The same in two instructions, with two int16 sums in each lane."""
    lanes = _register_lanes(halves)
    total = halves.resized(lanes).reinterpreted("i16", 2 * lanes) + _pair_sums(nibbles, signed)
    return _fenced(total.reinterpreted("i32", lanes).resized(halves.lanes))


_ON_BYTES = (vpdpbusd, pmaddubsw, pmaddubsw_twice, pmaddubsw_nibbles, pmaddubsw_halves)
DOTS: dict[str, Callable[..., Value]] = {
    dot.__name__: dot for dot in (vdpbf16ps, pmaddwd, add_halves, *_ON_BYTES)
}
