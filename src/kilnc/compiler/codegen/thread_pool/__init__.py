"""Generates the thread pool and the arena's allocator, as LLVM IR over the `system.` functions.

Read `calls` first: it shares the processors among the calls in progress. `jobs` runs one parallel
loop on a call's share, and `workers` are the threads that help. `state` has their memory.
The `.pml` files in `tests/runtime/native` model the protocol. Change them along with it.
"""

from __future__ import annotations

from kilnc.base.target import Target
from kilnc.compiler.codegen.builder import Module
from kilnc.compiler.codegen.machine import new_module
from kilnc.compiler.codegen.thread_pool import allocator, calls, jobs, state, workers
from kilnc.runtime import abi


def emit_runtime(target: Target) -> Module:
    module = new_module(target)
    module.definitions.append(
        f"@pool = internal global [{state.WORDS} x i64] zeroinitializer, align 128"
    )
    for part in calls, jobs, workers, allocator:
        for emit, (result, parameters) in part.FUNCTIONS.items():
            with module.function(emit.__name__, result, parameters) as builder:
                emit(builder)
    exported = [f"ptr @{entry.name.lower()}" for entry in abi.Runtime][1:]
    table = ", ".join([f"ptr inttoptr (i64 {abi.TABLE_REVISION} to ptr)", *exported])
    module.definitions.append(f"@{abi.TABLE_SYMBOL} = global [{len(abi.Runtime)} x ptr] [{table}]")
    return module
