"""An exported library is for Linux, on whichever system it is made. These are its system calls.

It has no Python to ask `base/system`, so it generates code for the same questions.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kilnc.base.system import host
from kilnc.base.system.linux import ARM_FEATURES, TILE_PERMISSION, Linux
from kilnc.base.target import host_architecture
from kilnc.compiler.codegen import cpu_detection
from kilnc.compiler.codegen.builder import Builder, Value
from kilnc.runtime import abi
from kilnc.runtime.native.loader import system_code

DETECTABLE = cpu_detection.DETECTABLE.union(ARM_FEATURES)

_SIBLINGS_FILE = "/sys/devices/system/cpu/cpu%ld/topology/thread_siblings_list"
_QUOTA_FILE = "/sys/fs/cgroup/cpu.max"
_PATH_BYTES = 128
_AFFINITY_WORDS = 16  # Of a `cpu_set_t`.
_SEEK_END, _PROT_READ, _MAP_PRIVATE = 2, 1, 2


def usual_compilers(architecture: str) -> list[str]:
    is_native = (host.name, host_architecture()) == (Linux.name, architecture)
    return ["cc", "gcc", "clang"] if is_native else [f"{architecture}-linux-gnu-gcc"]


def system_functions(architecture: str) -> bytes:
    return system_code(Linux(), architecture)


def emit_has_features(builder: Builder, features: Sequence[str]) -> None:
    """The body of a function that returns whether this CPU and kernel support all of `features`."""

    def require(condition: Value) -> None:
        builder.return_if(~condition, builder.constant(0, "i1"))

    for entry, bit in (ARM_FEATURES[name] for name in features if name in ARM_FEATURES):
        require((builder.call("@getauxval", "i64", [entry]) & 1 << bit) > 0)
    cpu_detection.check_features(builder, features, require)
    if "amx-tile" in features:
        require(builder.call("@syscall", "i64", TILE_PERMISSION).equals(0))
    builder.ret(builder.constant(1, "i1"))


def map_file(builder: Builder, file: Value, size: int) -> tuple[Value, Value]:
    """Maps `size` bytes of an open `FILE`. Returns the mapping or -1, and the file's length."""
    descriptor = builder.call("@fileno", "i32", [file])
    length = builder.call("@lseek", "i64", [descriptor, 0, builder.i32(_SEEK_END)])
    where, how = (builder.constant(0, "ptr"), size), map(builder.i32, (_PROT_READ, _MAP_PRIVATE))
    return builder.call("@mmap", "ptr", [*where, *how, descriptor, 0]), length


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
    mask, counted = (builder.alloca("i64", count=_AFFINITY_WORDS) for _ in range(2))
    with builder.loop(0, _AFFINITY_WORDS) as at:
        builder.store(0, counted.word(at))
    answer = builder.call("@sched_getaffinity", "i32", [zero, 8 * _AFFINITY_WORDS, mask])
    with (
        builder.when(answer.equals(0)),
        builder.loop(0, 64 * _AFFINITY_WORDS) as processor,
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
    with builder.loop(0, _AFFINITY_WORDS) as at:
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
