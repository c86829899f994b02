"""The distiller's options and loss functions, and the tensors that each loss compares."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Annotated, Any, Literal

import pydantic

from kilnc.base.errors import ModelError
from kilnc.compression.config.configuration import Strategy
from kilnc.compression.config.documents import StrictModel
from kilnc.compression.config.methods import DISTILLER, register_method
from kilnc.compression.config.rules import Rule, Rules, Use, built_in
from kilnc.compression.graph.network import Network

_STAGES = ("distill",)
_LOSS = Use("loss", "mark", _STAGES)


class Options(StrictModel):
    optimizer: Literal["adam", "sgd"] = "adam"
    learning_rate: pydantic.PositiveFloat | None = None  # The default depends on the tensor.
    weight_decay: pydantic.NonNegativeFloat = 0
    epochs: pydantic.PositiveInt | None = None
    max_seconds: pydantic.PositiveFloat = 540
    batch_size: pydantic.PositiveInt = 16
    mixing: Annotated[float, pydantic.Field(ge=0, le=1)] = 0.6  # The strength of mixup.
    save_step: pydantic.PositiveInt = 50
    quantized: bool = False  # Whether a pruned student is trained again once it is quantized.


@register_method("distiller", "loss_lp_norm")
def lp_norm(student: Any, teacher: Any, power: Annotated[float, pydantic.Field(ge=1)] = 2) -> Any:
    return (student - teacher).abs().pow(power).mean()


@register_method("distiller", "loss_kl_divergence")
def kl_divergence(
    student: Any, teacher: Any, temperature: pydantic.PositiveFloat = 5, axis: int = -1
) -> Any:
    log_q, log_p = ((x / temperature).log_softmax(axis) for x in (student, teacher))
    return (log_p.exp() * (log_p - log_q)).sum(axis).mean() * temperature**2


class Losses:
    def __init__(self, teacher: Network, strategies: Mapping[str, Strategy]) -> None:
        default = built_in(DISTILLER, "loss_lp_norm")
        self._uses = [
            Use(x, "output", _STAGES, None, teacher.producer_ref(x), _default_types(teacher, x))
            for x in teacher.producers
            if teacher.is_activation(x) and x not in teacher.outputs
        ]
        rules = Rules(DISTILLER, strategies, [_LOSS, *self._uses], teacher.names)
        self._final = rules.winner(_LOSS, *_STAGES) or default
        self.outputs = dict.fromkeys(filter(teacher.is_activation, teacher.outputs), self._final)
        if not self.outputs:
            raise ModelError("Distillation needs a float32 output, and this model has none.")
        if self._final.skips:
            raise ModelError(f"{self._final.origin}: the mark 'loss' cannot be skipped.")
        self.inner: dict[str, Rule] = {}
        for use in self._uses:
            rule = rules.winner(use, *_STAGES) or (default if use.default_types else None)
            if rule and not rule.skips:
                self.inner[use.tensor] = rule

    def restrict(self, tensors: Container[str]) -> None:
        self.inner = {name: rule for name, rule in self.inner.items() if name in tensors}

    def explanation(self) -> list[dict[str, str]]:
        rules = [(_LOSS, self._final), *((use, self.inner.get(use.tensor)) for use in self._uses)]
        return [use.explanation(*_STAGES, rule) for use, rule in rules if rule]


def _default_types(network: Network, tensor: str) -> tuple[str, ...]:
    """By default only residual streams are compared, and the features before a final pool."""
    consumers = [x for x in network.consumers[tensor] if network.nodes[x].op_type != "Shape"]
    is_stream = len(consumers) > 1 and bool(network.layers.keys() & consumers)
    is_pooled = [network.nodes[x].op_type for x in consumers] in (
        ["GlobalAveragePool"],
        ["ReduceMean"],
    )
    return ("output",) if is_stream or is_pooled else ()
