"""What an artifact says about itself. These dictionaries are stored as JSON just as they are.

A size is in the form of `dims.encode`. A section is a position in the artifact's list of them.
"""

from __future__ import annotations

from typing import Any, Literal, NotRequired, TypedDict


class TensorEntry(TypedDict):
    name: str
    dtype: str
    shape: list[Any]


class KernelEntry(TypedDict):
    code: int  # A section.
    operators: list[str]
    schedule: list[dict[str, Any]]


class LookupEntry(TypedDict):
    """A place where a kernel indexes with data."""

    node: str
    inputs: list[str]  # The model's inputs that the index derives from.
    extent: Any


class CheckStep(TypedDict):
    """Anything in the driver, other than a kernel, that can fail."""

    kind: Literal["check"]
    message: str  # With one {} for each of `values`.
    values: list[Any]


class LaunchStep(TypedDict):
    kind: Literal["launch"]
    kernel: int
    nodes: list[str]
    shape: list[Any]  # Of the result.
    operations: Any  # Multiplications and additions in contractions.
    bytes: Any  # Read and written, at the least.
    lookups: list[LookupEntry]


class VariantEntry(TypedDict):
    """A region's code for one level of CPU."""

    target: str
    precision: NotRequired[str]  # "f32" unless given.
    architecture: str
    system: str
    features: list[str]
    abi: int
    runtime: int  # Sections.
    driver: int
    weights: int
    kernels: list[KernelEntry]
    steps: list[CheckStep | LaunchStep]  # As the driver numbers them.
    sizes: list[str]  # The order of the call's array of sizes.
    blocks: int
    # For each output, None if the caller allocates it. If a kernel defines its size, its block.
    output_blocks: list[int | None]


class RegionEntry(TypedDict):
    backend: str
    nodes: list[str]
    variants: list[VariantEntry]  # Best first.


class Manifest(TypedDict):
    producer: str
    inputs: list[TensorEntry]
    outputs: list[TensorEntry]
    folded_inputs: list[str]  # Optional inputs whose default values were compiled in.
    regions: list[RegionEntry]
