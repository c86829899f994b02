"""The `CostModel` protocol, and its default implementation with XGBoost."""

from __future__ import annotations

import gzip
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
from llvmlite import binding as llvm

from kilnc.base.dtypes import Array
from kilnc.tuning.cost_model.features import EXTENDED_FEATURE_NAMES
from kilnc.tuning.extras import require

PRETRAINED = Path(__file__).with_name("pretrained")  # One model for each microarchitecture.

_SETTINGS = {
    "max_depth": 6,
    "eta": 0.1,
    "gamma": 0.001,
    "min_child_weight": 1,
    "colsample_bynode": 0.3,
    "max_bin": 64,
    "base_score": 0,
    "nthread": 1,
    "verbosity": 0,
}
_MIN_PROGRAMS = 8
_RETRAIN_GROWTH = 1.2  # Training is repeated once the trials have grown by this factor.


@runtime_checkable
class CostModel(Protocol):
    """A program is an array with a row of `EXTENDED_FEATURE_NAMES` for each buffer it stores to."""

    def update(self, features: Sequence[Array], throughputs: Array, task_ids: Array) -> None:
        """Gets all trials so far. A throughput is 1 for a task's fastest, and 0 for a failure."""

    def predict(self, features: Sequence[Array]) -> Array:
        """A score for each program of one task. The higher, the faster."""


class BoostedTrees:
    """Scores each row of features, and sums a program's scores.

    Trees trained on this machine's trials correct a prior: the pretrained model of this CPU's
    microarchitecture, or if there is none, the mean of all pretrained models.
    """

    def __init__(self, pretrained: bool = True, rounds: int = 30, seed: int = 0) -> None:
        self._xgboost, self._rounds, self._seed = require("xgboost", "tune"), rounds, seed
        self._priors = [self._read(path) for path in _pretrained_paths()] if pretrained else []
        self._learned: list[Any] = []  # At most one booster.
        self._programs = 0

    def _read(self, path: Path) -> Any:
        # XGBoost 3.1 writes the base score as a list, which earlier releases misread as 0.5.
        content = bytearray(gzip.decompress(path.read_bytes()).replace(b'"[0E0]"', b'"0E0"'))
        return self._xgboost.Booster({"nthread": 1}, model_file=content)

    def predict(self, features: Sequence[Array]) -> Array:
        rows, programs = _stacked(features)
        scores = _mean_scores(self._priors, rows) + _mean_scores(self._learned, rows)
        return np.bincount(programs, scores, len(features))

    def update(self, features: Sequence[Array], throughputs: Array, task_ids: Array) -> None:
        if len(features) < max(_MIN_PROGRAMS, self._programs * _RETRAIN_GROWTH):
            return
        self._programs, (rows, programs) = len(features), _stacked(features)
        prior = np.bincount(programs, _mean_scores(self._priors, rows), len(features))
        tasks, sizes = np.unique(task_ids, return_inverse=True)[1], np.bincount(programs)[programs]

        def objective(scores: Array, _: Any) -> tuple[Array, Array]:
            """Gradient and Hessian of y (score - y)**2 / 2, in which fast programs count most.

            Only the order within a task matters, so each task's mean error is subtracted.
            """
            errors = prior + np.bincount(programs, scores, len(features)) - throughputs
            totals = np.maximum(np.bincount(tasks, throughputs), 1e-9)
            errors -= (np.bincount(tasks, throughputs * errors) / totals)[tasks]
            return (throughputs * errors)[programs], throughputs[programs] * sizes

        table = self._xgboost.QuantileDMatrix(rows, max_bin=_SETTINGS["max_bin"], nthread=1)
        settings = {**_SETTINGS, "seed": self._seed}
        self._learned = [self._xgboost.train(settings, table, self._rounds, obj=objective)]

    def save_as_pretrained(self) -> None:
        assert self._learned and not self._priors
        _host_path().write_bytes(gzip.compress(self._learned[0].save_raw("json"), mtime=0))


def _host_path() -> Path:
    return PRETRAINED / f"{llvm.get_host_cpu_name()}.json.gz"


def _pretrained_paths() -> list[Path]:
    return [path] if (path := _host_path()).exists() else sorted(PRETRAINED.glob("*.json.gz"))


def _mean_scores(boosters: list[Any], rows: Array) -> Array:
    total = sum((booster.inplace_predict(rows) for booster in boosters), np.zeros(len(rows)))
    return np.asarray(total / max(len(boosters), 1))


def _stacked(features: Sequence[Array]) -> tuple[Array, Array]:
    """The rows of all programs, and the index of the program that each row belongs to."""
    rows = np.concatenate([np.empty((0, len(EXTENDED_FEATURE_NAMES)), np.float32), *features])
    return rows, np.repeat(np.arange(len(features)), [len(x) for x in features])
