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

# A grid's span, over its block's range. A shorter one clips outliers, and a longer one may happen
# to fall nearer the weights.
_SPANS = (1.0, 1.06, 1.03, 0.97, 0.94, 0.91, 0.88, 0.84)
_SHRINKAGE = 3  # Added to the diagonal, as a share of it, with as many samples as channels.
_CHUNK = 1 << 16  # Weights that stay in cache while their grids are tried.
_BATCH = 64  # Channels that take the earlier ones' errors in one matrix product.


@dataclass(frozen=True)
class Blocks:
    codes: Array  # [row, block, place]
    scales: Array  # [row, block]
    zeros: Array


@dataclass(frozen=True)
class Compensation:
    """What rounding needs to know of a product's input."""

    importance: Array  # Of each channel.
    order: Array  # The channels, as they are rounded.
    shares: Array  # [i, j] is how much of the i-th's error the j-th should make up for.

    @staticmethod
    def of(inputs: Moments, damping: float) -> Compensation | None:
        """None if there were no inputs but zeros.

        With few samples for its channels, most of the correlation is chance, and an error that is
        moved by it would grow on other data. So the diagonal then counts for more.
        """
        if not inputs.count:
            return None
        hessian = inputs.covariance + np.outer(inputs.mean, inputs.mean)
        if (level := np.diag(hessian).mean()) <= 0:
            return None
        hessian = (hessian / level).astype(np.float32)
        importance = np.diag(hessian) * (1 + _SHRINKAGE * len(hessian) / inputs.count) + damping
        np.fill_diagonal(hessian, importance)
        order = np.argsort(-importance, kind="stable")
        factor = np.linalg.cholesky(hessian[np.ix_(order[::-1], order[::-1])])[::-1, ::-1]
        return Compensation(importance, order, np.ascontiguousarray(factor / np.diag(factor)))


def round_rows(
    rows: Array, format: WeightFormat, compensation: Compensation | None = None
) -> Blocks:
    (count, length), size = rows.shape, format.block_size
    blocks = np.pad(rows, ((0, 0), (0, -length % size))).reshape(count, -1, size)
    importance = compensation.importance if compensation else np.ones(length, np.float32)
    importance = np.pad(importance, (0, -length % size)).reshape(-1, size)
    step = max(_CHUNK // blocks[0].size, 1)
    grids = [_grid(blocks[at : at + step], importance, format) for at in range(0, count, step)]
    scales, zeros = map(np.concatenate, zip(*grids, strict=True))
    scales, top = _in_16_bits(scales), (1 << format.bits) - 1
    if compensation:
        codes = np.broadcast_to(zeros[..., None], blocks.shape).astype(np.uint8, order="C")
        codes.reshape(count, -1)[:, :length] = _compensated(
            rows, scales, zeros, compensation, format
        )
    else:
        codes = _codes(blocks, scales[..., None], zeros[..., None], top).astype(np.uint8)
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
    for span in _SPANS if format.bits < 8 else _SPANS[:1]:
        if format.symmetric:
            # The codes reach further below zero, so the largest weight goes there.
            scales = np.where(high > -low, high, low) / np.float32(-middle / span)
            zeros = np.full_like(scales, middle)
        else:
            scales = (high / top - low / top) * span
            bottom = high / 2 + low / 2 - scales * (top / 2)  # The grid is centred on the range.
            zeros = _codes(-bottom, scales, np.zeros_like(low), top)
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
    rows: Array, scales: Array, zeros: Array, compensation: Compensation, format: WeightFormat
) -> Array:
    order, shares = compensation.order, compensation.shares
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
