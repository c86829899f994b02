"""A loaded operator library, which dispatches each call to the variant for its arguments."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from kilnc.base import dtypes
from kilnc.base.errors import ArtifactError, InputError, UnsupportedError, unknown
from kilnc.runtime.arguments.inputs import TensorSpec, quoted, untyped_view
from kilnc.runtime.artifacts.container import LIBRARY, Artifact, as_path, read_artifact
from kilnc.runtime.artifacts.manifest import (
    ArgumentEntry,
    LevelEntry,
    LibraryManifest,
    OperatorVariantEntry,
)
from kilnc.runtime.artifacts.variants import choose_variant
from kilnc.runtime.kernels.kernel import NativeKernel
from kilnc.runtime.kernels.launcher import Launcher
from kilnc.runtime.native.thread_pool import thread_count

_MAX_DISPATCHES = 1024


def plain_parameter(value: object) -> Any:
    """A parameter's value in JSON's types. An element type becomes its name."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, tuple | list):
        return [plain_parameter(part) for part in value]
    if isinstance(value, type | np.dtype | dtypes.DType):
        return dtypes.as_dtype(value).name
    if type(value).__name__ == "dtype":  # PyTorch's.
        return dtypes.as_dtype(str(value)).name
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise UnsupportedError(f"A parameter must be a number, string, dtype or tuple, not {value!r}.")


class Operator:
    """Called like a kernel. Keywords choose among the variants that fit the same arrays."""

    def __init__(
        self, name: str, variants: Sequence[OperatorVariantEntry], library: OperatorLibrary
    ) -> None:
        self.name, self._variants, self._library = name, variants, library
        self._kernels: dict[int, NativeKernel] = {}
        self._dispatch_cache: dict[tuple[object, ...], NativeKernel] = {}

    @property
    def variants(self) -> list[dict[str, Any]]:
        """The parameters of each variant that was built."""
        return [dict(variant["parameters"]) for variant in self._variants]

    def __repr__(self) -> str:
        return f"<operator {self.name!r} in {len(self._variants)} variants>"

    def __call__(
        self, *arrays: Any, sizes: Mapping[str, int] | None = None, **parameters: Any
    ) -> None:
        if parameters.get("req") == "null":
            return
        try:
            key = (*[(array.shape, array.dtype) for array in arrays], *parameters.items())
            kernel = self._dispatch_cache.get(key)
        except (AttributeError, TypeError):  # A bare number, say, or a list as a parameter.
            key, kernel = None, None
        if kernel is None:
            if (number := self._select(arrays, parameters)) not in self._kernels:
                self._kernels[number] = self._library._kernel(self._variants[number])
            kernel = self._kernels[number]
            if len(self._dispatch_cache) >= _MAX_DISPATCHES:
                self._dispatch_cache.clear()
            if key is not None:
                self._dispatch_cache[key] = kernel
        kernel(*arrays, sizes=sizes)

    def _select(self, arrays: Sequence[Any], keywords: Mapping[str, Any]) -> int:
        wanted = {"req": "write"} | {key: plain_parameter(value) for key, value in keywords.items()}
        known = self._variants[0]["parameters"]
        if extra := [key for key in wanted if key not in known]:
            raise InputError(f"{self.name!r} has no parameter {extra[0]!r}, only {quoted(known)}.")
        given = [
            _spec_of(array, f"Argument {at + 1} of {self.name!r}")
            for at, array in enumerate(arrays)
        ]
        fitting = {
            number: _static_axes(variant)
            for number, variant in enumerate(self._variants)
            if all(variant["parameters"][key] == value for key, value in wanted.items())
            and _accepts(variant, given)
        }
        best = [number for number, fixed in fitting.items() if fixed == max(fitting.values())]
        if len(best) == 1:
            return best[0]
        call = _format_call([spec or x for spec, x in zip(given, arrays, strict=True)], wanted)
        lines = [f"{self.name!r} was not built for {call}. It was built for:"]
        if best:
            lines = [f"{self.name!r} has several variants for {call}. Choose one with keywords:"]
        for variant in [self._variants[number] for number in best] or self._variants:
            specs = map(TensorSpec.from_entry, variant["kernel"]["arguments"])
            lines.append(_format_call(specs, variant["parameters"]))
        raise InputError("\n  ".join(lines))


def _format_call(arguments: Iterable[object], parameters: Mapping[str, Any]) -> str:
    keywords = (f"{key}={value!r}" for key, value in parameters.items())
    return f"({', '.join([*map(str, arguments), *keywords])})"


def _spec_of(array: Any, subject: str) -> TensorSpec | None:
    """None for an argument without a type: a Python number, or an omitted output."""
    if array is None or type(array) in (bool, int, float):
        return None
    view = untyped_view(array, subject)
    return TensorSpec("", view.dtype.newbyteorder("="), view.shape)


def _accepts(variant: OperatorVariantEntry, given: Sequence[TensorSpec | None]) -> bool:
    declared = variant["kernel"]["arguments"]
    return len(declared) == len(given) and all(map(_fits, declared, given))


def _fits(entry: ArgumentEntry, spec: TensorSpec | None) -> bool:
    if spec is None:
        return not entry["shape"] or entry["request"] == "null"
    axes = zip(entry["shape"], entry["own_sizes"], spec.shape, strict=True)
    return (entry["dtype"], len(entry["shape"])) == (spec.dtype.name, len(spec.shape)) and all(
        not isinstance(size, int) or length == size or (broadcasts and length == 1)
        for size, broadcasts, length in axes
    )


def _static_axes(variant: OperatorVariantEntry) -> int:
    shapes = (argument["shape"] for argument in variant["kernel"]["arguments"])
    return sum(isinstance(size, int) for shape in shapes for size in shape)


class OperatorLibrary:
    """Operators by name, as `library.add` or `library["add"]`. Each is linked when first called."""

    def __init__(
        self, artifact: Artifact[LibraryManifest], level: LevelEntry, threads: int
    ) -> None:
        self._sections, self._level, self._threads = artifact.sections, level, threads
        self._operators = {
            name: Operator(name, variants, self) for name, variants in level["operators"].items()
        }

    def _kernel(self, variant: OperatorVariantEntry) -> NativeKernel:
        entry = variant["kernel"]
        code, runtime = self._sections[variant["code"]], self._sections[self._level["runtime"]]
        link = partial(
            Launcher,
            bytes(code),
            entry["symbol"],
            bytes(runtime),
            self._threads,
            self._level["abi"],
        )
        return NativeKernel(entry, link, self._threads)

    def __getitem__(self, name: str) -> Operator:
        if name not in self._operators:
            raise _UnknownOperator(unknown("operator", name, self._operators))
        return self._operators[name]

    def __getattr__(self, name: str) -> Operator:
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._operators)

    def __len__(self) -> int:
        return len(self._operators)

    def __dir__(self) -> list[str]:
        return list(self._operators)

    def __reduce__(self) -> NoReturn:
        raise ArtifactError("A library cannot be pickled or copied. Load its file again.")


class _UnknownOperator(InputError, AttributeError):
    """Also an `AttributeError`, which `hasattr` relies on."""


def load_library(path: str | os.PathLike[str], threads: int | None = None) -> OperatorLibrary:
    """Open a file from `build_library`. It holds machine code: trust it as a shared library."""
    artifact = read_artifact(as_path(path), LIBRARY)
    level, obstacle = choose_variant(artifact.manifest["levels"])
    if obstacle:
        raise ArtifactError(f"{path} {obstacle}")
    return OperatorLibrary(artifact, level, thread_count(threads))
