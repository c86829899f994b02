"""Opening a `.kiln` file as the right kind of model."""

from __future__ import annotations

import os
from itertools import islice

from kilnc.base.errors import ArtifactError, BackendError
from kilnc.runtime.artifacts.container import MODEL, Artifact, as_path, read_artifact
from kilnc.runtime.artifacts.manifest import Manifest
from kilnc.runtime.models.caches import CachingModel
from kilnc.runtime.models.model import Model, NativeModel
from kilnc.runtime.native.thread_pool import thread_count


def load(path: str | os.PathLike[str], threads: int | None = None) -> Model:
    """Open a `.kiln` file. It holds machine code: trust it as you would a shared library."""
    model = read_model(path, threads)
    for native in model.natives:
        if native.obstacle:
            raise ArtifactError(f"{path} {native.obstacle}")
        native.start()
    return model


def read_model(path: str | os.PathLike[str], threads: int | None = None) -> Model:
    """Like `load`, but accepts a model that this machine cannot run, to inspect or export it."""
    artifact = read_artifact(as_path(path), MODEL)
    regions = artifact.manifest["regions"]
    if len(regions) == 1 and "sections" not in regions[0]:  # Not partitioned.
        return load_native(artifact, threads)
    try:
        return _load_partitioned(artifact, thread_count(threads))
    except BackendError as error:
        raise ArtifactError(f"{path} needs a backend that cannot be used here. {error}") from error


def load_native(artifact: Artifact[Manifest], threads: int | None = None) -> NativeModel:
    """The model in an artifact of one native region, for a CPU or for a GPU."""
    if "caches" in artifact.manifest:
        return CachingModel(artifact, threads)
    if "gpu" not in artifact.manifest["regions"][0]["variants"][0]:
        return NativeModel(artifact, threads)
    from kilnc.runtime.models.gpu import GpuModel  # Imported late, for start-up time.

    return GpuModel(artifact, threads)


def _load_partitioned(artifact: Artifact[Manifest], threads: int) -> Model:
    from kilnc.runtime.backends import NATIVE
    from kilnc.runtime.models.partitioned import LoadedRegion, PartitionedModel

    regions, remaining = [], iter(artifact.sections)
    for entry in artifact.manifest["regions"]:
        sections = list(islice(remaining, entry["sections"]))
        if entry["backend"] == NATIVE:
            manifest = Manifest(
                producer="",
                inputs=entry["inputs"],
                outputs=entry["outputs"],
                folded_inputs=[],
                regions=[entry],
            )
            model = load_native(Artifact(manifest, sections), threads)
            regions.append(LoadedRegion.of_native(entry, model))
        else:
            regions.append(LoadedRegion.load(entry, sections, threads))
    return PartitionedModel(artifact.manifest, regions, threads)


def is_compiled(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a `.kiln` file: by its magic bytes or, if unreadable, by its suffix."""
    try:
        with as_path(path).open("rb") as file:
            start = file.read(len(MODEL.magic))
    except (OSError, ValueError):
        start = b""
    is_named = os.fspath(path).lower().endswith(".kiln")
    return start == MODEL.magic or (len(start) < len(MODEL.magic) and is_named)
