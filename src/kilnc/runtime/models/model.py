"""The interface of a model, and the native model, whose run is one call of its driver."""

from __future__ import annotations

import ctypes
import itertools
import math
import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, NoReturn, Protocol

import numpy as np

from kilnc.base import dims
from kilnc.base.dtypes import Array
from kilnc.base.errors import ArtifactError, InputError
from kilnc.base.system import host
from kilnc.runtime import abi
from kilnc.runtime.abi import address_of
from kilnc.runtime.arena import LARGE_BYTES, Workspace, words
from kilnc.runtime.arguments.dimensions import (
    Shape,
    bind_dimensions,
    evaluate,
    explain,
)
from kilnc.runtime.arguments.inputs import (
    Misdeclared,
    TensorSpec,
    as_array,
    check_feeds,
    no_memory,
    quoted,
)
from kilnc.runtime.arguments.outputs import OutputBuffers
from kilnc.runtime.arguments.pinned import Pinned, read_pinned
from kilnc.runtime.artifacts.container import MODEL, Artifact, as_path, write_artifact
from kilnc.runtime.artifacts.manifest import CALL_NUMBER, ENTROPY, Manifest, Metadata, RegionEntry
from kilnc.runtime.artifacts.variants import choose_variant
from kilnc.runtime.cancellation import may_be_cancelled
from kilnc.runtime.models.streams import Feeds as Feeds
from kilnc.runtime.models.streams import Stream
from kilnc.runtime.native.loader import Library, function_at
from kilnc.runtime.native.thread_pool import available_processors, start_pool, thread_count
from kilnc.runtime.workspaces import Workspaces

# What input shapes determine: dynamic dimensions, and output shapes that do not depend on data.
_Signature = tuple[list[Any], list[Shape | None], bool]  # And whether the outputs are large.
_POLL = int(abi.Call.POLL)  # Enum lookups are slow.
_MAX_SIGNATURES = 1024
_MAX_LISTED_NODES = 8
_random_bits = partial(secrets.randbits, 56)


@dataclass(frozen=True)
class Region:
    """A part of the model that one backend runs, with its measured time if it has one."""

    backend: str
    nodes: tuple[str, ...]
    seconds: float | None = None
    reason: str = field(default="", compare=False)  # Why this backend was chosen.

    @staticmethod
    def of(entry: RegionEntry) -> Region:
        facts = entry.get("seconds"), entry.get("reason", "")
        return Region(entry["backend"], tuple(entry["nodes"]), *facts)

    def __str__(self) -> str:
        more = len(self.nodes) - _MAX_LISTED_NODES
        names = quoted(self.nodes[:_MAX_LISTED_NODES]) + f" and {more} more" * (more > 0)
        return f"The region of {names} on {self.backend}"


class Recompiler(Protocol):
    widest: Model | None  # A compile that serves the original's calls too, if there is one yet.

    def run(self, feeds: Feeds, out: Feeds | None = None) -> dict[str, Array]: ...

    def compiled(self) -> Iterable[Model]: ...


class Model(ABC):
    """What `kilnc.compile` and `kilnc.load` return. Any number of threads may run it at once."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    placement: list[Region]
    threads: int
    metadata: Metadata  # What the ONNX model says about itself.
    pinned: Pinned = MappingProxyType({})  # What `values` gave. These are not among `inputs`.
    state: Mapping[str, str] = MappingProxyType({})  # Inputs, and the outputs fed back to them.
    # Compiles the model again, for calls that contradict its declarations. A loaded one has none.
    _recompiler: Recompiler | None = None
    _warning = ""  # What its compile said about the fallback.

    @abstractmethod
    def run(self, feeds: Feeds, out: Feeds | None = None) -> dict[str, Array]:
        """Return the outputs by name, in the model's order. Later calls do not overwrite them.

        An output that has a buffer in `out` is written there.
        """

    def stream(self) -> Stream:
        """A sequence of calls with state of its own, which is empty or zero at first."""
        if not self.state:
            raise InputError('This model has no state. Compile it with state="auto".')
        return Stream(self)

    def trim(self) -> None:
        """Give idle working memory back to the system. Calls in progress keep theirs."""
        self._drop_idle_memory()
        host.release_free_memory()

    def _drop_idle_memory(self) -> None:
        for part in *self._parts(), *(self._recompiler.compiled() if self._recompiler else ()):
            part._drop_idle_memory()

    def _parts(self) -> Iterable[Model]:
        """The other models that serve its calls."""
        return (native for native in self.natives if native is not self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.kiln` file. On failure, an existing file at `path` is left untouched."""
        self._storable()._write(as_path(path))

    def _write(self, path: Path, durable: bool = True) -> None:
        """For a model that is its own `_storable`."""
        raise NotImplementedError

    @property
    @abstractmethod
    def natives(self) -> list[NativeModel]:
        """The model's native regions, for inspection and profiling."""

    def native_feeds(self, feeds: Feeds) -> list[Feeds]:
        """The inputs that each of `natives` receives when the model runs on `feeds`."""
        return [feeds]

    def _storable(self) -> Model:
        """What `save` and `export` write: one compile, for as many calls as it can serve."""
        widest = self._recompiler.widest if self._recompiler else None
        return widest._storable() if widest else self

    def _run_misdeclared(
        self, error: Misdeclared, feeds: Feeds, out: Feeds | None
    ) -> dict[str, Array]:
        if self._recompiler is None:
            problem = str(error).removesuffix(f" {error.remedy}")
            raise type(error)(f"{problem} {error.remedy}") from None
        try:
            return self._recompiler.run(feeds, out)
        except Misdeclared as reason:
            raise InputError(f"{error} {reason}") from None

    def __reduce__(self) -> NoReturn:
        raise ArtifactError("A model cannot be pickled or copied. Use save() and kilnc.load().")


class NativeModel(Model):
    """A model that kilnc compiled whole. With an `obstacle`, it can be saved but not run here."""

    def __init__(self, artifact: Artifact[Manifest], threads: int | None = None) -> None:
        manifest = artifact.manifest
        self.artifact = artifact
        # The driver's own tensors. A subclass may take and give more.
        self.inputs = self._fed = tuple(map(TensorSpec.from_entry, manifest["inputs"]))
        self.outputs = self._returned = tuple(map(TensorSpec.from_entry, manifest["outputs"]))
        self.state = manifest.get("state", {})
        self.threads = thread_count(threads)
        self.metadata = manifest.get("metadata", {})
        self.pinned = read_pinned(manifest.get("pinned_inputs", ()))
        self._scalars_or_vectors = manifest.get("scalars_or_vectors", ())
        (region,) = manifest["regions"]
        self.placement = [Region.of(region)]
        self.variant, self.obstacle = choose_variant(region["variants"])
        self._output_dims = [list(map(dims.decode, out["shape"])) for out in manifest["outputs"]]
        self._ranks = {out["name"]: out["rank"] for out in manifest["outputs"] if "rank" in out}
        self._signatures: dict[tuple[Shape, ...], _Signature] = {}
        self._no_results: dict[str, Any] = dict.fromkeys(spec.name for spec in self.outputs)
        self._workspaces = Workspaces(available_processors())
        sources: dict[str, Any] = {CALL_NUMBER: itertools.count().__next__, ENTROPY: _random_bits}
        names = enumerate(self.variant["sizes"])
        self._seeds = [(at, sources[name]) for at, name in names if name in sources]
        self._link()

    def start(self) -> None:
        """Acquire now any resources that the first call would."""

    def _link(self) -> None:
        sections = self.artifact.sections
        if not self.obstacle:
            code = [self.variant["driver"], *(kernel["code"] for kernel in self.variant["kernels"])]
            self._pool = start_pool(bytes(sections[self.variant["runtime"]]), self.variant["abi"])
            self._library = Library((bytes(sections[at]) for at in code), abi.ENTRY_SYMBOL)
            self._entry = function_at(self._library.address, ctypes.c_int32, ctypes.c_int64)

    @property
    def natives(self) -> list[NativeModel]:
        return [self]

    def rest(self) -> None:
        self._pool.rest()

    def _drop_idle_memory(self) -> None:
        self._workspaces.drop_idle()
        super()._drop_idle_memory()

    def _write(self, path: Path, durable: bool = True) -> None:
        write_artifact(self.artifact, path, MODEL, durable)

    def run(self, feeds: Feeds, out: Feeds | None = None) -> dict[str, Array]:
        try:
            arrays = self._arrays(feeds)
        except Misdeclared as error:
            return self._run_misdeclared(error, feeds, out)
        buffers = None if out is None else OutputBuffers(out, self.outputs)
        workspace = self._workspaces.take(self._new_workspace)
        try:
            results = self._call(arrays, workspace, buffers)
        except Misdeclared as error:
            misdeclared = error
        else:
            return buffers.deliver(results) if buffers else results
        finally:
            self._workspaces.give_back(workspace)
        return self._run_misdeclared(misdeclared, feeds, out)

    def time_steps(self, feeds: Feeds) -> tuple[list[float], dict[str, int]]:
        """Run once, and return each driver step's seconds and each dynamic dimension's value."""
        arrays, workspace = self._arrays(feeds), self._workspaces.take(self._new_workspace)
        try:
            return self._timed_call(arrays, workspace)
        finally:
            self._workspaces.give_back(workspace)

    def _timed_call(
        self, arrays: list[Array], workspace: Workspace, signature: _Signature | None = None
    ) -> tuple[list[float], dict[str, int]]:
        clocks = words(len(self.variant["steps"]) + 1)
        workspace.call[abi.Call.CLOCKS] = ctypes.addressof(clocks)
        try:
            self._call(arrays, workspace, signature=signature)
        finally:
            workspace.call[abi.Call.CLOCKS] = 0
        return (np.diff(clocks) * 1e-9).tolist(), self._sizes(workspace)

    def _arrays(self, feeds: Feeds) -> list[Array]:
        if type(feeds) is not dict or len(feeds) != len(self._fed):
            self._check_names(feeds)
        arrays = []
        for spec in self._fed:
            given = feeds.get(spec.name)
            if type(given) is not np.ndarray or given.dtype != spec.dtype or not given.flags.carray:
                self._check_names(feeds)
                given = as_array(given, spec)
            arrays.append(given)
        return arrays

    def _check_names(self, feeds: Feeds) -> None:
        check_feeds(feeds, self._fed, self.artifact.manifest["folded_inputs"], self.pinned)

    def _new_workspace(self) -> Workspace:
        if self.obstacle:
            raise ArtifactError(f"The model {self.obstacle}") from None
        variant = self.variant
        tensors = len(self.inputs) + len(self._returned)
        counts = tensors, len(variant["sizes"]), variant["blocks"]
        workspace = Workspace(self._pool, self.threads, *counts)
        weights = np.frombuffer(self.artifact.sections[variant["weights"]], np.uint8)
        workspace.call[abi.Call.WEIGHTS] = address_of(weights)
        return workspace

    def _signature(self, shapes: tuple[Shape, ...]) -> _Signature:
        signature = self._signature_of(bind_dimensions(self._fed, shapes, self._scalars_or_vectors))
        if len(self._signatures) >= _MAX_SIGNATURES:
            self._signatures.clear()
        self._signatures[shapes] = signature
        return signature

    def _signature_of(self, sizes: dict[str, int]) -> _Signature:
        blocks = enumerate(self.variant["output_blocks"])
        outputs = [self._output_shape(at, sizes) if block is None else None for at, block in blocks]
        pairs = zip(outputs, self._returned, strict=True)
        total = sum(math.prod(shape or ()) * spec.dtype.itemsize for shape, spec in pairs)
        return [sizes.get(x, 0) for x in self.variant["sizes"]], outputs, total >= LARGE_BYTES

    def _call(
        self,
        arrays: list[Array],
        workspace: Workspace,
        buffers: OutputBuffers | None = None,
        signature: _Signature | None = None,
    ) -> dict[str, Array]:
        shapes = tuple([array.shape for array in arrays])
        signature = signature or self._signatures.get(shapes) or self._signature(shapes)
        sizes, output_shapes, is_large = signature
        workspace.sizes[:] = sizes
        for position, draw in self._seeds:
            workspace.sizes[position] = draw()
        tensors, number = workspace.tensors, 0
        for array in arrays:
            tensors[number] = address_of(array)
            number += 1
        results: dict[str, Any] = self._no_results.copy()
        if buffers and not self._ranks:
            shaped = zip(results, output_shapes, strict=True)
            results |= buffers.direct(dict(shaped), arrays)
        for spec, shape in zip(self._returned, output_shapes):  # noqa: B905
            if shape is not None:
                try:
                    if (result := results[spec.name]) is None:
                        if is_large and math.prod(shape) * spec.dtype.itemsize >= LARGE_BYTES:
                            result = workspace.large_array(number, shape, spec.dtype)
                        else:
                            result = np.empty(shape, spec.dtype)
                        results[spec.name] = result
                except (MemoryError, ValueError):
                    raise no_memory(f"output {spec.name!r}", shape) from None
                tensors[number] = address_of(result)
            number += 1
        workspace.call[_POLL] = workspace.poll.address if may_be_cancelled() else 0
        if failed := self._entry(workspace.address):
            if failed == abi.CANCELLED:
                raise workspace.take_cancellation()
            raise self._failure(failed - 1, self._sizes(workspace), workspace.take_fault(), shapes)
        if None in output_shapes:
            self._take_from_arena(results, workspace)
        return self._with_ranks(results, self._sizes(workspace)) if self._ranks else results

    def _with_ranks(self, results: dict[str, Array], sizes: dict[str, int]) -> dict[str, Array]:
        """An output whose rank varies is computed with leading axes of 1, which go here."""
        for name, rank in self._ranks.items():
            if (array := results[name]) is not None:
                results[name] = array.reshape(array.shape[array.ndim - evaluate(rank, sizes) :])
        return results

    def _sizes(self, workspace: Workspace) -> dict[str, int]:
        return dict(zip(self.variant["sizes"], workspace.sizes, strict=True))

    def _output_shape(self, output: int, sizes: dict[str, int]) -> Shape:
        """A negative size becomes zero here. The driver then refuses it, and can say why."""
        return tuple(max(dims.evaluate(size, sizes), 0) for size in self._output_dims[output])

    def _take_from_arena(self, results: dict[str, Array], workspace: Workspace) -> None:
        """Outputs whose shapes depend on data are computed in the arena."""
        sizes, blocks = self._sizes(workspace), self.variant["output_blocks"]
        for at, (spec, block) in enumerate(zip(self._returned, blocks, strict=True)):
            if block is not None:
                shape = self._output_shape(at, sizes)
                results[spec.name] = workspace.take_array(block, shape, spec.dtype)

    def _failure(
        self, number: int, sizes: dict[str, int], fault: abi.Fault | None, shapes: tuple[Shape, ...]
    ) -> InputError:
        """Explains why the driver stopped at step `number`."""
        step = self.variant["steps"][number]
        if step["kind"] == "check":
            given = (f"{x.name!r} {shape}" for x, shape in zip(self._fed, shapes, strict=True))
            return InputError(f"{explain(step, sizes)} The inputs' shapes are: {', '.join(given)}.")
        index, extent = fault or (0, 0)
        suspects = [x for x in step["lookups"] if evaluate(x["extent"], sizes) == extent]
        nodes = " or ".join(dict.fromkeys(repr(lookup["node"]) for lookup in suspects))
        sources = dict.fromkeys(repr(name) for lookup in suspects for name in lookup["inputs"])
        origin = f", from input {' or '.join(sources)}," if sources else ""
        return InputError(
            f"The index {index}{origin} is out of range: node {nodes} looks it up in an axis "
            f"of size {extent}."
        )
