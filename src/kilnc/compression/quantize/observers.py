"""Observers: running statistics of a tensor during calibration, in constant memory."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kilnc.base.dtypes import Array

_BINS = 1 << 16


@dataclass(frozen=True)
class Distribution:
    """The values of an activation, or of one channel of a weight, and how often each occurs."""

    values: Array  # Ascending, from the exact minimum to the exact maximum.
    counts: Array
    steps: int  # The number of steps in the quantization grid.
    symmetric: bool  # Whether the range will be widened to be symmetric about zero.

    @property
    def low(self) -> float:
        return float(self.values[0])

    @property
    def high(self) -> float:
        return float(self.values[-1])


class Histogram:
    """A value's bin is its upper 16 bits, so no pass is needed to find the range beforehand.

    A bin's relative width is under 1%, at any magnitude and however far out the outliers are.
    """

    def __init__(self) -> None:
        self._counts = np.zeros(_BINS, np.int64)
        self._low, self._high = np.inf, -np.inf

    def add(self, values: Array) -> None:
        if values.size:
            self._counts += np.bincount(values.ravel().view(np.uint32) >> 16, minlength=_BINS)
            self.widen(values)

    def widen(self, values: Array) -> None:
        """Extends the range to cover `values`, without counting them."""
        self._low, self._high = min(self._low, values.min()), max(self._high, values.max())

    def distribution(self, steps: int, symmetric: bool) -> Distribution:
        (bins,) = self._counts.nonzero()
        if not bins.size:
            return Distribution(np.zeros(1), np.ones(1), steps, symmetric)
        bits = (bins << 16 | np.where(bins & 0x7FFF, 0x8000, 0)).astype(np.uint32)
        middles = bits.view(np.float32).astype(np.float64)
        order = middles.argsort()
        values, counts = middles[order], self._counts[bins[order]].astype(np.float64)
        ends = np.concatenate([[self._low], values.clip(self._low, self._high), [self._high]])
        return Distribution(ends, np.pad(counts, 1), steps, symmetric)


class ChannelStatistics:
    """For each channel of an activation: its extremes, zero included, and its first two moments."""

    def __init__(self, count: int) -> None:
        self.low, self.high, self._sums, self._squares = np.zeros((4, count))
        self.reach_in_half = np.zeros(count)  # The greatest magnitude in half of the batches.
        self.rows = self._batches = 0

    def add(self, values: Array) -> None:
        """`values` has its channels last."""
        rows = values.reshape(-1, len(self.low))
        low, high = rows.min(0, initial=0), rows.max(0, initial=0)
        self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
        if self._batches.bit_count() % 2 == 0:  # No period, in case the data has one.
            self.reach_in_half = np.maximum(self.reach_in_half, np.maximum(high, -low))
        self._batches += 1
        self._sums += rows.sum(0)
        self._squares += np.einsum("ij,ij->j", rows, rows)
        self.rows += len(rows)

    @property
    def mean(self) -> Array:
        return self._sums / max(self.rows, 1)

    @property
    def mean_square(self) -> Array:
        return self._squares / max(self.rows, 1)
