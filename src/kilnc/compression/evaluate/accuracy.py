"""Accuracy in points: by the user's metric, on labels, or as agreement with the original."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from kilnc.base.dtypes import Array
from kilnc.base.errors import InputError
from kilnc.base.progress import Progress
from kilnc.compression.config.rules import Rule
from kilnc.compression.data.samples import LABELS, Arrays, Batch, Samples, Spool
from kilnc.compression.evaluate.agreement import agreement_of, as_score, default_agreement
from kilnc.runtime import Model

Metric: TypeAlias = Callable[[dict[str, Any], Any], float]


class Scorer:
    def __init__(
        self,
        original: Model,
        samples: Samples,
        metric: Metric | None,
        agreement: Rule | None,
        progress: Progress,
    ) -> None:
        self.samples, self._metric, self._progress = samples, metric, progress
        self._agreement: Rule | None = None
        if metric is None and samples.first.labels is None:
            self._originals = Spool(outputs for _, outputs in self._run(original))
            self._agreement = agreement or default_agreement(self._originals[0])
        self.baseline = self.points(original)

    @property
    def measure(self) -> str:
        if self._agreement:
            return f"agreement with the original ({self._agreement})"
        return "the given metric" if self._metric else "top-1 on the labels"

    def points(self, model: Model) -> float:
        if self._metric:
            return 100 * self._by_metric(model, self._metric)
        if (rule := self._agreement) is None:
            pairs = (_top1_accuracy(batch, outputs) for batch, outputs in self._run(model))
        else:
            both = zip(self._run(model), self._originals, strict=True)
            pairs = ((agreement_of(rule, new, old), batch.size) for (batch, new), old in both)
        total = weight = 0.0
        for share, count in pairs:
            total, weight = total + share * count, weight + count
        return 100 * total / max(weight, 1)

    def drop(self, model: Model) -> float:
        return round(self.baseline - self.points(model), 9)

    def _run(self, model: Model) -> Iterator[tuple[Batch, Arrays]]:
        for batch in self.samples.with_progress(self._progress, "Scoring"):
            yield batch, model.run(batch.feeds)

    def _by_metric(self, model: Model, metric: Metric) -> float:
        """The metric sees all samples at once, which a correlation needs."""
        runs = [(batch.labels, outputs) for batch, outputs in self._run(model)]
        outputs = {name: _joined([run[name] for _, run in runs]) for name in runs[0][1]}
        labels = [labels for labels, _ in runs if labels is not None]
        return as_score(metric(outputs, _joined(labels) if labels else None), "The metric")


def _joined(parts: Sequence[Array]) -> Array | list[Array]:
    if len({part.shape[1:] for part in parts}) > 1:
        return list(parts)
    return np.concatenate([np.atleast_1d(part) for part in parts])


def _top1_accuracy(batch: Batch, outputs: Arrays) -> tuple[float, int]:
    """The top-1 accuracy of the first output on one batch, and the number of labels.

    Negative labels are left out, as those of padding tokens usually are.
    """
    labels, scores = batch.labels, np.atleast_1d(next(iter(outputs.values())))
    assert labels is not None
    classes = scores.shape[-1]
    integral = labels.dtype.kind in "iub" or (labels.dtype.kind == "f" and not (labels % 1).any())
    fits = classes > 1 and labels.size * classes == scores.size
    if not (integral and fits and labels.max() < classes):
        raise InputError(
            f"The {LABELS} must be class indices into the last axis of the first output, whose "
            f"shape is {scores.shape}. They are {labels.dtype}{list(labels.shape)}"
            + (f", up to {labels.max()}" if integral else "")
            + ". Give a metric, or leave the labels out."
        )
    counted = labels.ravel() >= 0
    hits = scores.argmax(-1).ravel()[counted] == labels.ravel()[counted]
    return float(hits.mean()) if hits.size else 0.0, hits.size
