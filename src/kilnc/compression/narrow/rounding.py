"""Finding each block's grid, and each weight's code on it.

With data, the rounding error of each input channel is made up for by the channels not yet rounded,
as in GPTQ (Frantar et al., 2022). The channels with the largest inputs go first.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kilnc.base.dtypes import Array
from kilnc.compression.storage.plans import WeightFormat

_SHRINKS = (
    1.0,
    0.97,
    0.94,
    0.91,
    0.88,
    0.84,
    0.8,
)  # Of a block's range. Outliers are then clipped.
_CHUNK = 1 << 16  # Weights that stay in cache while their grids are tried.
_BATCH = 64  # Channels whose errors go to the later ones in one matrix product.


@dataclass(frozen=True)
class Blocks:
    codes: Array  # [row, block, place]
    scales: Array  # [row, block]
    zeros: Array


def round_rows(
    rows: Array, format: WeightFormat, moments: Array | None = None, damping: float = 0.01
) -> Blocks:
    """`moments` is the mean of the outer products of the inputs that the rows multiply."""
    (count, length), size = rows.shape, format.block_size
    blocks = np.pad(rows, ((0, 0), (0, -length % size))).reshape(count, -1, size)
    importance: Array = np.ones(length, np.float32)
    if moments is not None and (level := np.diag(moments).mean()) > 0:
        moments = moments / level + damping * np.eye(length, dtype=np.float32)
        importance = np.diag(moments)
    else:
        moments = None
    importance = np.pad(importance, (0, -length % size)).reshape(-1, size)
    step = max(_CHUNK // blocks[0].size, 1)
    grids = [_grid(blocks[at : at + step], importance, format) for at in range(0, count, step)]
    scales, zeros = map(np.concatenate, zip(*grids, strict=True))
    scales, top = _in_16_bits(scales), (1 << format.bits) - 1
    codes = _codes(blocks, scales[..., None], zeros[..., None], top).astype(np.uint8)
    if moments is not None:
        codes.reshape(count, -1)[:, :length] = _compensated(rows, scales, zeros, moments, format)
    return Blocks(codes, scales, zeros.astype(np.uint8))


def _codes(values: Array, scales: Array, zeros: Array, top: int) -> Array:
    steps = values / np.where(scales == 0, np.float32(np.inf), scales)
    codes: Array = np.clip(np.rint(steps, out=steps) + zeros, 0, top, out=steps)
    return codes


def _grid(blocks: Array, importance: Array, format: WeightFormat) -> tuple[Array, Array]:
    """The scale and the zero point with the least weighted error, for each block."""
    top, middle = (1 << format.bits) - 1, 1 << format.bits - 1
    low, high = np.minimum(blocks.min(-1), 0), np.maximum(blocks.max(-1), 0)
    tried = []
    for shrink in _SHRINKS if format.bits < 8 else _SHRINKS[:1]:
        if (
            format.symmetric
        ):  # The codes reach further below zero, so the largest weight goes there.
            scales = np.where(high > -low, high, low) / np.float32(-middle / shrink)
            zeros = np.full_like(scales, middle)
        else:
            scales = (high / top - low / top) * shrink
            zeros = _codes(-low * shrink, scales, np.zeros_like(low), top)
        steps = _codes(blocks, scales[..., None], zeros[..., None], top) - zeros[..., None]
        weighted = steps * importance
        along, norm = (np.einsum("rbp,rbp->rb", weighted, x) for x in (blocks, steps))
        scales = along / np.maximum(norm, 1e-30)  # The least-squares scale for those codes.
        tried.append((scales.astype(np.float64) * along, scales, zeros))
    gains, scales, zeros = map(np.stack, zip(*tried, strict=True))
    best = gains.argmax(0)[None]
    return np.take_along_axis(scales, best, 0)[0], np.take_along_axis(zeros, best, 0)[0]


def _in_16_bits(scales: Array) -> Array:
    """Rounded, so that kilnc can keep them in half the space."""
    sizes, limits = np.abs(scales[scales != 0]), np.finfo(np.float16)
    fits = not sizes.size or (sizes.max() <= limits.max and np.median(sizes) >= limits.tiny)
    return scales.astype(np.float16 if fits else np.float32).astype(np.float32)


def _compensated(
    rows: Array, scales: Array, zeros: Array, moments: Array, format: WeightFormat
) -> Array:
    order = np.argsort(-np.diag(moments), kind="stable")
    inverse = np.linalg.inv(moments[np.ix_(order, order)].astype(np.float64))
    # Row i says how an error in channel i is best shared among the later channels.
    shares = np.linalg.cholesky((inverse + inverse.T) / 2).T
    shares = (shares / np.diag(shares)[:, None]).astype(np.float32)
    channels, scales, zeros = (np.ascontiguousarray(x) for x in (rows.T[order], scales.T, zeros.T))
    codes, top = np.empty(channels.shape, np.uint8), (1 << format.bits) - 1
    for start in range(0, len(order), _BATCH):
        end = min(start + _BATCH, len(order))
        errors = np.empty_like(channels[start:end])
        for at in range(start, end):
            values = channels[at] - shares[start:at, at] @ errors[: at - start]
            scale, zero = (x[order[at] // format.block_size] for x in (scales, zeros))
            codes[order[at]] = own = _codes(values, scale, zero, top)
            errors[at - start] = values - (own - zero) * scale
        channels[end:] -= shares[start:end, end:].T @ errors
    return codes.T
