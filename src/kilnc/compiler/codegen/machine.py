"""LLVM's target machines and passes: from IR text to object code, assembly or PTX."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from kilnc.base.target import NVPTX, Target
from kilnc.compiler.codegen.builder import Module
from kilnc.runtime.native.loader import target_machine


def new_module(target: Target) -> Module:
    if target.gpu:
        return Module(target, target.attributes)
    # Without the widths, LLVM may split 512-bit vectors in two.
    bits = target.vector_bytes * 8
    return Module(
        target,
        f'{target.attributes} "tune-cpu"="{target.tune}" '
        f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"',
    )


@cache
def _start_llvm() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()  # Without it, inline assembly aborts the process.
    # This part of NewGVN can mistake an index's first two values in a loop for all its values.
    llvm.set_option("kilnc", "-enable-phi-of-ops=false")


@cache
def _machine(triple: str, cpu: str, features: str, opt_level: int) -> Any:
    _start_llvm()
    return target_machine(triple, cpu, features, opt_level)


class _PassManager(llvm.ModulePassManager):  # type: ignore[misc]
    """llvmlite's own is never freed: it inherits an empty `_dispose` ahead of the real one."""

    def _dispose(self) -> None:
        llvm.ffi.lib.LLVMPY_DisposeNewModulePassManger(self)


@contextmanager
def _prepared(module: Module, target: Target, optimize: bool) -> Iterator[tuple[Any, Any]]:
    machine = _machine(target.triple, target.cpu, target.llvm_features, 2 if optimize else 0)
    # A context keeps every constant and type that it has seen, so each module has its own.
    with llvm.create_context() as context, llvm.parse_assembly(str(module), context) as parsed:
        parsed.triple, parsed.data_layout = target.triple, str(machine.target_data)
        parsed.verify()
        if optimize:
            _optimize(parsed, machine)
        yield machine, parsed


def _optimize(parsed: Any, machine: Any) -> None:
    # Loops arrive tiled, unrolled and vectorized, with their indices hoisted, so little is
    # left to do. InstCombine would undo that hoisting. A pass manager must not be run twice.
    # Nor must a pass builder, though each leaks 1.5 KB: it keeps callbacks into its last run.
    options = llvm.create_pipeline_tuning_options(2)
    with (
        options,
        llvm.create_pass_builder(machine, options) as pass_builder,
        _PassManager() as passes,
    ):
        passes.add_sroa_pass()
        passes.add_new_gvn_pass()
        passes.add_simplify_cfg_pass()
        passes.run(parsed, pass_builder)


@contextmanager
def _without_needless_passes(target: Target) -> Iterator[None]:
    """LLVM's options are global, and Numba may be using it too."""
    is_needless = {
        "lsr": not target.gpu,  # `addresses.py` has done the strength reduction.
        # It has also put each address beside its access. Arm needs this pass to multiply by a lane.
        "cgp": target.architecture == "x86_64",
        "post-ra": target.architecture == "x86_64",  # Its cores reorder instructions themselves.
    }
    options = [f"-disable-{name}" for name, disabled in is_needless.items() if disabled]
    for option in options:
        llvm.set_option("kilnc", f"{option}=1")
    try:
        yield
    finally:
        for option in options:
            llvm.set_option("kilnc", f"{option}=0")


def object_code(module: Module, target: Target, optimize: bool = True) -> bytes:
    """For a GPU the result is PTX, which NVIDIA's driver compiles as it loads the kernel."""
    if target.architecture == NVPTX:
        return assembly(module, target).encode()
    with (
        _prepared(module, target, optimize) as (machine, parsed),
        _without_needless_passes(target),
    ):
        return bytes(machine.emit_object(parsed))


def assembly(module: Module, target: Target) -> str:
    with _prepared(module, target, True) as (machine, parsed), _without_needless_passes(target):
        return str(machine.emit_assembly(parsed))
