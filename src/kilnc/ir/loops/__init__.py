"""The loop IR, and the passes that take it from a lowered schedule to code generation.

Start with the statements in `ir`, and then the lists of passes below. Each pass has a module whose
docstring shows before and after, in the syntax of `printer`. `verifier` checks the result of
lowering, and with `KILNC_VERIFY=1`, as in the tests, that of every pass.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace

from kilnc.base.target import Target
from kilnc.ir.loops.amx_tiles import use_amx_tiles
from kilnc.ir.loops.dot_products import use_dot_products
from kilnc.ir.loops.gpu.barriers import insert_barriers
from kilnc.ir.loops.gpu.grids import form_grids
from kilnc.ir.loops.gpu.register_promotion import promote_to_registers
from kilnc.ir.loops.gpu.software_pipelining import use_async_copies
from kilnc.ir.loops.gpu.tensor_cores import use_tensor_cores
from kilnc.ir.loops.ir import Block, Function
from kilnc.ir.loops.narrow_sums import narrow_sums
from kilnc.ir.loops.paired_dots import use_paired_dots
from kilnc.ir.loops.peeling import peel_remainders
from kilnc.ir.loops.printer import format_function
from kilnc.ir.loops.task_division import divide_tasks
from kilnc.ir.loops.transposes import shuffle_transposes
from kilnc.ir.loops.unrolling import unroll
from kilnc.ir.loops.verifier import VerificationError, verify

__all__ = ["Function", "VerificationError", "format_function", "run_passes", "verify"]


def run_passes(function: Function, target: Target) -> Function:
    verify(function, "lowering")
    for name, run in (_gpu_passes if target.gpu else _cpu_passes)(target).items():
        function = replace(function, body=run(function.body))
        if os.environ.get("KILNC_VERIFY"):  # It takes a third of the time of the passes.
            verify(function, name)
    return function


def _cpu_passes(target: Target) -> dict[str, Callable[[Block], Block]]:
    return {
        # Before peeling: an AMX tile takes its shape at run time, so it needs no remainders.
        "use_amx_tiles": lambda body: use_amx_tiles(body, target),
        "divide_tasks": divide_tasks,
        # Before the rest, which act on loops of constant extent.
        "peel_remainders": lambda body: peel_remainders(body, target.lanes),
        "use_paired_dots": lambda body: use_paired_dots(body, target),
        "use_dot_products": lambda body: use_dot_products(body, target),
        "narrow_sums": narrow_sums,
        # Before unrolling, which removes the pair of loops that this pass matches.
        "shuffle_transposes": lambda body: shuffle_transposes(body, target.lanes),
        "unroll": lambda body: unroll(body, target.lanes),
    }


def _gpu_passes(target: Target) -> dict[str, Callable[[Block], Block]]:
    is_aligned = target.gpu and target.gpu.has_aligned_arguments
    return {
        # These two passes match loops that the next two remove.
        "use_tensor_cores": lambda body: use_tensor_cores(body, target),
        "use_async_copies": use_async_copies if is_aligned else lambda body: body,
        "form_grids": form_grids,
        "unroll": lambda body: unroll(body, target.lanes),
        # After unrolling, which puts a thread's elements at constant offsets from its first.
        "promote_to_registers": promote_to_registers,
        # Last, since a buffer in registers needs no barrier.
        "insert_barriers": insert_barriers,
    }
