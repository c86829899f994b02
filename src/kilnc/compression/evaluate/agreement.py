"""How a compressed model's outputs compare with the original's, over many samples."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kilnc.base.dtypes import Array
from kilnc.base.errors import ConfigurationError
from kilnc.base.progress import Progress
from kilnc.compression.config.methods import QUANTIZER, register_method
from kilnc.compression.config.rules import Rule, built_in
from kilnc.compression.data.samples import Arrays, Batch, Samples, Spool
from kilnc.measure.accuracy import largest_ratio, relative_error, squared_norms
from kilnc.runtime import Model

# A comparison takes all the data, up to so many batches and output elements.
_MIN_BATCHES, _MAX_BATCHES, _MAX_ELEMENTS = 8, 1024, 1 << 28


@register_method("quantizer", "top1", stage="score")
def top1(output: Array, original: Array) -> float:
    """How often the two have the same argmax along the last axis."""
    return float(np.mean(np.atleast_1d(output).argmax(-1) == np.atleast_1d(original).argmax(-1)))


@register_method("quantizer", "similarity", stage="score")
def similarity(output: Array, original: Array) -> float:
    """The cosine similarity if the two have equal norms, and less if they do not."""
    x, y = (np.asarray(array, np.float64) for array in (output, original))
    size = np.square(x).sum() + np.square(y).sum()
    return float(1 - np.square(x - y).sum() / size) if size else 1.0


def default_agreement(outputs: Arrays) -> Rule:
    """`top1` if the first output has class scores, for each sample or each of its positions."""
    name, values = next(iter(outputs.items()))
    has_classes = values.ndim >= 2 and values.shape[-1] > 1
    if values.ndim == 2:
        has_classes &= not re.search("embed|feature|hidden|pool", name.lower())
    elif has_classes and "logit" not in name.lower():
        has_classes = bool((values >= 0).all()) and np.allclose(values.sum(-1), 1, 0, 1e-3)
    return built_in(QUANTIZER, "top1" if has_classes else "similarity")


def agreement_of(rule: Rule, new: Arrays, old: Arrays) -> float:
    """`top1` scores the first output. Any other method scores all, and the worst counts."""
    names = list(new)[:1] if rule.method.name == "top1" else list(new)
    return min(
        as_score(rule(new[x], old[x]), str(rule)) if new[x].shape == old[x].shape else 0.0
        for x in names
    )


def as_score(given: Any, subject: str) -> float:
    """NaN is what a ruined model scores, so it counts as the worst."""
    try:
        return -math.inf if math.isnan(given) else float(given)
    except TypeError:
        raise ConfigurationError(f"{subject} must return one number, not {given!r}.") from None


@dataclass(frozen=True)
class Comparison:
    samples: int
    error: float  # Relative, with all the samples' outputs taken as one array.
    agreement: float  # From 0 to 1.
    measure: str  # Of agreement.
    worst_sample: str
    worst_error: float


class Reference:
    """A model's outputs on as many of the samples as can be afforded, to compare others with."""

    def __init__(
        self, model: Model, samples: Samples, rule: Rule | None, progress: Progress
    ) -> None:
        first = model.run(samples.first.feeds)
        affordable = _MAX_ELEMENTS // max(sum(array.size for array in first.values()), 1)
        self._samples = samples.at_most(min(max(affordable, _MIN_BATCHES), _MAX_BATCHES))
        self._rule, self._progress = rule or default_agreement(first), progress
        batches = self._samples.with_progress(progress, "Comparing")
        self._outputs = Spool(model.run(batch.feeds) for batch in batches)

    def compare(self, model: Model) -> Comparison:
        squares, count, agreeing, worst = np.zeros((len(self._outputs[0]), 2)), 0, 0.0, (-1.0, "")
        batches = self._samples.with_progress(self._progress, "Comparing")
        for batch, old in zip(batches, self._outputs, strict=True):
            new = model.run(batch.feeds)
            squares += [squared_norms(new[name], old[name]) for name in old]
            count += batch.size
            agreeing += agreement_of(self._rule, new, old) * batch.size
            worst = max(worst, *_errors_by_sample(batch, new, old))
        error, agreement = largest_ratio(squares), max(0.0, agreeing / (count or 1))
        return Comparison(count, error, agreement, str(self._rule), worst[1], worst[0])


def _errors_by_sample(batch: Batch, new: Arrays, old: Arrays) -> Iterator[tuple[float, str]]:
    """Or the whole batch's, if the outputs have no row for each sample."""
    has_rows = all(x.shape[:1] == (len(batch.names),) for x in (*new.values(), *old.values()))
    for row, name in enumerate(batch.names) if has_rows else [(..., batch.place)]:
        yield relative_error([new[x][row] for x in old], [old[x][row] for x in old]), name
