"""An artifact's manifest. These dictionaries are stored as JSON, so their keys must not change.

A size is stored as `dims.encode` gives it, and a section as its index in `Artifact.sections`.
"""

from typing import Any, Literal, NotRequired, TypedDict

# Dynamic dimensions that the runtime supplies, to seed random operators.
CALL_NUMBER = "#call"  # How many calls came before.
ENTROPY = "#entropy"  # Random bits, new in each call.
CAPACITY = "#capacity"  # Of each of a stream's caches, in panels.
CACHE_PANEL = 16  # Entries.
CACHE_SLACK = 128  # Entries beyond a cache's length, which a tile of its last keys may read.

# Stored files mark an allocation step by this exact message.
NO_MEMORY = "This call needs {} bytes of memory, which are not to be had."


class TensorEntry(TypedDict):
    name: str
    dtype: str
    shape: list[Any]
    rank: NotRequired[Any]  # If an output's rank varies. Only the last so many axes count.
    optional: NotRequired[bool]  # An input of ONNX's optional type, which a call may leave out.


class PinnedEntry(TensorEntry):
    values: list[Any]  # In row-major order.


class CacheEntry(TypedDict):
    """State that grows in place. Its buffer has the output's shape, but for the capacity."""

    input: TensorEntry
    output: TensorEntry
    axis: int
    dtype: str  # As it is stored.
    in_panels: bool  # The entries of each panel lie side by side, as an innermost axis.


class GridEntry(TypedDict):
    """One launch of a kernel on a GPU. It is skipped where `blocks` evaluates to zero."""

    name: str
    blocks: Any
    threads: int
    shared_bytes: Any


class GpuEntry(TypedDict):
    capability: int
    is_emulated: bool


class KernelEntry(TypedDict):
    code: int  # A section.
    operators: list[str]
    key: NotRequired[str]  # The tuning key.
    grids: NotRequired[list[GridEntry]]
    sizes: NotRequired[list[str]]  # The names that `grids` have for the kernel's size arguments.
    schedule: list[dict[str, Any]]


class LookupEntry(TypedDict):
    """An access whose index is read from data, and so is checked at run time."""

    node: str
    inputs: list[str]  # The model's inputs that the index derives from.
    extent: Any


class CheckStep(TypedDict):
    """A driver step other than a kernel launch, with the message for its failure."""

    kind: Literal["check"]
    message: str  # With one {} for each of `values`.
    values: list[Any]


class LaunchStep(TypedDict):
    kind: Literal["launch"]
    kernel: int
    nodes: list[str]
    shape: list[Any]  # Of the result.
    operations: Any  # Multiplications and additions in contractions.
    bytes: Any  # A lower bound on memory traffic.
    lookups: list[LookupEntry]
    # Buffers: an input's or an output's name, or else a number. Weights are left out.
    reads: NotRequired[list[str | int]]
    writes: NotRequired[str | int]


class PlatformEntry(TypedDict):
    """What compiled code requires of the machine."""

    target: str
    architecture: str
    system: str
    features: list[str]
    abi: int
    runtime: int  # The section of the thread pool.
    gpu: NotRequired[GpuEntry]


class VariantEntry(PlatformEntry):
    """A region's code for one level of CPU, or for a GPU."""

    precision: NotRequired[str]  # "f32" unless given.
    operands: NotRequired[str]  # The narrowest operand type of its contractions.
    driver: int  # Sections.
    weights: int
    kernels: list[KernelEntry]
    steps: list[CheckStep | LaunchStep]  # As the driver numbers them.
    sizes: list[str]  # The dynamic dimensions, in the order of `abi.Call.SIZES`.
    blocks: int  # In the arena.
    arena: NotRequired[dict[str, int]]  # Its `bytes` and their `lower_bound`, at typical sizes.
    # For each output, its arena block if its shape depends on data. None: the caller allocates it.
    output_blocks: list[int | None]


class RegionEntry(TypedDict):
    backend: str
    nodes: list[str]
    variants: list[VariantEntry]  # Best first. Empty unless the backend is native.
    # The rest is for a partitioned model.
    sections: NotRequired[int]  # A count. They follow the previous region's, numbered from 0.
    inputs: NotRequired[list[TensorEntry]]
    outputs: NotRequired[list[TensorEntry]]
    precision: NotRequired[str]  # For another backend.
    target: NotRequired[str]
    seconds: NotRequired[float | None]
    reason: NotRequired[str]


class Metadata(TypedDict, total=False):
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]
    output_names: list[str]  # As ONNX lists them, perhaps one twice.
    # Of inputs and outputs, with ONNX's names for dynamic dimensions.
    declared_shapes: dict[str, list[int | str | None]]
    defaults: dict[
        str, tuple[int, list[int]]
    ]  # ONNX's type and the shape, of inputs that have one.


class Manifest(TypedDict):
    producer: str
    inputs: list[TensorEntry]
    outputs: list[TensorEntry]
    folded_inputs: list[str]  # Optional inputs whose default values were compiled in.
    regions: list[RegionEntry]
    metadata: NotRequired[Metadata]
    pinned_inputs: NotRequired[list[PinnedEntry]]  # These are not among `inputs`.
    scalars_or_vectors: NotRequired[list[str]]  # Scalar inputs that may be fed with shape (1,).
    state: NotRequired[dict[str, str]]  # Inputs, each with the output that is fed back to it.
    # Those of them that are not among `inputs` and `outputs`. Their buffers follow the outputs.
    caches: NotRequired[list[CacheEntry]]


class ArgumentEntry(TensorEntry):
    request: str  # "read", "write", "add" or "null".
    # For each axis that may be broadcast, the dynamic dimension that receives its actual length.
    own_sizes: list[str | None]


class RequirementEntry(TypedDict):
    margins: list[Any]  # The shape constraint holds if all of these are non-negative.
    message: str  # With one {} for each of `values`.
    values: list[Any]


class CallableEntry(TypedDict):
    """How to call a standalone kernel."""

    symbol: str
    arguments: list[ArgumentEntry]  # As the caller gives them.
    sizes: list[str]
    checks: list[RequirementEntry]
    in_place: list[list[int]]  # Pairs of an output and an input that it may overwrite.
    pointers: list[int]  # The code takes the addresses of these arguments,
    passed_sizes: list[str]  # and then these dynamic dimensions.
    scratch: list[Any]  # Bytes that threads share, and bytes for each thread.
    can_fault: bool


class OperatorVariantEntry(TypedDict):
    parameters: dict[str, Any]
    kernel: CallableEntry
    code: int  # A section.
    schedule: list[dict[str, Any]]


class LevelEntry(PlatformEntry):
    operators: dict[str, list[OperatorVariantEntry]]


class LibraryManifest(TypedDict):
    producer: str
    levels: list[LevelEntry]  # Best first.
