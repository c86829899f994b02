"""A model whose regions run on several backends, one after the other."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kilnc.base.dtypes import Array
from kilnc.base.errors import BackendError, InputError, KilnError, brief
from kilnc.runtime.arguments.dimensions import bind_dimensions
from kilnc.runtime.arguments.inputs import Misdeclared, TensorSpec, as_array, check_feeds
from kilnc.runtime.arguments.outputs import OutputBuffers
from kilnc.runtime.arguments.pinned import read_pinned
from kilnc.runtime.artifacts.container import MODEL, Artifact, write_artifact
from kilnc.runtime.artifacts.manifest import Manifest, RegionEntry, TensorEntry
from kilnc.runtime.backends import Runner, Settings, find_backend
from kilnc.runtime.cancellation import check_terminate
from kilnc.runtime.models.model import Feeds, Model, NativeModel, Region


@dataclass(frozen=True)
class LoadedRegion:
    """A region that is ready to run."""

    entry: RegionEntry
    sections: list[memoryview]
    runner: Runner
    rest: Callable[[], None]
    native: NativeModel | None = None

    @staticmethod
    def of_native(entry: RegionEntry, model: NativeModel) -> LoadedRegion:
        def run(feeds: Feeds) -> list[Array]:
            return list(model.run(feeds).values())

        return LoadedRegion(entry, list(model.artifact.sections), run, model.rest, model)

    @staticmethod
    def load(entry: RegionEntry, sections: list[memoryview], threads: int) -> LoadedRegion:
        """Load a region of a backend other than the native one."""
        from kilnc.runtime.backends.serialization import assemble

        backend = find_backend(entry["backend"])
        settings = Settings(threads, entry["precision"], entry.get("target", "host"))
        try:
            runner = backend.load(assemble(sections), settings)
        except Exception as error:
            raise BackendError(f"{Region.of(entry)} cannot be loaded: {brief(error)}") from error
        return LoadedRegion(entry, sections, runner, backend.rest)

    def run(self, feeds: Feeds) -> dict[str, Any]:
        names = (tensor["name"] for tensor in self.entry["outputs"])
        try:
            return dict(zip(names, self.runner(feeds), strict=True))
        except KilnError:
            raise
        except Exception as error:  # Each backend has exception classes of its own.
            region = Region.of(self.entry)
            raise InputError(f"{region} fails on these inputs: {brief(error)}") from error


class FeedChecker:
    """Checks feeds of any ONNX type, including those that only other backends support."""

    def __init__(self, manifest: Manifest) -> None:
        entries, self._folded = manifest["inputs"], manifest["folded_inputs"]
        self.specs = tuple(map(_spec, entries))
        self.pinned = read_pinned(manifest.get("pinned_inputs", ()))
        self._scalars_or_vectors = manifest.get("scalars_or_vectors", ())
        self._ranked = [_spec(entry) for entry in entries if entry["shape"] is not None]
        self._absent = {entry["name"]: None for entry in entries if entry.get("optional")}

    def check(self, feeds: Feeds) -> dict[str, Any]:
        if self._absent and isinstance(feeds, Mapping):
            feeds = {**self._absent, **feeds}
        check_feeds(feeds, self.specs, self._folded, self.pinned)
        values = {spec.name: _converted(feeds[spec.name], spec) for spec in self.specs}
        shapes = [np.shape(values[spec.name]) for spec in self._ranked]
        bind_dimensions(self._ranked, shapes, self._scalars_or_vectors)
        return values | {name: values[name].reshape(()) for name in self._scalars_or_vectors}


class PartitionedModel(Model):
    def __init__(self, manifest: Manifest, regions: list[LoadedRegion], threads: int) -> None:
        """The manifest's own regions are replaced by `regions`."""
        self.regions, self.threads, self._manifest = regions, threads, manifest
        self._checker = FeedChecker(manifest)
        self.inputs, self.outputs = self._checker.specs, tuple(map(_spec, manifest["outputs"]))
        self.metadata, self.pinned = manifest.get("metadata", {}), self._checker.pinned
        self.state = manifest.get("state", {})
        self.placement = [Region.of(region.entry) for region in regions]
        self._last_reader = {x["name"]: user for user in regions for x in user.entry["inputs"]}
        for spec in self.outputs:  # The caller reads these last.
            self._last_reader.pop(spec.name, None)

    @property
    def natives(self) -> list[NativeModel]:
        return [region.native for region in self.regions if region.native]

    def _write(self, path: Path, durable: bool = True) -> None:
        manifest = self._manifest.copy()
        manifest["regions"] = [{**x.entry, "sections": len(x.sections)} for x in self.regions]
        sections = [section for region in self.regions for section in region.sections]
        write_artifact(Artifact(manifest, sections), path, MODEL, durable)

    def native_feeds(self, feeds: Feeds) -> list[Feeds]:
        self._run_regions(self._checker.check(feeds), recorded := list[Feeds]())
        return recorded

    def run(self, feeds: Feeds, out: Feeds | None = None) -> dict[str, Array]:
        if out is not None:
            return OutputBuffers(out, self.outputs).deliver(self.run(feeds))
        try:
            values = self._checker.check(feeds)
        except Misdeclared as error:
            return self._run_misdeclared(error, feeds, out)
        self._run_regions(values)
        names = (spec.name for spec in self.outputs)  # One that is also an input is copied.
        return {x: copy.deepcopy(values[x]) if x in feeds else values[x] for x in names}

    def _run_regions(self, values: dict[str, Any], native_feeds: list[Feeds] | None = None) -> None:
        regions = self.regions
        # The last region is followed by the next call's first.
        for region, following in zip(regions, regions[1:] + regions[:1], strict=True):
            inputs = {x["name"]: values[x["name"]] for x in region.entry["inputs"]}
            if region.native and native_feeds is not None:
                native_feeds.append(inputs)
            check_terminate()
            values |= region.run(inputs)
            if following.entry["backend"] != region.entry["backend"]:
                region.rest()
            for name in inputs:
                if self._last_reader.get(name) is region:
                    del values[name]


def _spec(entry: TensorEntry) -> TensorSpec:
    """A non-tensor, such as a sequence, has the type `object` and no shape."""
    import ml_dtypes  # noqa: F401  # Registers bfloat16 and the like with NumPy.

    return TensorSpec(entry["name"], np.dtype(entry["dtype"]), tuple(entry["shape"] or ()))


def _converted(given: Any, spec: TensorSpec) -> Any:
    if spec.dtype != object:
        return as_array(given, spec)
    is_text = given.dtype.kind in "OSU" if isinstance(given, np.ndarray) else spec.shape
    return np.asarray(given, object) if is_text else given
