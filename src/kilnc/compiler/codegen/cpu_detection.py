"""Generated code that detects an x86 CPU's features, for exported C libraries."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_

from kilnc.compiler.codegen.builder import Builder, Value

_EAX, _EBX, _ECX, _EDX = range(4)
_EXTENDED = 0x80000001
# The bits of each of CPUID's answers, by leaf, subleaf and register.
_BITS = {
    (1, 0, _ECX): {
        "sse3": 0,
        "ssse3": 9,
        "fma": 12,
        "cx16": 13,
        "sse4.1": 19,
        "sse4.2": 20,
        "movbe": 22,
        "popcnt": 23,
        "osxsave": 27,
        "avx": 28,
        "f16c": 29,
    },
    (7, 0, _EBX): {
        "bmi": 3,
        "avx2": 5,
        "bmi2": 8,
        "avx512f": 16,
        "avx512dq": 17,
        "avx512cd": 28,
        "avx512bw": 30,
        "avx512vl": 31,
    },
    (7, 0, _ECX): {"avx512vnni": 11},
    (7, 0, _EDX): {"amx-bf16": 22, "amx-tile": 24, "amx-int8": 25},
    (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5},
    (_EXTENDED, 0, _ECX): {"sahf": 0, "lzcnt": 5},
}
_SAVED_STATE = {
    "avx": 0x6,
    "avx512f": 0xE6,
    "amx-tile": 0x60000,
}  # The XCR0 bits that the OS must set.

DETECTABLE = frozenset(name for bits in _BITS.values() for name in bits)


def _inline_asm(builder: Builder, text: str, results: str, *operands: int) -> list[Value]:
    """Inline assembly. Two operands go in `eax` and `ecx`, and a single operand in `ecx`."""
    constraints = [f"={{e{name}x}}" for name in results] + ["{eax}", "{ecx}"][-len(operands) :]
    type_ = "{" + ", ".join(["i32"] * len(results)) + "}"
    given = ", ".join(str(builder.i32(operand)) for operand in operands)
    call = f'call {type_} asm sideeffect "{text}", "{",".join(constraints)}"({given})'
    returned = builder.value(type_, 1, call)
    return [builder.value("i32", 1, f"extractvalue {returned}, {at}") for at in range(len(results))]


def check_features(
    builder: Builder, features: Sequence[str], require: Callable[[Value], None]
) -> None:
    """`require` gets each condition for `features` in turn, and must leave if one is false."""
    state = reduce(or_, (_SAVED_STATE.get(name, 0) for name in features), 0)
    wanted = {*features, *["osxsave"] * bool(state)}
    for (leaf, subleaf, register), bits in _BITS.items():
        if mask := sum(1 << bit for name, bit in bits.items() if name in wanted):
            highest = _inline_asm(builder, "cpuid", "abcd", leaf & 1 << 31, 0)[_EAX]
            require(builder.compare("uge", highest, leaf))
            answer = _inline_asm(builder, "cpuid", "abcd", leaf, subleaf)[register]
            require((answer & mask).equals(mask))
    if state:
        require((_inline_asm(builder, "xgetbv", "ad", 0)[0] & state).equals(state))
