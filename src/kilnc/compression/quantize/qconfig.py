"""Resolving the quantizer's strategies and defaults into a `QConfig` for each use of a tensor."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

import pydantic

from kilnc.base.dtypes import Array
from kilnc.base.errors import ConfigurationError
from kilnc.base.target import Target
from kilnc.compression.config.configuration import Strategy
from kilnc.compression.config.methods import QUANTIZER, register_method
from kilnc.compression.config.rules import EXIT, Rule, Rules, Use, built_in
from kilnc.compression.graph.network import Network
from kilnc.compression.quantize import ranges, smoothquant  # noqa: F401  (they register methods)
from kilnc.compression.quantize.gains import gainless_layers, needs_7_bits
from kilnc.compression.quantize.observers import ChannelStatistics

_GRID_STAGES = ("calibrate", "quantize")
_AGREEMENT = Use("agreement", "mark", ("score",))

Bits = Annotated[int, pydantic.Field(ge=-1, le=8)]


@dataclass(frozen=True)
class Encoding:
    """What a `quantize` method returns, unless it returns None to keep the tensor in float."""

    bits: int = 8
    symmetric: bool | None = None  # By default weights are symmetric, and activations are not.
    per_channel: bool = True  # For weights.
    dynamic: bool = False
    summable: bool = False  # For symmetric weights: four of their products add up in 16 bits.


@register_method("quantizer", "static", stage="quantize")
def static(
    nbits: Bits = 8, symmetric: bool | None = None, per_channel: bool = True, summable: bool = False
) -> Encoding | None:
    return None if nbits == -1 else Encoding(nbits, symmetric, per_channel, summable=summable)


@register_method("quantizer", "dynamic", stage="quantize")
def dynamic() -> Encoding:
    return Encoding(dynamic=True)


@register_method("quantizer", "mean", stage="correct")
def mean(channels: ChannelStatistics) -> Array:
    """Bias correction makes the layer's output exact at the mean input."""
    return channels.mean


@dataclass(frozen=True)
class QConfig:
    rules: dict[str, Rule]  # By stage.
    encoding: Encoding | None = None  # None keeps the tensor in float.

    def active_rule(self, stage: str) -> Rule | None:
        return None if stage not in self.rules or self.rules[stage].skips else self.rules[stage]


class QConfigMapping:
    def __init__(
        self,
        network: Network,
        strategies: Mapping[str, Strategy],
        targets: Sequence[Target],
        in_float: Collection[str] = (),
    ) -> None:
        """`in_float` are layers that have proved too sensitive."""
        self.network, self._needs_7_bits = network, needs_7_bits(targets)
        self._residuals = dict(_residual_operands(network))
        uses = list(_uses(network, self._residuals))
        self._rules = Rules(QUANTIZER, strategies, [*uses, _AGREEMENT], network.names)
        self._uses = {(use.tensor, use.consumer): use for use in uses}
        ruled = {use.node for use in uses if self._rules.winner(use, *_GRID_STAGES)}
        # The layers that no strategy selects, and that may therefore be left in float.
        self.automatic = [
            x for x, layer in network.layers.items() if layer.activation and x not in ruled
        ]
        self.gainless = [x for x in gainless_layers(network, targets) if x not in ruled]
        self._in_float = {*self.gainless, *in_float}
        self.by_use = {use: qconfig for use in uses if (qconfig := self._resolve(use))}
        agreement = self._rules.winner(_AGREEMENT, "score")
        self.agreement = None if agreement is None or agreement.skips else agreement

    def explanation(self) -> list[dict[str, str]]:
        return [
            use.explanation(stage, rule)
            for use, qconfig in self.by_use.items()
            for stage, rule in qconfig.rules.items()
        ]

    def _resolve(self, use: Use) -> QConfig | None:
        rules = self._rules
        if use.node in self._in_float and use.role != "output":
            skip = Rule("built in: no faster in int8", QUANTIZER.method("skip"))
            return None if use.role == "bias" else QConfig({"quantize": skip})
        if use.role == "bias":
            return QConfig({"correct": rules.winner(use, "correct") or built_in(QUANTIZER, "mean")})
        governing = rules.winner(use, *_GRID_STAGES)
        if governing is None and (use.tensor, use.node) in self._residuals:
            if conv := self._residuals[use.tensor, use.node]:
                return self._shared_with(self._input_of(conv))
            if not self._is_between_integers(use.node):
                return None
        if governing is None and (use.role == "output" or use.role not in use.default_types):
            return None
        if governing and governing.skips:
            return QConfig({"quantize": governing})
        chosen = {}
        if "smooth" in use.stages and (rule := rules.winner(use, "smooth") or self._smoothing(use)):
            chosen["smooth"] = rule
        for stage, default in self._defaults(use).items():
            active = (rule for rule in rules.candidates(use, stage) if not rule.skips)
            chosen[stage] = next(active, None) or default
        if (encoding := _encoding(chosen["quantize"], use)) is None:
            return QConfig({"quantize": chosen["quantize"]})
        if encoding.dynamic:
            del chosen["calibrate"]
        return QConfig(chosen, encoding)

    def _defaults(self, use: Use) -> dict[str, Rule]:
        is_multiplied = use.role == "weight" and self.network.layers[use.node].activation
        bits = {"nbits": 7, "summable": True} if is_multiplied and self._needs_7_bits else {}
        return {
            "calibrate": built_in(QUANTIZER, _default_calibration(use)),
            "quantize": built_in(QUANTIZER, "static", **bits),
        }

    def _input_of(self, layer: str) -> Use:
        return self._uses[self.network.layers[layer].activation, self.network.node_ref(layer)]

    def _is_between_integers(self, add: str) -> bool:
        """Whether a quantized Conv reads or produces each operand of a residual Add."""
        operands = self.network.nodes[add].input
        convs = (self._residuals[x, add] or _producing_conv(self.network, x) for x in operands)
        qconfigs = (self._resolve(self._input_of(conv)) if conv else None for conv in convs)
        return all(qconfig and qconfig.encoding for qconfig in qconfigs)

    def _shared_with(self, other: Use) -> QConfig | None:
        """Reuses the integers that another consumer reads, unless they are smoothed."""
        qconfig = self._resolve(other)
        if qconfig is None or qconfig.active_rule("smooth"):
            return None
        rules = {stage: rule for stage, rule in qconfig.rules.items() if stage in _GRID_STAGES}
        return QConfig(rules, qconfig.encoding)

    def _smoothing(self, use: Use) -> Rule | None:
        """Smoothing is the default, except where a residual Add reads the same integers."""
        is_shared = any(tensor == use.tensor for tensor, _ in self._residuals)
        return None if is_shared else built_in(QUANTIZER, "smooth")


def _uses(network: Network, residuals: Mapping[tuple[str, str], object]) -> Iterator[Use]:
    def as_layer_output(tensor: str) -> tuple[str, ...]:
        return ("output",) if network.producers.get(tensor) in network.layers else ()

    for name, node in network.nodes.items():
        consumer, layer = network.node_ref(name), network.layers.get(name)
        for tensor in filter(network.is_activation, dict.fromkeys(node.input)):
            is_operand = layer is not None and tensor == layer.activation
            stages = ("smooth",) * is_operand + _GRID_STAGES
            is_default = is_operand or (tensor, name) in residuals
            types = ("input",) * is_default + as_layer_output(tensor)
            yield Use(tensor, "input", stages, consumer, network.producer_ref(tensor), types)
        if layer:
            yield Use(layer.weights, "weight", _GRID_STAGES, consumer, None, ("weight", "weights"))
        if layer and layer.activation:
            bias = next(iter(node.input[2:]), "") or f"{name}.bias"
            yield Use(bias, "bias", ("correct",), consumer, None, ("bias", "weights"))
    for tensor in filter(network.is_activation, dict.fromkeys(network.outputs)):
        if producer := network.producer_ref(tensor):
            yield Use(tensor, "output", _GRID_STAGES, EXIT, producer, as_layer_output(tensor))


def _default_calibration(use: Use) -> str:
    """Pooling averages an image's outliers away, but a token's outliers carry its meaning."""
    is_image = use.role == "input" and use.consumer and use.consumer.op_type in ("Conv", "Add")
    return "mse" if is_image else "minmax"


def _encoding(rule: Rule, use: Use) -> Encoding | None:
    if (encoding := rule()) is None:
        return None
    if not isinstance(encoding, Encoding):
        raise rule.must_return("a kilnc.Encoding or None", encoding)
    if not 2 <= encoding.bits <= 8:
        raise rule.must_return("an encoding of 2 to 8 bits (`nbits: -1` is float)", encoding.bits)
    if encoding.dynamic and use.role == "weight":
        raise ConfigurationError(f"{rule.origin}: the weight {use.tensor!r} cannot be dynamic.")
    return encoding


def _residual_operands(network: Network) -> Iterator[tuple[tuple[str, str], str | None]]:
    """The operands of Adds to quantize, as `(tensor, add), conv`: the Conv whose grid to share.

    An operand that a Conv also reads is stored as integers anyway. One that a Conv produces gets
    its own grid, since ONNX Runtime has an integer kernel only for a Conv whose result is integers.
    """
    for name, node in network.nodes.items():
        if node.op_type != "Add" or not all(map(network.is_activation, node.input)):
            continue
        readers = {x: (y for y in network.consumers[x] if _is_conv(network, y)) for x in node.input}
        convs = {x: next(readers[x], None) for x in readers}
        are_all = all(conv or _producing_conv(network, x) for x, conv in convs.items())
        yield from (((tensor, name), conv) for tensor, conv in convs.items() if conv or are_all)


def _is_conv(network: Network, name: str) -> bool:
    return name in network.layers and network.nodes[name].op_type == "Conv"


def _producing_conv(network: Network, tensor: str) -> str | None:
    name = network.producers.get(tensor, "")
    if name and network.nodes[name].op_type == "BatchNormalization":
        name = network.producers.get(network.nodes[name].input[0], "")
    return name if _is_conv(network, name) else None
