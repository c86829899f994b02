"""Streaming means and covariances."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from kilnc.base.dtypes import Array
from kilnc.base.errors import InputError
from kilnc.compression.graph.network import IMMODERATE, is_moderate

MAX_FEATURES = 8192  # A larger covariance matrix would take gigabytes.
_SAMPLED_ROWS = 1 << 15
_MIN_FLUSHED_ROWS = 1 << 10  # A product of fewer rows is bound by memory.


def sample_rows(count: int, batches: int, random: np.random.Generator) -> Array:
    """The indices of one batch's share of the sampled rows."""
    return np.sort(random.permutation(count)[: -(-_SAMPLED_ROWS // batches)])


class Moments:
    def __init__(self, tensor: str, features: int, diagonal: bool = False) -> None:
        """Covariances are of the first `features` columns with all, or if `diagonal` variances."""
        self.features, self._tensor, self._diagonal = features, tensor, diagonal
        self._pending: list[tuple[Array, Array]] = []
        self._total = self._squares = 0.0  # Of the rows' weights.
        self._sums: Array = np.zeros(())
        self._products: Array = np.zeros((), np.float32)
        self._origin: Array = np.zeros(())  # Near the mean, so that float32 does not cancel.

    @property
    def count(self) -> float:
        """The number of rows, or of equally weighted ones that would tell as much."""
        return self._total and self._total * (self._total / self._squares)

    def add(self, rows: Array, weights: Array | None = None) -> None:
        if not is_moderate(rows):
            raise InputError(f"The tensor {self._tensor!r} has {IMMODERATE}. Fix the data.")
        weights = np.ones(len(rows), np.float32) if weights is None else weights
        self._pending.append((rows, weights))
        self._total += float(weights.sum())
        self._squares += float(weights @ weights)
        if sum(len(rows) for rows, _ in self._pending) >= _MIN_FLUSHED_ROWS:
            self._flush()

    def _flush(self) -> None:
        if not self._pending:
            return
        (rows, weights), self._pending = map(np.concatenate, zip(*self._pending, strict=True)), []
        self._origin = self._origin if self._origin.ndim else rows.mean(0)
        rows, roots = rows - self._origin, np.sqrt(weights)[:, None]
        rows *= roots
        self._sums = self._sums + (rows * roots).sum(0, np.float64)
        products = np.square(rows).sum(0) if self._diagonal else rows[:, : self.features].T @ rows
        self._products = products + self._products

    @cached_property
    def mean(self) -> Array:
        self._flush()
        return self._origin + self._sums / self._total

    @property
    def covariance(self) -> Array:
        drift = self.mean - self._origin
        excess = drift * drift if self._diagonal else np.outer(drift[: self.features], drift)
        return self._products / self._total - excess  # type: ignore[no-any-return]
