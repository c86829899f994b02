"""The few instructions and constants that differ between architectures and systems."""

from __future__ import annotations

import mmap
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from kilnc.compiler.codegen.builder import Builder, Value

MONOTONIC_CLOCK = time.CLOCK_MONOTONIC
# Linux's CLOCK_MONOTONIC_COARSE is read in a few cycles, and is right to a few milliseconds.
COARSE_CLOCK = 6 if sys.platform == "linux" else MONOTONIC_CLOCK
AFFINITY_WORDS = 16  # Of a `cpu_set_t`.
HUGE_PAGE = 2 << 20
HUGE_PAGE_ADVICE: int | None = getattr(mmap, "MADV_HUGEPAGE", None)

_FLUSH_TO_ZERO, _SUBNORMALS_ARE_ZERO = 1 << 15, 1 << 6  # Bits of x86's MXCSR.


@contextmanager
def floating_point_mode(builder: Builder) -> Iterator[None]:
    """Sets the thread's mode as the target asks, and then restores it. Arm needs no flushing."""
    target = builder.module.target
    if not target.flushes_subnormals or target.architecture != "x86_64":
        yield
        return
    saved, flushing = builder.alloca("i32"), builder.alloca("i32")
    builder.call("@llvm.x86.sse.stmxcsr", "void", [saved])
    builder.store(builder.load(saved, "i32") | _FLUSH_TO_ZERO | _SUBNORMALS_ARE_ZERO, flushing)
    builder.call("@llvm.x86.sse.ldmxcsr", "void", [flushing])
    yield
    builder.call("@llvm.x86.sse.ldmxcsr", "void", [saved])


def pause(builder: Builder) -> None:
    """Tell the core that this is a spin loop, so that it favours its other hardware thread."""
    architecture = builder.module.target.architecture
    if architecture == "x86_64":
        builder.call("@llvm.x86.sse2.pause", "void", [])
    elif architecture == "aarch64":
        builder.call("@llvm.aarch64.hint", "void", [builder.i32(1)])  # yield


def pin_thread(builder: Builder, processor: Value) -> None:
    """Keeps the calling thread on one processor, where the system allows that."""
    if sys.platform == "linux":
        mask = builder.alloca("i64", count=AFFINITY_WORDS)
        with builder.loop(0, AFFINITY_WORDS) as at:
            bit = (processor >> 6).equals(at).to("zext", "i64") << (processor & 63)
            builder.store(bit, mask.word(at))
        builder.call("@sched_setaffinity", "i32", [builder.i32(0), 8 * AFFINITY_WORDS, mask])
