"""What the header and the library must agree on: status codes, names and dynamic dimensions."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from kilnc.runtime.artifacts.manifest import Manifest, TensorEntry, VariantEntry


class Status(IntEnum):
    OK = 0
    BAD_ARGUMENT = 1
    BAD_WEIGHTS = 2
    UNSUPPORTED_CPU = 3
    NO_MEMORY = 4
    BAD_SIZES = 5
    BAD_INDEX = 6


STATUS_TEXTS = {
    Status.OK: "Done.",
    Status.BAD_ARGUMENT: "An argument is null, misaligned or out of range.",
    Status.BAD_WEIGHTS: "The weights cannot be read, are damaged, or belong to another library.",
    Status.UNSUPPORTED_CPU: "This CPU lacks instructions that the model was compiled for.",
    Status.NO_MEMORY: "There is not enough memory.",
    Status.BAD_SIZES: "The model cannot run at these sizes.",
    Status.BAD_INDEX: "An index in the data is out of range.",
}


@dataclass(frozen=True)
class Interface:
    name: str  # The prefix of every function and macro.
    manifest: Manifest

    @property
    def variants(self) -> list[VariantEntry]:
        return self.manifest["regions"][0]["variants"]

    @cached_property
    def inputs(self) -> dict[int, TensorEntry]:
        """Those that the caller passes, by their number among the driver's. The rest are state."""
        state = self.manifest.get("state", {})
        return {at: x for at, x in enumerate(self.manifest["inputs"]) if x["name"] not in state}

    @cached_property
    def outputs(self) -> dict[int, TensorEntry]:
        state = self.manifest.get("state", {}).values()
        return {at: x for at, x in enumerate(self.manifest["outputs"]) if x["name"] not in state}

    @cached_property
    def sizes(self) -> list[str]:
        """The dynamic dimensions that the caller passes, in order of first use by an input."""
        shapes = (entry["shape"] for entry in self.inputs.values())
        return list(dict.fromkeys(x for shape in shapes for x in shape if isinstance(x, str)))

    def has_data_dependent_shape(self, output: int) -> bool:
        return self.variants[0]["output_blocks"][output] is not None
