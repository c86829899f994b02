"""Loading generated code, and calling it. It reaches the system through `system_image`."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import llvmlite.binding as llvm

from kilnc.base.errors import ArtifactError
from kilnc.base.locks import fork_safe
from kilnc.base.system import host
from kilnc.base.system.interface import System
from kilnc.base.target import baseline, host_architecture
from kilnc.runtime.native.linker import Image

fork_safe(llvm.ffi.lib._lock)  # llvmlite holds this around every call into LLVM.


def target_machine(triple: str, cpu: str, features: str, opt_level: int) -> Any:
    """For the one code model whose relocations the linker knows."""
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=features, opt=opt_level, reloc="pic", codemodel="small"
    )


def system_code(system: System, architecture: str) -> bytes:
    """The object code of the `system.` functions. LLVM must have started that architecture."""
    target = baseline(architecture)
    text = f"{system.definitions()}\nattributes #0 = {{ {target.attributes} }}"
    machine = target_machine(target.triple, "", target.llvm_features, 0)
    with machine, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        return bytes(machine.emit_object(module))


@cache
def system_image() -> Image:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return never_unloaded(Image([system_code(host, host_architecture())], host.address_of))


def never_unloaded(image: Image) -> Image:
    """For code that the pool's workers run until the process ends."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(image))
    return image


class Library(Image):
    """Generated code, linked with the system. `address` is that of the first of `exports`."""

    def __init__(self, objects: Iterable[bytes], *exports: str) -> None:
        system = system_image().symbols
        super().__init__(objects, lambda name: system.get(name) or host.address_of(name))
        if missing := [name for name in exports if name not in self.symbols]:
            raise ArtifactError(f"The compiled code cannot be linked: it lacks {missing[0]}.")
        self.address = self.symbols[exports[0]]


def function_at(address: int, *types: Any, holds_gil: bool = False) -> Callable[..., Any]:
    """Generated code as a Python function. `types` are its result's, and up to six words'."""
    prototype, (result, *parameters) = ctypes.PYFUNCTYPE if holds_gil else ctypes.CFUNCTYPE, types
    if adapter := system_image().symbols.get("system.call"):
        return partial(prototype(result, ctypes.c_int64, *parameters)(adapter), address)
    return prototype(*types)(address)
