"""Choosing the next token from a model's logits."""

from __future__ import annotations

from numbers import Integral, Real

import numpy as np

from kilnc.base.dtypes import Array
from kilnc.base.errors import InputError, ModelError


def whole_number(name: str, value: object, least: int) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"`{name}` must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def _is_number(value: object) -> bool:
    return isinstance(value, Real)


class Sampler:
    """At a temperature of 0, it takes the likeliest token. `top_k` applies before `top_p`."""

    def __init__(
        self, temperature: float, top_k: int | None, top_p: float | None, seed: int | None
    ) -> None:
        if not (_is_number(temperature) and 0 <= temperature < np.inf):
            raise InputError(f"`temperature` must be a number, 0 or more, not {temperature!r}.")
        if top_p is not None and not (_is_number(top_p) and 0 < top_p <= 1):
            raise InputError(f"`top_p` must be above 0 and at most 1, not {top_p!r}.")
        self._temperature, self._top_p = temperature, top_p
        self._top_k = None if top_k is None else whole_number("top_k", top_k, 1)
        seed = None if seed is None else whole_number("seed", seed, 0)
        self._random = np.random.default_rng(seed) if temperature else None

    def __call__(self, logits: Array) -> int:
        best = int(logits.argmax())  # Or the first NaN.
        if not np.isfinite(logits[best]):
            raise ModelError(
                f"The model's largest logit is {logits[best]}. Its weights may be damaged."
            )
        if self._random is None:
            return best
        tokens = np.arange(len(logits))
        if self._top_k is not None and self._top_k < len(logits):
            tokens = np.sort(np.argpartition(logits, -self._top_k)[-self._top_k :])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - logits[best]) / self._temperature)
        if self._top_p is not None:
            order = np.argsort(-weights)
            kept = order[
                : np.searchsorted(weights[order].cumsum(), self._top_p * weights.sum()) + 1
            ]
            tokens, weights = tokens[kept], weights[kept]
        return int(self._random.choice(tokens, p=weights / weights.sum()))
