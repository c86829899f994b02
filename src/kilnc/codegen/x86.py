"""The x86 instructions that LLVM does not find by itself."""

from __future__ import annotations

from kilnc.codegen.builder import Value

_LANES = 16


def vdpbf16ps(sums: Value, left: Value, right: Value) -> Value:
    """Each lane of `sums`, plus both products of the bfloat16 pairs in `left` and `right`."""
    pairs = (word.resized(_LANES).reinterpreted("bfloat", 2 * _LANES) for word in (right, left))
    name = "@llvm.x86.avx512bf16.dpbf16ps.512"
    return sums.builder.call(name, "float", [sums.resized(_LANES), *pairs], _LANES).resized(
        sums.lanes
    )


def vcvtneps2bf16(value: Value) -> Value:
    """The bits of the nearest bfloat16. Like the dot product, it flushes subnormal numbers."""
    name = "@llvm.x86.avx512bf16.cvtneps2bf16.512"
    narrow = value.builder.call(name, "bfloat", [value.resized(_LANES)], _LANES)
    return narrow.to("bitcast", "i16").resized(value.lanes)


DOTS = {"vdpbf16ps": vdpbf16ps}
