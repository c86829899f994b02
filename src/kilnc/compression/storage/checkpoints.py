"""Checkpoints of finished stages and of training in progress, from which a run can resume.

A file's name has a digest of all inputs to its stage, so a stale checkpoint is never loaded. The
digest is of their `repr`, so it includes the class names of plans and of the distiller's options.
"""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import xxhash

from kilnc.base.dtypes import Array
from kilnc.base.errors import ArtifactError
from kilnc.base.files import replacing
from kilnc.base.version import __version__
from kilnc.runtime.backends.serialization import assemble, serialize_parts

StageResult: TypeAlias = tuple[onnx.ModelProto, dict[str, Any]]  # With details for the report.

_SUFFIX = ".checkpoint.npz"


@dataclass(frozen=True)
class Checkpoints:
    folder: Path | None = None  # None disables checkpoints.
    key: str = __version__

    @staticmethod
    def at(folder: str | os.PathLike[str] | None) -> Checkpoints:
        if not isinstance(folder, str | os.PathLike | None):
            raise ArtifactError(f"`checkpoints` must be a folder's path, not {folder!r}.")
        return Checkpoints(None if folder is None else Path(folder).expanduser())

    def keyed_by(self, *inputs: object) -> Checkpoints:
        return Checkpoints(self.folder, xxhash.xxh3_64_hexdigest(repr((self.key, inputs)).encode()))

    def save(self, name: str, details: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        if self.folder is None:
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with replacing(self.folder / f"{name}-{self.key}{_SUFFIX}") as file:
                np.savez(file, facts=json.dumps(details), **arrays)  # type: ignore[arg-type]
        except OSError as error:
            raise ArtifactError(f"Cannot checkpoint in {self.folder}: {error.strerror}.") from None

    def load(self, name: str) -> tuple[dict[str, Any], dict[str, Array]] | None:
        """A damaged checkpoint counts as missing."""
        if self.folder is None:
            return None
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            with np.load(self.folder / f"{name}-{self.key}{_SUFFIX}") as archive:
                arrays = dict(archive)
            return json.loads(str(arrays.pop("facts"))), arrays
        return None

    def resume_or_run(self, name: str, run: Callable[[], StageResult]) -> StageResult:
        if saved := self.load(name):
            details, arrays = saved
            return assemble([part.data for part in arrays.values()]), details | {"resumed": True}
        model, details = run()
        parts = enumerate(serialize_parts(model) if self.folder else ())
        self.save(name, details, {str(at): np.frombuffer(part, np.uint8) for at, part in parts})
        return model, details

    def clear(self) -> None:
        """Deletes the checkpoints, and the folder too if that leaves it empty."""
        with suppress(OSError):
            for path in self.folder.glob(f"*{_SUFFIX}") if self.folder else ():
                path.unlink()
            if self.folder:
                self.folder.rmdir()
