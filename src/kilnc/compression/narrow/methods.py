"""The strategies of the stage `narrow`, and the plan that they give."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

from kilnc.base.errors import ConfigurationError, ModelError
from kilnc.compression.config.configuration import Strategy
from kilnc.compression.config.methods import QUANTIZER, register_method
from kilnc.compression.config.rules import Rule, Rules, Use, built_in
from kilnc.compression.graph.network import Network
from kilnc.compression.storage.plans import BlockSize, WeightFormat

TYPES = ("int4", "int8", "float16")
Rounding = Literal["gptq", "nearest"]


@register_method("quantizer", "int4", stage="narrow")
def int4(
    block_size: BlockSize = 32,
    symmetric: bool = False,
    rounding: Rounding = "gptq",
    accuracy_level: Literal[0, 4] = 4,
) -> WeightFormat:
    """`gptq` needs data, and without any is `nearest`. Level 4 rounds activations to 8 bits."""
    options = {"block_size": block_size, "symmetric": symmetric, "rounding": rounding}
    return WeightFormat.model_validate(
        {"type": "int4", "accuracy_level": accuracy_level, **options}
    )


@register_method("quantizer", "int8", stage="narrow")
def int8(
    block_size: BlockSize = 32,
    symmetric: bool = True,
    rounding: Rounding = "nearest",
    accuracy_level: Literal[0, 4] = 4,
) -> WeightFormat:
    return int4(block_size, symmetric, rounding, accuracy_level).model_copy(update={"type": "int8"})


@register_method("quantizer", "float16", stage="narrow")
def float16() -> WeightFormat:
    return WeightFormat(type="float16")


def names_a_method(strategies: Mapping[str, Strategy]) -> bool:
    """Whether some strategy is for the stage `narrow`."""
    names = (str(name) for strategy in strategies.values() for name in strategy.method_names)
    return any(QUANTIZER.knows(x) and QUANTIZER.method(x).stages == ("narrow",) for x in names)


class WeightRules:
    """The rule for each layer's weights. `default` is the method for those that none selects."""

    def __init__(
        self, network: Network, strategies: Mapping[str, Strategy], default: str | None
    ) -> None:
        if default not in (None, *TYPES):
            raise ConfigurationError(
                f"`weights` must be one of {', '.join(TYPES)}, not {default!r}."
            )
        uses = {
            name: Use(
                x.weights,
                "weight",
                ("narrow",),
                network.node_ref(name),
                None,
                ("weight", "weights"),
            )
            for name, x in network.layers.items()
        }
        rules = Rules(QUANTIZER, strategies, list(uses.values()), network.names)
        self._network, self._rules = network, dict[str, tuple[Use, Rule]]()
        for name, use in uses.items():
            fallback = default and (default if has_blocks(network, name) else "float16")
            if rule := rules.winner(use, "narrow") or (fallback and built_in(QUANTIZER, fallback)):
                self._rules[name] = use, rule

    def explanation(self) -> list[dict[str, str]]:
        return [use.explanation("narrow", rule) for use, rule in self._rules.values()]

    def plan(self, has_data: bool) -> dict[str, WeightFormat]:
        plan = {}
        for name, (_, rule) in self._rules.items():
            if rule.skips or (chosen := rule()) is None:
                continue
            if not isinstance(chosen, WeightFormat):
                raise rule.must_return("the result of int4, int8 or float16, or None", chosen)
            is_blind = chosen.rounding == "gptq" and not has_data
            plan[name] = chosen.model_copy(update={"rounding": "nearest"}) if is_blind else chosen
        if not plan:
            no_layers = "no Conv, Gemm, MatMul or Gather has constant float32 weights"
            reason = "the strategies skip every layer" if self._network.layers else no_layers
            raise ModelError(f"There is nothing to narrow: {reason}.")
        return plan


def has_blocks(network: Network, name: str) -> bool:
    """Whether ONNX Runtime has an operator for this layer with weights in blocks."""
    layer = network.layers[name]
    return network.nodes[name].op_type != "Conv" and layer.channel_axis == -1
