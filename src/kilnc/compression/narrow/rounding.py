"""Finding each block's grid, and each weight's code on it.

With data, the rounding error of each input channel is made up for by the channels not yet rounded,
as in GPTQ (Frantar et al., 2022). The channels with the largest inputs go first. It is computed in
the form of LDLQ (Chee et al., 2023), which gives the same codes and inverts no matrix.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kilnc.base.dtypes import Array
from kilnc.compression.graph.moments import Moments
from kilnc.compression.storage.plans import WeightFormat

# Of a block's range. Outliers are then clipped.
_SHRINKS = (1.0, 0.97, 0.94, 0.91, 0.88, 0.84, 0.8)
_SHRINKAGE = 0.5  # Added to the diagonal, as a share of it, with as many samples as channels.
_CHUNK = 1 << 16  # Weights that stay in cache while their grids are tried.
_BATCH = 64  # Channels that take the earlier ones' errors in one matrix product.


@dataclass(frozen=True)
class Blocks:
    codes: Array  # [row, block, place]
    scales: Array  # [row, block]
    zeros: Array


def round_rows(
    rows: Array, format: WeightFormat, inputs: Moments | None = None, damping: float = 0.01
) -> Blocks:
    """`inputs` describes what the rows multiply."""
    (count, length), size = rows.shape, format.block_size
    blocks = np.pad(rows, ((0, 0), (0, -length % size))).reshape(count, -1, size)
    moments = _hessian(inputs, damping) if inputs and inputs.count else None
    importance = np.ones(length, np.float32) if moments is None else np.diag(moments)
    importance = np.pad(importance.astype(np.float32), (0, -length % size)).reshape(-1, size)
    step = max(_CHUNK // blocks[0].size, 1)
    grids = [_grid(blocks[at : at + step], importance, format) for at in range(0, count, step)]
    scales, zeros = map(np.concatenate, zip(*grids, strict=True))
    scales, top = _in_16_bits(scales), (1 << format.bits) - 1
    codes = _codes(blocks, scales[..., None], zeros[..., None], top).astype(np.uint8)
    if moments is not None:
        codes.reshape(count, -1)[:, :length] = _compensated(rows, scales, zeros, moments, format)
    return Blocks(codes, scales, zeros.astype(np.uint8))


def _hessian(inputs: Moments, damping: float) -> Array | None:
    """The mean outer product, damped. None if the inputs were all zero.

    With few samples for its channels, most of the correlation is chance, and an error that is moved
    by it would grow on other data. So the diagonal then counts for more.
    """
    moments: Array = inputs.covariance + np.outer(inputs.mean, inputs.mean)
    if (level := np.diag(moments).mean()) <= 0:
        return None
    moments /= level
    weight = 1 + _SHRINKAGE * len(moments) / inputs.count
    np.fill_diagonal(moments, np.diag(moments) * weight + damping)
    return moments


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
    # Column i says how much of each earlier channel's error channel i should make up for.
    shares = np.linalg.cholesky(moments[np.ix_(order[::-1], order[::-1])])[::-1, ::-1]
    shares = np.ascontiguousarray(shares / np.diag(shares), np.float32)
    errors, scales, zeros = (np.ascontiguousarray(x) for x in (rows.T[order], scales.T, zeros.T))
    codes, top = np.empty(errors.shape, np.uint8), (1 << format.bits) - 1
    for start in range(0, len(order), _BATCH):
        end = min(start + _BATCH, len(order))
        wanted = errors[start:end] + shares[:start, start:end].T @ errors[:start]
        for at in range(start, end):
            values = wanted[at - start] + shares[start:at, at] @ errors[start:at]
            scale, zero = (x[order[at] // format.block_size] for x in (scales, zeros))
            codes[order[at]] = own = _codes(values, scale, zero, top)
            errors[at] -= (own - zero) * scale  # Until now, it held the weights.
    return codes.T
