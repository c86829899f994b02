"""The loop IR, its printer and verifier, and the passes that ready it for code generation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from kilnc.loops.ir import Block, Function
from kilnc.loops.printer import format_function
from kilnc.loops.tails import separate_tails
from kilnc.loops.transposes import shuffle_transposes
from kilnc.loops.unrolling import unroll
from kilnc.loops.verifier import VerificationError, verify

__all__ = ["Function", "VerificationError", "format_function", "run_passes", "verify"]


def run_passes(function: Function, lanes: int) -> Function:
    passes: dict[str, Callable[[Block], Block]] = {
        # First, since the others act on loops of constant extent.
        "separate_tails": separate_tails,
        # Before unrolling, which dissolves the square that this looks for.
        "shuffle_transposes": lambda body: shuffle_transposes(body, lanes),
        "unroll": lambda body: unroll(body, lanes),
    }
    verify(function, "lowering")
    for name, run in passes.items():
        function = replace(function, body=run(function.body))
        verify(function, name)
    return function
