"""The arena's allocator. A block is two words: an address and a capacity."""

from __future__ import annotations

from kilnc.compiler.codegen import platforms
from kilnc.compiler.codegen.builder import Builder
from kilnc.compiler.codegen.thread_pool.state import Functions
from kilnc.runtime import abi

_MAX_BLOCK_BYTES = 1 << 46


def release(builder: Builder) -> None:
    (block,) = builder.parameters
    builder.call("@free", "void", [builder.load(block, "ptr")])
    builder.store(0, block)
    builder.store(0, block.word(1))


def reserve(builder: Builder) -> None:
    """An arena's block only grows, so a steady stream of calls allocates nothing."""
    block, wanted = builder.parameters
    null = builder.constant(0, "ptr")
    builder.return_if(builder.compare("ugt", wanted, _MAX_BLOCK_BYTES), null)
    with builder.when(wanted >= builder.load(block.word(1))):
        builder.call("@release", "void", [block])
        huge = wanted >= platforms.HUGE_PAGE // 2
        unit = builder.select(huge, platforms.HUGE_PAGE, abi.ALIGNMENT)
        capacity = (wanted // unit + 1) * unit
        address = builder.alloca("ptr")
        error = builder.call("@posix_memalign", "i32", [address, unit, capacity])
        builder.return_if(~error.equals(0), null)
        builder.store(builder.load(address, "ptr"), block)
        builder.store(capacity, block.word(1))
        if platforms.HUGE_PAGE_ADVICE is not None:
            with builder.when(huge):
                advice = builder.i32(platforms.HUGE_PAGE_ADVICE)
                builder.call("@madvise", "i32", [builder.load(block, "ptr"), capacity, advice])
    builder.ret(builder.load(block, "ptr"))


FUNCTIONS: Functions = {release: ("void", ["ptr"]), reserve: ("ptr", ["ptr", "i64"])}
