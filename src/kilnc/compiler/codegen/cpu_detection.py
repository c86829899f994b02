"""Generated code that detects the CPU's features and core count, for exported C libraries."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from operator import or_

from kilnc.base.target import ARM_FEATURES, TILE_PERMISSION
from kilnc.compiler.codegen.builder import Builder, Value
from kilnc.compiler.codegen.platforms import AFFINITY_WORDS
from kilnc.runtime import abi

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
_SIBLINGS_FILE = "/sys/devices/system/cpu/cpu%ld/topology/thread_siblings_list"
_PATH_BYTES = 128
_QUOTA_FILE = "/sys/fs/cgroup/cpu.max"

DETECTABLE = frozenset(name for bits in _BITS.values() for name in bits).union(ARM_FEATURES)


def _inline_asm(builder: Builder, text: str, results: str, *operands: int) -> list[Value]:
    """Inline assembly. Two operands go in `eax` and `ecx`, and a single operand in `ecx`."""
    constraints = [f"={{e{name}x}}" for name in results] + ["{eax}", "{ecx}"][-len(operands) :]
    type_ = "{" + ", ".join(["i32"] * len(results)) + "}"
    given = ", ".join(str(builder.i32(operand)) for operand in operands)
    call = f'call {type_} asm sideeffect "{text}", "{",".join(constraints)}"({given})'
    returned = builder.value(type_, 1, call)
    return [builder.value("i32", 1, f"extractvalue {returned}, {at}") for at in range(len(results))]


def emit_has_features(builder: Builder, features: Sequence[str]) -> None:
    """The body of a function that returns whether this CPU and OS support all of `features`."""

    def require(condition: Value) -> None:
        builder.return_if(~condition, builder.constant(0, "i1"))

    for entry, bit in (ARM_FEATURES[name] for name in features if name in ARM_FEATURES):
        require((builder.call("@getauxval", "i64", [entry]) & 1 << bit) > 0)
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
    if "amx-tile" in features:
        require(builder.call("@syscall", "i64", TILE_PERMISSION).equals(0))
    builder.ret(builder.constant(1, "i1"))


def _first_sibling(builder: Builder, processor: Value) -> Value:
    """The lowest processor on the same core, or this one if the system does not say."""
    path, result = builder.alloca("i8", count=_PATH_BYTES), builder.local(processor)
    builder.module.declarations["@snprintf"] = "declare i32 @snprintf(ptr, i64, ptr, ...)"
    arguments = path, builder.constant(_PATH_BYTES), builder.c_string(_SIBLINGS_FILE), processor
    builder.emit(f"call i32 (ptr, i64, ptr, ...) @snprintf({', '.join(map(str, arguments))})")
    with _first_line(builder, path) as line:
        builder.store(builder.call("@atol", "i64", [line]), result)
    return builder.load(result)


@contextmanager
def _first_line(builder: Builder, path: Value) -> Iterator[Value]:
    """The block runs only if the file has one."""
    file = builder.call("@fopen", "ptr", [path, builder.c_string("re")])
    with builder.when(~file.equals(0)):
        line = builder.alloca("i8", count=64)
        with builder.when(~builder.call("@fgets", "ptr", [line, builder.i32(64), file]).equals(0)):
            yield line
        builder.call("@fclose", "i32", [file])


def emit_cpu_count(builder: Builder) -> None:
    """The body of a function that returns the usable processors: the lesser of affinity and quota.

    If its argument is nonzero, those that share a core count as one.
    """
    zero, count, (by_core,) = builder.i32(0), builder.local(0), builder.parameters
    mask, counted = (builder.alloca("i64", count=AFFINITY_WORDS) for _ in range(2))
    with builder.loop(0, AFFINITY_WORDS) as at:
        builder.store(0, counted.word(at))
    answer = builder.call("@sched_getaffinity", "i32", [zero, 8 * AFFINITY_WORDS, mask])
    with (
        builder.when(answer.equals(0)),
        builder.loop(0, 64 * AFFINITY_WORDS) as processor,
        builder.when(((builder.load(mask.word(processor >> 6)) >> (processor & 63)) & 1) > 0),
    ):
        first = builder.local(processor)
        with builder.when(by_core > 0):
            builder.store(_first_sibling(builder, processor).intrinsic("umin", processor), first)
        word, bit = (
            counted.word(builder.load(first) >> 6),
            builder.constant(1) << (builder.load(first) & 63),
        )
        builder.store(builder.load(word) | bit, word)
    with builder.loop(0, AFFINITY_WORDS) as at:
        builder.store(
            builder.load(count) + builder.load(counted.word(at)).intrinsic("ctpop"), count
        )

    with _first_line(builder, builder.c_string(_QUOTA_FILE)) as line:
        end, ten = builder.alloca("ptr"), zero + 10
        quota = builder.call("@strtol", "i64", [line, end, ten])  # Zero for "max".
        period = builder.call("@strtol", "i64", [builder.load(end, "ptr"), end, ten])
        with builder.when((quota > 0) & (period > 0)):
            builder.store(builder.load(count).intrinsic("smin", quota // period), count)
    builder.ret(builder.load(count).intrinsic("smax", 1).intrinsic("smin", abi.MAX_THREADS))
