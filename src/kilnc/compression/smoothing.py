"""Moving outliers out of an activation and into the weights, where each output has its own scale.

    x @ w  =  (x / s) @ (s * w)

Transformers have a few channels that are many times larger than the rest. One scale for the whole
activation would leave the others hardly any integers.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated

import numpy as np
import pydantic

from kilnc.compression.methods import register_method
from kilnc.compression.statistics import Channels
from kilnc.dtypes import Array

_ALPHAS = (0.2, 0.35, 0.5, 0.65, 0.8)
_LEAST_SHARE = 1e-2  # Of the typical reach. A channel that was silent in calibration may wake up.


@register_method("quantizer", "smooth", stage="smooth")
def smooth(
    channels: Channels,
    weights: Array,
    alpha: Annotated[float, pydantic.Field(ge=0, le=1)] | None = None,
) -> Array:
    """`s` for each channel. `weights` is `[channels, outputs]`, of all layers that read it.

    `alpha` is how much of the outliers moves. By default it is what leaves the least noise.
    """
    magnitudes = np.abs(weights)
    theirs, ours = map(_floored, (np.maximum(channels.high, -channels.low), magnitudes.max(1)))

    def options() -> Iterator[Array]:
        if alpha is None:
            yield np.ones(len(weights))
        for share in _ALPHAS if alpha is None else [alpha]:
            factors = theirs**share / ours ** (1 - share)
            yield factors / np.median(factors)

    powers = np.einsum("ij,ij->i", weights, weights)

    def noise(factors: Array) -> float:
        """What rounding both operands adds to the variance of the outputs, up to a constant."""
        step = ((channels.high / factors).max() - (channels.low / factors).min()) / 255
        steps = (magnitudes * factors[:, None].astype(np.float32)).max(0) / 127
        from_weights = np.square(steps).sum() * (channels.mean_square / factors**2).sum()
        return float(step**2 * (powers * factors**2).sum() + from_weights)

    return min(options(), key=noise)


def _floored(reaches: Array) -> Array:
    return np.maximum(
        reaches, _LEAST_SHARE * np.median(reaches[reaches > 0]) if reaches.any() else 1
    )
