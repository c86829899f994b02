"""`kilnc.load`."""

from __future__ import annotations

import os

from kilnc.errors import ArtifactError, BackendError
from kilnc.runtime.artifact import MODEL, as_path, read_artifact
from kilnc.runtime.model import Model, NativeModel


def load(path: str | os.PathLike[str], threads: int | None = None) -> Model:
    """Open a `.kiln` file. It holds machine code: trust it as you would a shared library."""
    artifact = read_artifact(as_path(path), MODEL)
    model: Model
    if ["sections" in region for region in artifact.manifest["regions"]] == [False]:
        model = NativeModel(artifact, threads)
    else:
        from kilnc.runtime.partitioned import PartitionedModel

        try:
            model = PartitionedModel.of(artifact, threads)
        except BackendError as error:
            raise ArtifactError(
                f"{path} needs a backend that cannot be used here. {error}"
            ) from error
    for native in model.natives:
        if native.obstacle:
            raise ArtifactError(f"{path} {native.obstacle}")
    return model
