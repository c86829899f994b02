"""`Compressed`, which `compress` returns, with its report and its verdict on the budget."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import onnx

from kilnc.base.errors import ArtifactError, BudgetError, KilnWarning
from kilnc.compiler.onnx import SourceModel
from kilnc.compression.evaluate.agreement import Comparison
from kilnc.compression.pipeline import Pipeline
from kilnc.compression.search.greedy import Budget, Trial
from kilnc.compression.storage.onnx_files import save_model, stored_bytes, write_file
from kilnc.compression.storage.plans import Plan, format_plan

# A result beyond any of these gets a warning.
_MAX_ERROR, _MIN_AGREEMENT, _MIN_SPEEDUP = 0.3, 0.97, 1.03


@dataclass(frozen=True, eq=False, repr=False)
class Compressed:
    model: onnx.ModelProto
    plan: dict[str, Any]  # JSON data. `compress(model, plan=...)` applies it again.
    explanation: list[dict[str, str]]  # The rule that governs each tensor, at each stage.
    _source: SourceModel = field(kw_only=True)
    _measure: Callable[[], dict[str, Any]] = field(kw_only=True)

    @cached_property
    def report(self) -> dict[str, Any]:
        """Size, latency and accuracy before and after. Latency is measured on first access."""
        return self._measure()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write standard ONNX. Weights of 2 GB or more go beside it, in `<name>.data`."""
        save_model(self.model, _as_path(path), self._source)

    def save_plan(self, path: str | os.PathLike[str]) -> None:
        write_file(_as_path(path), [format_plan(self.plan).encode()], self._source)


def _as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArtifactError(f"The file to write must be a path, not {type(path).__name__}.")
    return Path(path).expanduser()


def build_result(
    pipeline: Pipeline, proto: onnx.ModelProto, plan: Plan, explanation: list[dict[str, str]]
) -> Compressed:
    report, stages = pipeline.report, list(pipeline.stages.values())
    report["quantized_nodes"] = len(plan.quantizer.nodes if plan.quantizer else plan.weights or ())
    report["bytes"] = {"before": stored_bytes(pipeline.source), "after": stages[-1]["bytes"]}
    report["stages"] = stages
    if comparison := pipeline.comparison:
        report |= _comparison_entries(comparison, pipeline)
        if not (comparison.error <= _MAX_ERROR and comparison.agreement >= _MIN_AGREEMENT):
            advice = "Prune less, distil," if plan.pruner else "Track it,"
            message = (
                f"The compressed model's outputs are {comparison.error:.1%} off, and their "
                f"agreement with the original's is only {comparison.agreement:.1%}. "
                f"{advice} or set `max_drop`."
            )
            warnings.warn(message, KilnWarning, stacklevel=3)
    if scorer := pipeline.scorer:
        report["accuracy"] = {
            "measure": scorer.measure,
            "samples": scorer.samples.count,
            "before": scorer.baseline,
            "after": scorer.baseline - stages[-1]["drop"],
            "drop": stages[-1]["drop"],
        }
        # A trial that was chosen by its cost is scored only as the result.
        for trial in report.get("trials", ()):
            trial.setdefault("accuracy", report["accuracy"]["after"])
    measure = partial(_report_with_latency, pipeline)
    return Compressed(proto, plan.to_json(), explanation, _source=pipeline.source, _measure=measure)


def _comparison_entries(comparison: Comparison, pipeline: Pipeline) -> dict[str, Any]:
    return {
        "output_error": comparison.error,
        "agreement": comparison.agreement,
        "agreement_measure": comparison.measure,
        "worst_sample": {"name": comparison.worst_sample, "error": comparison.worst_error},
        "samples": comparison.samples,
        "available_samples": (pipeline.scored or pipeline.any_samples).count,
        "samples_calibrated": pipeline.scored is None,
    }


def _report_with_latency(pipeline: Pipeline) -> dict[str, Any]:
    if not pipeline.models:
        return pipeline.report
    timings = pipeline.benchmark({"before": pipeline.original, **pipeline.models})
    for stage, row in pipeline.stages.items():
        row["seconds"] = timings.seconds(stage)
    *_, last = pipeline.stages
    seconds = {"before": timings.seconds("before"), "after": timings.seconds(last)}
    speedup, level = timings.speedup(last, "before"), pipeline.models[last].variant["target"]
    if speedup < _MIN_SPEEDUP:
        message = f"The compressed model is no faster on this CPU ({level}): {speedup:.2f}x."
        warnings.warn(message, KilnWarning, stacklevel=4)
    return {**pipeline.report, "seconds": seconds, "speedup": speedup, "timed_on": level}


def enforce_budget(
    budget: Budget, report: dict[str, Any], best: Trial | None, result: Compressed
) -> None:
    """Records in `report` whether the accuracy budget is met, and raises if any budget is not."""
    if not (accuracy := report.get("accuracy")):
        return
    accuracy["max_drop"] = budget.drop
    accuracy["met"] = budget.drop is None or accuracy["drop"] <= budget.drop
    if best and best.usage(budget) > 1:
        cost = f"{best.seconds * 1e3:.3g} ms and {best.size / 1e6:.3g} MB"
        cost += f", and is {best.speedup:.2f} times as fast" * bool(budget.speedup)
        raise BudgetError(f"The budget cannot be met. The nearest model takes {cost}.", result)
    if not accuracy["met"]:
        kept = len(report.get("kept_in_float", ()))
        raise BudgetError(
            f"The budget of {budget.drop:g} points cannot be met. The least drop reached was "
            f"{accuracy['drop']:.2f}, from {accuracy['before']:.2f} in {accuracy['measure']}, with "
            f"{kept} of {kept + report['quantized_nodes']} nodes kept in float.",
            result,
        )
