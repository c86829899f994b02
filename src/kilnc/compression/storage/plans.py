"""The plan: every decision of a run, as JSON that the user can edit and apply again."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from kilnc.base.dtypes import Array
from kilnc.base.errors import ConfigurationError, InputError, unknown
from kilnc.compression.config.documents import Document, StrictModel, read_document, validated
from kilnc.compression.graph.network import Network

# Format 2 adds the pruner, and 3 narrow weights and blocks. A plan gets the least that holds it.
FORMAT = 3
BlockSize = Literal[16, 32, 64, 128, 256]

MIN_SCALE = 1e-18  # Products of two scales, and reciprocals, stay well inside float32.
_Factor = Annotated[float, pydantic.Field(ge=1e-30, le=1e30)]


class Grid(StrictModel):
    """A tensor's quantization grid: `real = (integer - zero_point) * scale`."""

    type: Literal["int8", "uint8"] = "uint8"
    bits: Annotated[int, pydantic.Field(ge=2, le=8)] = 8
    scale: _Factor | list[_Factor] | None = None  # A list has a scale per output channel.
    zero_point: int | list[int] = 0
    dynamic: bool = False  # The scale and the zero point are computed at run time.

    @pydantic.model_validator(mode="after")
    def _check(self) -> Grid:
        if self.dynamic and self.model_fields_set != {"dynamic"}:
            raise ValueError("A dynamic tensor is always uint8, and takes no other keys.")
        if not self.dynamic and self.scale is None:
            raise ValueError("A tensor that is not dynamic needs a scale.")
        low, high = self.limits
        if outside := [zero for zero in np.ravel(self.zero_point) if not low <= zero <= high]:
            raise ValueError(f"A zero point must be from {low} to {high}, not {outside[0]}.")
        return self

    @property
    def limits(self) -> tuple[int, int]:
        low = -(1 << self.bits - 1) if self.type == "int8" else 0
        return low, low + (1 << self.bits) - 1

    @staticmethod
    def spanning(low: Array, high: Array, bits: int, signed: bool, symmetric: bool) -> Grid:
        """The finest grid that covers `low` to `high` and represents zero exactly."""
        low, high, half = np.minimum(low, 0), np.maximum(high, 0), 1 << bits - 1
        step = np.maximum(high, -low) / (half - 1) if symmetric else (high - low) / (2 * half - 1)
        # Any scale suits a channel of zeros, but a typical scale keeps its bias within an int32.
        typical = np.median(step[step > 0]) if step.any() else 1.0
        scale = np.where(step > 0, np.maximum(step, MIN_SCALE), typical)
        if not (scale <= 1e30).all():
            raise InputError(f"A range that reaches {np.max([high, -low]):g} cannot be quantized.")
        zero = 0 if symmetric else (np.rint(-low / scale) - half * signed).astype(int).tolist()
        dtype: Any = "int8" if signed else "uint8"
        return Grid(type=dtype, bits=bits, scale=short_floats(scale), zero_point=zero)

    def parameters(self) -> tuple[Array, Array]:
        """The scales and the zero points, broadcast to the same shape."""
        scale, zero = np.broadcast_arrays(np.array(self.scale, np.float32), self.zero_point)
        return scale, zero.astype(self.type)


class NodePlan(StrictModel):
    tensors: dict[str, Grid] = pydantic.Field(default={})  # The node's quantized inputs.
    smoothing: list[_Factor] | None = None  # SmoothQuant's factor for each input channel.
    input_means: list[float] | None = None  # The input at which bias correction is exact.


class QuantizerPlan(StrictModel):
    nodes: dict[str, NodePlan] = pydantic.Field(default={})
    outputs: dict[str, Grid] = pydantic.Field(default={})

    def without(self, nodes: Collection[str]) -> QuantizerPlan:
        kept = {name: entry for name, entry in self.nodes.items() if name not in nodes}
        return QuantizerPlan(nodes=kept, outputs=self.outputs)


class GroupPlan(StrictModel):
    units: int
    kept: Annotated[list[int], pydantic.Field(min_length=1)]

    @pydantic.model_validator(mode="after")
    def _check(self) -> GroupPlan:
        if len(set(self.kept) & set(range(self.units))) != len(self.kept):
            raise ValueError(f"`kept` must list distinct units from 0 to {self.units - 1}.")
        return self


class PrunerPlan(StrictModel):
    groups: dict[str, GroupPlan] = pydantic.Field(default={})
    refit: dict[str, pydantic.PositiveFloat] = pydantic.Field(default={})  # Each layer's damping.
    blocks: list[str] | None = None  # The residual blocks that are dropped, each named by its Add.

    def __repr_args__(self) -> list[tuple[str | None, Any]]:
        """Checkpoints are keyed by the repr, and those from before `blocks` still resume."""
        return [(name, value) for name, value in super().__repr_args__() if value is not None]

    @property
    def is_empty(self) -> bool:
        return not (self.groups or self.blocks)


class WeightFormat(StrictModel):
    """How one layer's weights are narrowed. All but `type` concern only integers."""

    type: Literal["int4", "int8", "float16"]
    block_size: BlockSize = 32
    symmetric: bool = False
    rounding: Literal["gptq", "nearest"] = "nearest"
    accuracy_level: Literal[0, 4] = 4

    @property
    def bits(self) -> int:
        return 4 if self.type == "int4" else 8


class Plan(StrictModel):
    format: int
    fingerprint: str
    pruner: PrunerPlan | None = None
    quantizer: QuantizerPlan | None = None  # Applies to the pruned model.
    weights: dict[str, WeightFormat] | None = None  # By node. It excludes the other two.

    @staticmethod
    def of(network: Network, pruner: PrunerPlan | None, quantizer: QuantizerPlan | None) -> Plan:
        version, fingerprint = (3 if pruner.blocks else 2) if pruner else 1, network.fingerprint
        return Plan(format=version, fingerprint=fingerprint, pruner=pruner, quantizer=quantizer)

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True, exclude_none=True)


def short_floats(values: Array) -> Any:
    """The values as Python floats, with just enough digits to round-trip as float32."""
    return np.asarray(values, np.float32).astype(str).astype(np.float64).tolist()


def format_plan(plan: Mapping[str, Any]) -> str:
    """Indented JSON, with each list of numbers on one line."""
    text = json.dumps(plan, indent=2)
    return re.sub(r"\[\n[-+.,\de\s]*\]", lambda found: "".join(found[0].split()), text) + "\n"


def read_plan(given: Document, network: Network) -> Plan:
    content, label = read_document(given, "plan")
    version = content.get("format") if isinstance(content, Mapping) else None
    if isinstance(version, int) and version > FORMAT:
        raise ConfigurationError(
            f"{label} has format {version}, but this kilnc reads up to {FORMAT}. Upgrade kilnc."
        )
    plan = validated(Plan, content, label)
    if plan.fingerprint.lower() != network.fingerprint:
        raise ConfigurationError(
            f"{label} is for another model: its fingerprint is {plan.fingerprint}, and this "
            f"model's is {network.fingerprint}. Give the model that it was made from."
        )
    if bool(plan.pruner or plan.quantizer) == bool(plan.weights):
        raise ConfigurationError(
            f"{label} needs a `quantizer` or a `pruner` section, or else `weights`."
        )
    if plan.quantizer and not plan.pruner:
        check_against(plan.quantizer, network, label)
    return plan


def check_against(plan: QuantizerPlan, network: Network, label: str) -> None:
    if problem := next(_mismatches(plan, network), None):
        raise ConfigurationError(f"{label}: {problem}")


def _mismatches(plan: QuantizerPlan, network: Network) -> Iterator[str]:
    outputs = list(filter(network.is_activation, network.outputs))
    for name, grid in plan.outputs.items():
        if name not in outputs:
            yield unknown("float32 output", name, outputs)
        yield from _grid_mismatches(grid, f"The output {name!r}", None)
    for name, entry in plan.nodes.items():
        if name not in network.nodes:
            yield unknown("node", name, network.nodes)
        layer, inputs = network.layers.get(name), network.nodes[name].input
        channels: dict[str, int | None] = dict.fromkeys(filter(network.is_activation, inputs))
        channels |= {layer.weights: layer.output_channels} if layer else {}
        for tensor, grid in entry.tensors.items():
            if tensor not in channels:
                yield unknown(f"tensor of {name!r}", tensor, channels)
            yield from _grid_mismatches(grid, f"The input {tensor!r} of {name!r}", channels[tensor])
        count = layer.input_channels if layer and layer.activation else 0
        for key, values in ("smoothing", entry.smoothing), ("input_means", entry.input_means):
            if values is not None and (len(values) != count or not values):
                yield f"The {key} of {name!r} has {len(values)} numbers, for {count} channels."


def _grid_mismatches(grid: Grid, subject: str, channels: int | None) -> Iterator[str]:
    """`channels` is the number of a weight's output channels, or None for an activation."""
    if grid.dynamic and channels is not None:
        yield f"{subject} is a weight, so it cannot be dynamic. Give it a scale."
    for key, values in ("scale", grid.scale), ("zero_point", grid.zero_point):
        if isinstance(values, list) and len(values) != channels:
            remedy = f"one number, or {channels}" if channels else "one number, not a list"
            yield f"{subject} has a list of {len(values)} as its {key}. Give {remedy}."
