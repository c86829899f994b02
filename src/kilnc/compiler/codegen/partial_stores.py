"""Storing a vector's first few lanes on a CPU that has no fast masked store.

AVX2's is microcoded on AMD's cores, and for NEON or narrow lanes LLVM writes a branch for
each lane. Here the count's binary digits pick the pieces: seven lanes are stored as 4 + 2 + 1.
"""

from __future__ import annotations

from kilnc.compiler.codegen.builder import Module, Value


def store_first_lanes(value: Value, address: Value, mask: Value) -> None:
    """`mask` is a remainder's: its active lanes come first, and they are not all."""
    builder, name = value.builder, f"store_first.{value.suffix}"
    if f"@{name}" not in builder.module.defined:
        _define(builder.module, name, value)
    bits = mask.reinterpreted(f"i{mask.lanes}", 1).to("zext", f"i{mask.lanes + 64}")
    builder.call(f"@{name}", "void", [value, address, bits.intrinsic("ctpop").to("trunc", "i64")])


def _define(module: Module, name: str, like: Value) -> None:
    """Not with `preserve_all`: LLVM 22 then restores the vector registers, and zeroes them."""
    lanes = like.lanes
    with module.function(name, "void", [like.type, "ptr", "i64"]) as builder:
        given, start, count = builder.parameters
        rest = builder.local(Value(builder, like.element, lanes, given.name))
        address = builder.local(start)
        for width in (1 << power for power in reversed(range((lanes - 1).bit_length()))):
            with builder.when((count & width) > 0):
                value, at = builder.load(rest, like.element, lanes), builder.load(address, "ptr")
                builder.store(value.resized(width), at)
                following = [(lane + width) % lanes for lane in range(lanes)]
                builder.store(builder.shuffle(value, value, following), rest)
                builder.store(builder.gep(at, like.element, width), address)
