"""The inputs that a command times a model on: one call's arrays, samples, or made up."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kilnc.base.dtypes import Array
from kilnc.base.errors import KilnError
from kilnc.base.npz import read_arrays
from kilnc.runtime import Model
from kilnc.tools.cli.plugins import load_processor

if TYPE_CHECKING:
    from kilnc.compiler.onnx import SourceModel
    from kilnc.compression.data.signature import Signature

_SAMPLES = 16  # The first is timed, or under load all. All of them are for errors.


def signature_of(model: Model | SourceModel, pinned: Collection[str]) -> Signature:
    from kilnc.compression.data.signature import Signature

    if isinstance(model, Model):
        return Signature.of_model(model)
    return Signature.of_source(model, pinned)


@dataclass(frozen=True)
class InputFlags:
    inputs: Path | None = None
    data: Path | None = None
    processor: str | None = None
    column: list[str] | None = None

    def __post_init__(self) -> None:
        if self.inputs and self.data:
            raise KilnError("--inputs is one call, and --data is samples. Give only one.")
        if (self.processor or self.column) and not self.data:
            raise KilnError("--processor and --column need --data.")

    @property
    def path(self) -> Path | None:
        return self.inputs or self.data

    @property
    def origin(self) -> str:
        """Goes beside every figure that is measured on these inputs."""
        return f"inputs from {self.path}" if self.path else "made-up inputs"

    def read(self, signature: Callable[[], Signature]) -> list[dict[str, Array]]:
        """The feeds of a few calls, or none if they have to be made up."""
        if self.data is None:
            return [read_arrays(self.inputs)] if self.inputs else []
        from kilnc.compression.data.files import FileOptions
        from kilnc.compression.data.reader import read_samples

        options = FileOptions(load_processor(self.processor), self.column, max_samples=_SAMPLES)
        return [
            batch.feeds for batch in read_samples(self.data, signature(), options).at_most(_SAMPLES)
        ]
