"""The arena's allocator. A block is two words: an address and a capacity."""

from __future__ import annotations

from kilnc.base.system.interface import HUGE_PAGE
from kilnc.compiler.codegen.builder import Builder
from kilnc.compiler.codegen.thread_pool.state import Functions
from kilnc.runtime import abi

_MAX_BLOCK_BYTES = 1 << 46


def release(builder: Builder) -> None:
    (block,) = builder.parameters
    builder.call("@system.free", "void", [builder.load(block, "ptr")])
    builder.store(0, block)
    builder.store(0, block.word(1))


def reserve(builder: Builder) -> None:
    """An arena's block only grows, so a steady stream of calls allocates nothing."""
    block, wanted = builder.parameters
    null = builder.constant(0, "ptr")
    builder.return_if(builder.compare("ugt", wanted, _MAX_BLOCK_BYTES), null)
    with builder.when(wanted >= builder.load(block.word(1))):
        builder.call("@release", "void", [block])
        huge = wanted >= HUGE_PAGE // 2
        unit = builder.select(huge, HUGE_PAGE, abi.ALIGNMENT)
        capacity = (wanted // unit + 1) * unit
        address = builder.call("@system.allocate", "ptr", [capacity, unit])
        builder.return_if(address.equals(0), null)
        builder.store(address, block)
        builder.store(capacity, block.word(1))
        with builder.when(huge):
            builder.call("@system.advise_huge_pages", "void", [address, capacity])
    builder.ret(builder.load(block, "ptr"))


FUNCTIONS: Functions = {release: ("void", ["ptr"]), reserve: ("ptr", ["ptr", "i64"])}
