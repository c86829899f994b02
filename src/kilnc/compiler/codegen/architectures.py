"""The few instructions outside kernels' arithmetic that differ between architectures."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from kilnc.compiler.codegen.builder import Builder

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
