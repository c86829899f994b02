"""Targets: the hardware descriptions that scheduling and code generation work from."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding as llvm

from kilnc.base import dtypes
from kilnc.base.dtypes import DType
from kilnc.base.errors import UnsupportedError
from kilnc.base.system import host

CACHE_LINE = 64
WORD = 4  # Bytes in a dot instruction's lane. Narrow elements share one.
_MAX_OWN_CACHE = 32 << 20  # A larger one is spread over a socket, and shared with its other users.
WARP = 32  # Threads in a GPU's warp.


@dataclass(frozen=True)
class DotInstruction:
    """An instruction that multiplies words of narrow elements pair by pair, and adds them up.

    A vector instruction takes `words` words per lane. A matrix instruction (AMX, or a GPU's tensor
    cores) does that for `rows` rows at once. A paired one (Arm's `smmla`) lies between them: it has
    a block of 2 x 2 sums in one vector register.
    """

    name: str
    operands: tuple[DType, DType]
    result: DType
    rows: int = 1
    words: int = 1
    temporaries: int = 0  # Registers that it needs besides its operands and its sums.

    @property
    def group(self) -> int:
        """How many elements share a word."""
        return WORD // self.operands[0].bytes

    @property
    def depth(self) -> int:
        return self.group * self.words

    @property
    def packed(self) -> int:
        """How many terms of one column lie side by side in a panel."""
        return self.depth if self.is_paired else self.group

    @property
    def is_paired(self) -> bool:
        return self.rows == 2

    @property
    def is_matrix(self) -> bool:
        return self.rows > 2


@dataclass(frozen=True)
class Core:
    """A CPU core, as the chooser's estimates see it."""

    # Typical of x86 cores since Skylake and Zen 2.
    fma_ports: int = 2  # Vector multiply-adds per cycle.
    load_ports: int = 2  # Vector loads per cycle.
    fma_latency: int = 4  # Cycles.
    cache_ways: int = 8  # Lines in a set of the L1 cache.
    page_bytes: int = 4096  # The hardware prefetcher stops at a page's end.
    # Round figures for one core of a shared server, not measured on the host.
    prefetch_streams: int = 8  # Sequential streams that the hardware prefetcher follows with ease.
    level3_bandwidth: int = 32  # Bytes per cycle.
    memory_bandwidth: int = 6  # Bytes per cycle.
    socket_bandwidth: int = 96  # Bytes per cycle for all cores together: eight channels of DDR5.


# By design: measuring at each compile would let noise pick schedules. Two cores of Zen 3 read
# 46 GB/s, and its socket has eight channels of DDR4.
_CORES = {"znver3": Core(memory_bandwidth=8, socket_bandwidth=64)}


@dataclass(frozen=True)
class Gpu:
    capability: int  # The lowest compute capability that runs the code: 80 is 8.0.
    processors: int  # Streaming multiprocessors of a usual device. Code is right for any number.
    shared_bytes: int  # The most shared memory that a block may have.
    max_threads: int = 1024  # In a block.
    is_emulated: bool = False  # Its threads run in turn on one core of the CPU.
    has_aligned_arguments: bool = True  # Each begins on a multiple of the widest access.
    # One multiprocessor of an A100, from its data sheet. The last two are round figures.
    registers: int = 1 << 16  # Of 32 bits.
    schedulers: int = 4  # A warp gets only its own scheduler's share of the rates below.
    fma_rate: int = 64  # Scalar multiply-adds per cycle.
    tensor_core_rate: int = 512  # Pairs of words multiplied per cycle.
    shared_bandwidth: int = 128  # Bytes per cycle.
    level2_bandwidth: int = 32  # Bytes per cycle.
    memory_latency: int = 600  # Cycles.


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    cpu: str  # LLVM's name for the instruction set.
    features: tuple[str, ...]  # Everything that generated code may need of the machine.
    vector_bytes: int
    registers: int  # Vector registers.
    fused_multiply_add: bool
    dots: tuple[DotInstruction, ...] = ()
    tune: str = "generic"  # The CPU that LLVM schedules instructions for. Enables no feature.
    level1_bytes: int = 32 << 10
    level2_bytes: int = 512 << 10
    level3_bytes: int = 32 << 20
    threads: int = 1  # How many share the work. Code is right for any number.
    lane_bytes: int = WORD  # Of the elements that a kernel mostly works on.
    flushes_subnormals: bool = False  # In sums of products, where Intel's CPUs trap on each.
    gpu: Gpu | None = None
    core: Core = Core()

    @property
    def lanes(self) -> int:
        return self.vector_bytes // self.lane_bytes

    @property
    def max_cached_bytes(self) -> int:
        """Of a result that stays in the last-level cache beside its inputs."""
        return min(self.level3_bytes, _MAX_OWN_CACHE) * 3 // 8

    @property
    def memory_bandwidth(self) -> float:
        """Bytes per cycle for each thread, while all of them read."""
        return min(self.core.memory_bandwidth, self.core.socket_bandwidth / self.threads)

    @property
    def converts_for_free(self) -> bool:
        """Whether widening 16-bit floats takes other ports than multiplying does, as on Zen."""
        return self.tune.startswith("znver")

    def dot(
        self, left: DType, right: DType, result: DType, matrix: bool = False, paired: bool = False
    ) -> DotInstruction | None:
        """A vector instruction takes its operands in either order."""
        orders = [(left, right)] if matrix else [(left, right), (right, left)]
        form = result, matrix, paired
        suited = (dot for dot in self.dots if (dot.result, dot.is_matrix, dot.is_paired) == form)
        return next((dot for dot in suited if dot.operands in orders), None)

    def dots_on(self, types: Collection[DType]) -> list[DotInstruction]:
        return [dot for dot in self.dots if dot.operands[0] in types]

    @property
    def has_bfloat16(self) -> bool:
        return bool(self.dots_on([dtypes.bfloat16]))

    @property
    def has_tf32(self) -> bool:
        return _ON_TF32 in self.dots

    @property
    def byte_dot(self) -> DotInstruction | None:
        return next(iter(self.dots_on([dtypes.uint8, dtypes.int8])), None)

    @property
    def triple(self) -> str:
        """A CPU's names no system, so that LLVM calls only what every C library has."""
        return f"{self.architecture}-{'nvidia-cuda' if self.architecture == NVPTX else 'none-elf'}"

    @property
    def llvm_features(self) -> str:
        reserved = ["reserve-x18"] * (self.architecture == "aarch64")  # Apple and Windows own it.
        return ",".join(f"+{feature}" for feature in (*self.features, *reserved))

    @property
    def attributes(self) -> str:
        """Of every function. Without "no-builtins", LLVM turns short loops into calls of memcpy."""
        return f'nounwind "no-builtins" {_STACK_RULES.get(self.architecture, "")}'

    def missing_features(self) -> list[str]:
        """What this machine lacks to run the target's code."""
        if self.architecture != host_architecture():
            return [self.architecture]
        return missing_features(self.features)


_V2 = ("cx16", "popcnt", "sahf", "sse3", "ssse3", "sse4.1", "sse4.2")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

_VNNI = (*_V4, "avx512vnni")
_BF16 = (*_VNNI, "avx512bf16")
_AMX = (*_BF16, "amx-tile", "amx-bf16", "amx-int8")

# LLVM multiplies two vectors before it adds either.
_ON_INT16 = DotInstruction("pmaddwd", (dtypes.int16, dtypes.int16), dtypes.int32, temporaries=2)
# It adds pairs of products in 16 bits, which wider weights would saturate.
_ON_INT7 = DotInstruction("pmaddubsw", (dtypes.int7, dtypes.uint8), dtypes.int32, temporaries=2)
_ON_SUMMABLE = replace(
    _ON_INT7, name="pmaddubsw_twice", operands=(dtypes.summable_int7, dtypes.uint8), words=2
)
_ON_NIBBLES = replace(_ON_INT7, name="pmaddubsw_nibbles", operands=(dtypes.nibble, dtypes.int8))
_ON_BYTES = DotInstruction("vpdpbusd", (dtypes.uint8, dtypes.int8), dtypes.int32)
_ON_BFLOAT16 = DotInstruction("vdpbf16ps", (dtypes.bfloat16, dtypes.bfloat16), dtypes.float32)
_PLAIN_DOTS = (_ON_INT16, _ON_INT7, _ON_SUMMABLE, _ON_NIBBLES)
_VNNI_DOTS = (_ON_INT16, _ON_BYTES)
_BF16_DOTS = (*_VNNI_DOTS, _ON_BFLOAT16)
_AMX_DOTS = (
    *_BF16_DOTS,
    replace(_ON_BYTES, name="tdpbusd", rows=16, words=16),
    replace(_ON_BFLOAT16, name="tdpbf16ps", rows=16, words=16),
)

_SSE = Target("x86-64-v2", "x86_64", "x86-64-v2", _V2, 16, 16, False, _PLAIN_DOTS)
_AVX2 = Target("x86-64-v3", "x86_64", "x86-64-v3", _V3, 32, 16, True, _PLAIN_DOTS)
_AVX512 = Target(
    "x86-64-v4", "x86_64", "x86-64-v4", _V4, 64, 32, True, _PLAIN_DOTS, level2_bytes=1 << 20
)

_SDOT = DotInstruction("sdot", (dtypes.int8, dtypes.int8), dtypes.int32)
_BFDOT = replace(_ON_BFLOAT16, name="bfdot")
_SMMLA = replace(_SDOT, name="smmla", rows=2, words=2)
_BFMMLA = replace(_BFDOT, name="bfmmla", rows=2, words=2)
_ARM_BF16, _ARM_BF16_DOTS = ("dotprod", "bf16"), (_SDOT, _BFDOT, _BFMMLA)
# Tuned as for Graviton 2, whose caches the later ones match or exceed.
_NEON = Target(
    "aarch64", "aarch64", "generic", (), 16, 32, True, (), "neoverse-n1", 64 << 10, 1 << 20
)

# The strictest system's, so that code runs on all. Windows commits a stack page by page, and may
# overwrite what lies below the stack pointer. Apple's frame pointer must always be valid.
_STACK_RULES = {
    "x86_64": '"probe-stack"="inline-asm" noredzone',
    "aarch64": '"probe-stack"="inline-asm" "frame-pointer"="reserved"',
}

NVPTX = "nvptx64"
TF32 = "-tf32"  # After a GPU's name, it lets the tensor cores take float32 operands.
_MMA = replace(_ON_BFLOAT16, name="mma.m16n8k16.row.col.bf16", rows=16, words=8)
_ON_TF32 = replace(_MMA, name="mma.m16n8k8.row.col.tf32", operands=(dtypes.float32,) * 2)
# Every GPU since Ampere gives a block 99 KB. The driver compiles this PTX for whichever it has.
_CUDA = Target("cuda", NVPTX, "sm_80", ("ptx78",), 16, 255, True, (_MMA,))
_CUDA = replace(_CUDA, gpu=Gpu(80, 108, 99 << 10))

FAMILIES = ("x86-64", "aarch64")

# The ISA levels, best first.
LEVELS = (
    replace(_AVX512, name="x86-64-v4-amx", features=_AMX, dots=_AMX_DOTS),
    replace(_AVX512, name="x86-64-v4-bf16", features=_BF16, dots=_BF16_DOTS),
    replace(_AVX512, name="x86-64-v4-vnni", features=_VNNI, dots=_VNNI_DOTS),
    _AVX512,
    replace(_AVX2, name="x86-64-v3-vnni", features=(*_V3, "avxvnni"), dots=_VNNI_DOTS),
    _AVX2,
    _SSE,
    replace(
        _NEON, name="aarch64-i8mm", features=(*_ARM_BF16, "i8mm"), dots=(*_ARM_BF16_DOTS, _SMMLA)
    ),
    replace(_NEON, name="aarch64-bf16", features=_ARM_BF16, dots=_ARM_BF16_DOTS),
    replace(_NEON, name="aarch64-dot", features=("dotprod",), dots=(_SDOT,)),
    _NEON,
)
GPUS = (
    _CUDA,
    replace(_CUDA, name="cuda-sm90", cpu="sm_90", gpu=Gpu(90, 132, 227 << 10)),
    replace(
        _CUDA,
        name="cuda-emulated",
        architecture=_AVX2.architecture,
        cpu=_AVX2.cpu,
        features=_AVX2.features,
        gpu=Gpu(80, 108, 99 << 10, is_emulated=True),
    ),
)


def portable() -> Target:
    """Plain LLVM vectors for this machine's baseline, which LLVM splits up as it must."""
    return Target("portable", host_architecture(), "", (), 16, 16, False)


def baseline(architecture: str) -> Target:
    """A target for code that must run on any CPU of the architecture."""
    return Target("baseline", architecture, "", (), 16, 16, False)


@cache
def host_architecture() -> str:
    """Of this process, which may be emulated on another."""
    name: str = llvm.get_process_triple().partition("-")[0]
    return {"arm64": "aarch64"}.get(name, name)


@cache
def host_processor() -> str:
    """The CPU's model, as far as a virtual machine shows it."""
    name, model = host.processor()
    return " ".join(filter(None, [name, llvm.get_host_cpu_name(), model]))


@cache
def host_features() -> frozenset[str]:
    if (reported := host.features(host_architecture())) is not None:
        return reported
    try:
        return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    except RuntimeError:  # LLVM cannot probe every architecture.
        return frozenset()


def missing_features(needed: tuple[str, ...]) -> list[str]:
    missing = [feature for feature in needed if feature not in host_features()]
    if not missing and "amx-tile" in needed and not _may_use_tiles():
        return ["the system's permission to use AMX"]
    return missing


_may_use_tiles, _host_caches = cache(host.may_use_tiles), cache(host.cache_bytes)


def find_target(name: str = "host", threads: int = 1, dots: Collection[DType] = ()) -> Target:
    """The target called `name`. One that runs here is tuned to this machine's caches.

    "host" is the lowest ISA level with this CPU's best dot instructions for the types in `dots`,
    so that the code runs on as many machines as it can.
    """
    for gpu in GPUS:
        if name in (gpu.name, gpu.name + TF32):
            return replace(gpu, name=name, threads=threads, dots=gpu.dots + _tf32_if(name))
    known = {target.name: target for target in (*LEVELS, portable())}
    if name == "host":
        best = next(target for target in known.values() if not target.missing_features())
        wanted = best.cpu, best.dots_on(dots)
        alike = (level for level in known.values() if (level.cpu, level.dots_on(dots)) == wanted)
        target = min(alike, key=lambda level: len(level.features))
    elif name in known:
        target = known[name]
    else:
        listed = dict.fromkeys(["host", *FAMILIES, *known, *(gpu.name for gpu in GPUS)])
        raise UnsupportedError(f"Unknown target {name!r}. Choose from: {', '.join(listed)}.")
    if target.missing_features():
        return replace(target, threads=threads)
    caches = _host_caches()
    return replace(
        target,
        threads=threads,
        tune=(design := llvm.get_host_cpu_name()),
        core=_CORES.get(design, target.core),
        level1_bytes=caches.get(1) or target.level1_bytes,
        level2_bytes=caches.get(2) or target.level2_bytes,
        level3_bytes=caches.get(3) or target.level3_bytes,
    )


def _tf32_if(name: str) -> tuple[DotInstruction, ...]:
    return (_ON_TF32,) if name.endswith(TF32) else ()


def find_targets(
    names: str | Sequence[str], threads: int = 1, dots: Collection[DType] = ()
) -> list[Target]:
    """The targets in a list, or in text with commas, best first.

    A family's name stands for each of its levels that is of use with the types in `dots`.
    """
    listed = names if isinstance(names, list | tuple) else str(names).split(",")
    found: dict[str, Target] = {}
    for name in (str(one).strip().lower() for one in listed or [""]):
        family = {(x.cpu, *x.dots_on(dots)): x.name for x in LEVELS if x.name.startswith(name)}
        for own in family.values() if name in FAMILIES else [name]:
            target = find_target(own, threads, dots)
            found[target.name] = target
    if len(found) > 1 and any(target.gpu for target in found.values()):
        raise UnsupportedError(
            f"One model cannot be for {' and '.join(found)}: without a GPU, it would run on the "
            "CPU unnoticed. Compile it for each."
        )
    return sorted(found.values(), key=rank_of)


def rank_of(target: Target) -> int:
    return [*(level.name for level in LEVELS), target.name].index(target.name)
