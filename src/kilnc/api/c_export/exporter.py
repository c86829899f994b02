"""`kilnc.export`: checks that a model can be exported, and writes its three files."""

from __future__ import annotations

import os
import re
from contextlib import ExitStack
from pathlib import Path

from kilnc.api.c_export.header import format_header
from kilnc.api.c_export.interface import Interface
from kilnc.api.c_export.library import emit_library, entry_symbol
from kilnc.api.c_export.linker import find_linker, link
from kilnc.api.c_export.linux import DETECTABLE, system_functions
from kilnc.api.c_export.weights import WeightsFile
from kilnc.base.errors import ArtifactError, UnsupportedError
from kilnc.base.files import replacing
from kilnc.base.target import baseline, host_architecture
from kilnc.compiler.codegen import machine
from kilnc.compiler.kernel import compiling, runtime_code
from kilnc.runtime import Model, NativeModel, abi
from kilnc.runtime.artifacts.container import as_path
from kilnc.runtime.backends import NATIVE

_SYSTEM_LIBRARIES = ("c", "m", "dl", "rt", "pthread", "gcc", "gcc_s")


def export(model: Model, folder: str | os.PathLike[str], name: str = "model") -> list[Path]:
    """Write `model.h`, `libmodel.so` and `model.weights`, for Linux programs without Python.

    Args:
        model: From `compile` or `load`. All of it must be native code.
        folder: Created if it is missing. A failure leaves existing files untouched.
        name: Replaces `model` in the file names and in every C identifier.
    """
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w{0,63}", name, re.ASCII)):
        raise ArtifactError(f"name must be a C identifier, such as my_model, not {name!r}.")
    if name in _SYSTEM_LIBRARIES:
        raise ArtifactError(f"lib{name}.so would hide a system library. Choose another name.")
    artifact, directory = _single_native_model(model).artifact, as_path(folder).expanduser()
    interface = Interface(name, artifact.manifest)
    variants, sections = interface.variants, artifact.sections
    linker = find_linker(architecture := _architecture(interface))
    weights = WeightsFile.of({x["weights"]: sections[x["weights"]] for x in variants})
    with compiling():
        target = baseline(architecture)
        objects = [machine.object_code(emit_library(interface, weights, target), target)]
        objects.append(runtime_code(architecture))  # The artifact's own pool may be older.
        objects.append(system_functions(architecture))
    for number, variant in enumerate(variants):
        old, new = (f"{symbol}\0".encode() for symbol in (abi.ENTRY_SYMBOL, entry_symbol(number)))
        objects.append(bytes(sections[variant["driver"]]).replace(old, new))
    kernels = [kernel["code"] for variant in variants for kernel in variant["kernels"]]
    objects += [bytes(sections[at]) for at in dict.fromkeys(kernels)]
    contents = {
        directory / f"{name}.h": [memoryview(format_header(interface).encode())],
        directory / f"lib{name}.so": [memoryview(link(linker, objects, name))],
        directory / f"{name}.weights": weights.parts,
    }
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:  # No file is replaced until all are written.
            for path, parts in contents.items():
                (file := stack.enter_context(replacing(path))).writelines(parts)
                file.flush()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ArtifactError(f"Cannot write in {directory}: {reason}.") from None
    return list(contents)


def _single_native_model(model: Model) -> NativeModel:
    if not isinstance(model, Model):
        raise ArtifactError(f"Expected a Model from compile or load, not {type(model).__name__}.")
    model = model._storable()
    if foreign := next((x for x in model.placement if x.backend != NATIVE), None):
        raise UnsupportedError(
            f"Only native code can be exported, not {foreign}. Compile with backends=['native']."
        )
    if len(model.natives) != 1:
        raise UnsupportedError(
            "Cannot export a model that has several regions. Compile it with backends=['native']."
        )
    if "gpu" in model.natives[0].variant:
        raise UnsupportedError("A model for a GPU cannot be exported. Save it as a .kiln file.")
    return model.natives[0]


def _architecture(interface: Interface) -> str:
    first, *others = dict.fromkeys(variant["architecture"] for variant in interface.variants)
    if others:
        raise UnsupportedError(f"One library cannot serve {first} and {others[0]}. Export two.")
    if first == "x86_64" != host_architecture():
        raise UnsupportedError("A library for x86-64 can only be exported on x86-64.")
    if unknown := {x for variant in interface.variants for x in variant["features"]} - DETECTABLE:
        raise UnsupportedError(f"A library cannot detect {unknown.pop()}. Use a target without it.")
    return first
