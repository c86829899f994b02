"""Hardware as data: what schedules and code generation may assume of a processor."""

from __future__ import annotations

import platform
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from kilnc.errors import UnsupportedError

CACHE_LINE = 64


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    cpu: str  # LLVM's name for the instruction set.
    features: tuple[str, ...]  # Everything that generated code may need of the machine.
    vector_bytes: int
    registers: int  # Vector registers.
    fused_multiply_add: bool
    tune: str = "generic"  # Whose pipeline LLVM orders instructions for; enables none.
    level1_bytes: int = 32 << 10
    level2_bytes: int = 512 << 10
    threads: int = 1  # How many share the work. Code is right for any number.

    @property
    def lanes(self) -> int:
        """How many 32-bit elements a vector register holds."""
        return self.vector_bytes // 4

    @property
    def triple(self) -> str:
        system = llvm.get_process_triple().partition("-")[2]
        return f"{self.architecture}-{system}"

    def missing_features(self) -> list[str]:
        """What this machine lacks to run the target's code."""
        if self.architecture != host_architecture():
            return [self.architecture]
        return missing_features(self.features)


_V2 = ("cx16", "popcnt", "sahf", "sse3", "ssse3", "sse4.1", "sse4.2")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

# Best first.
LEVELS = (
    Target("x86-64-v4", "x86_64", "x86-64-v4", _V4, 64, 32, True, level2_bytes=1 << 20),
    Target("x86-64-v3", "x86_64", "x86-64-v3", _V3, 32, 16, True),
    Target("x86-64-v2", "x86_64", "x86-64-v2", _V2, 16, 16, False),
    Target("aarch64", "aarch64", "generic", (), 16, 32, True),
)


def portable() -> Target:
    """Plain LLVM vectors for this machine's baseline, which LLVM splits up as it must."""
    return Target("portable", host_architecture(), "", (), 16, 16, False)


@cache
def host_architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


@cache
def host_features() -> frozenset[str]:
    try:
        return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    except RuntimeError:  # LLVM cannot probe every operating system.
        return frozenset()


def missing_features(needed: tuple[str, ...]) -> list[str]:
    return [feature for feature in needed if feature not in host_features()]


@cache
def _host_caches() -> dict[str, int]:
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            level, kind, size = (
                (folder / name).read_text().strip() for name in ("level", "type", "size")
            )
            if level in ("1", "2") and kind != "Instruction":
                sizes[f"level{level}_bytes"] = int(size.removesuffix("K")) << 10
        except (OSError, ValueError):
            continue
    return sizes


def find_target(name: str = "host", threads: int = 1) -> Target:
    """The target called `name`. One that runs here is tuned to this machine's caches."""
    known = {target.name: target for target in (*LEVELS, portable())}
    if name == "host":
        target = next(target for target in known.values() if not target.missing_features())
    elif name in known:
        target = known[name]
    else:
        raise UnsupportedError(f"Unknown target {name!r}. Choose from: host, {', '.join(known)}.")
    if target.missing_features():
        return replace(target, threads=threads)
    caches = _host_caches()
    return replace(
        target,
        threads=threads,
        tune=llvm.get_host_cpu_name(),
        level1_bytes=caches.get("level1_bytes") or target.level1_bytes,
        level2_bytes=caches.get("level2_bytes") or target.level2_bytes,
    )
