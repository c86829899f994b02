"""`kilnc.compress`: the steps in order."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Any

import onnx

from kilnc import frontend
from kilnc.compression import budget, plans, quantizer
from kilnc.compression.accuracy import Judge, Metric
from kilnc.compression.choices import Choices
from kilnc.compression.configuration import read_strategies
from kilnc.compression.documents import Document
from kilnc.compression.methods import QUANTIZER
from kilnc.compression.network import Network, compile_model
from kilnc.compression.opsets import LEAST_OPSET, with_recent_opset
from kilnc.compression.plans import Plan, QuantizerPlan
from kilnc.compression.results import Compressed, stored_bytes
from kilnc.compression.samples import Data, Samples, read_samples
from kilnc.compression.writing import write_model
from kilnc.errors import (
    BudgetError,
    ConfigurationError,
    InputError,
    KilnWarning,
    ModelError,
    UnsupportedError,
)
from kilnc.frontend.protos import opset_of
from kilnc.kernels import Progress
from kilnc.report.racing import race, relative_error
from kilnc.runtime import NativeModel
from kilnc.runtime.pool import thread_count

_CHECKED_BATCHES = 8
_ALARMING_ERROR = 0.3
_TIMED_ROUNDS = 5


def compress(
    model: frontend.ModelSource,
    data: Data | None = None,
    config: Document | None = None,
    prune: float | None = None,
    quantize: bool = True,
    distill: bool = False,
    max_drop: float | None = None,
    *,
    metric: Metric | None = None,
    score_data: Data | None = None,
    plan: Document | None = None,
    threads: int | None = None,
    progress: Progress = lambda *_: None,
) -> Compressed:
    """Quantize a model to int8.

    Args:
        model: As for `compile`. It is never changed.
        data: An `.npz` file or a dictionary with an array for each input, samples along the first
            axis; or feeds to iterate over. An array named `labels` holds the right classes.
        config: Strategies, as a YAML or JSON file or as Python data.
        prune: Not available.
        quantize: Must be true.
        distill: Not available.
        max_drop: The most points of accuracy to lose. Sensitive layers are kept in float.
        metric: Given the outputs by name and the labels, a score where 1.0 is a hundred points.
            By default top-1 on the labels, or failing those agreement with the original.
        score_data: What accuracy is measured on. By default, if there is a `max_drop` or a
            `metric`, every second batch of `data`, which then does not calibrate.
        plan: One to apply instead of calibrating. Then no data is needed.
        threads: As for `compile`.

    Raises:
        BudgetError: Nothing short of the original model stays within `max_drop`.
        KilnError: The model, the data, the configuration or the plan is wrong.
    """
    _check_options(data, config, prune or distill, quantize, max_drop, metric, plan)
    source = frontend.read_source(model)
    is_scored = max_drop is not None or metric is not None
    samples, scored = _split(source.proto, data, score_data, is_scored, calibrates=plan is None)
    network = open_network(source, threads, samples or scored)
    run = _Run(network, source, samples or scored, scored, progress)
    choices = Choices(network, read_strategies(config, QUANTIZER))
    judge = Judge(run.original, scored, metric, choices.agreement, progress) if scored else None
    if plan is not None:
        decided = plans.read_plan(plan, network).quantizer
    elif samples is not None and any(choice.encoding for choice in choices.by_use.values()):
        decided = quantizer.decide(choices, samples, progress)
    else:
        raise ModelError(_nothing_to_quantize(network))
    if judge is not None:
        decided = run.score(decided, judge, max_drop)
    result = run.finish(decided, choices.explanation() if plan is None else [])
    if run.shortfall:
        raise BudgetError(run.shortfall, result)
    return result


def explain(model: frontend.ModelSource, config: Document | None = None) -> list[dict[str, str]]:
    """The rule that governs each tensor at each stage. It takes no data."""
    network = open_network(frontend.read_source(model), None, None)
    return Choices(network, read_strategies(config, QUANTIZER)).explanation()


def _check_options(
    data: object,
    config: object,
    trains: object,
    quantize: bool,
    max_drop: object,
    metric: object,
    plan: object,
) -> None:
    if trains:
        raise UnsupportedError("Pruning and distillation are not available. Only int8 is.")
    if not quantize:
        raise ConfigurationError("Without quantization there is nothing to do.")
    if data is None and plan is None:
        raise InputError("Calibration needs data. Give some, or a plan to apply.")
    if config is not None and plan is not None:
        raise ConfigurationError("A plan has everything decided. Give it or a configuration.")
    if max_drop is not None and not (isinstance(max_drop, Real) and math.isfinite(max_drop)):
        raise ConfigurationError(f"The most to drop must be a number of points, not {max_drop!r}.")
    if metric is not None and not callable(metric):
        raise ConfigurationError("The metric must be a function of the outputs and the labels.")


def open_network(source: frontend.Source, threads: int | None, samples: Samples | None) -> Network:
    if frontend.is_quantized(source.proto):
        raise ModelError(f"{source.label} is quantized already. Give the original.")
    count, shapes = thread_count(threads), samples.shapes if samples else None
    network = Network(source, count, shapes)
    if opset_of(source.proto) >= LEAST_OPSET:
        return network
    return Network(with_recent_opset(network), count, shapes, source)


def _nothing_to_quantize(network: Network) -> str:
    if network.layers:
        return "There is nothing to quantize: the strategies skip every tensor."
    return "There is nothing to quantize: no Conv, Gemm or MatMul has constant float32 weights."


def _split(
    proto: onnx.ModelProto,
    data: Data | None,
    score_data: Data | None,
    is_scored: bool,
    calibrates: bool,
) -> tuple[Samples | None, Samples | None]:
    """What calibrates, and what scores. No sample does both."""
    samples, scored = (None if x is None else read_samples(x, proto) for x in (data, score_data))
    if samples and scored:
        shapes = {
            name: own for name, own in samples.shapes.items() if scored.shapes.get(name) == own
        }
        return replace(samples, shapes=shapes), scored
    if scored or not is_scored:
        return samples, scored
    if samples is None or len(samples) < 1 + calibrates:
        raise InputError("Accuracy is measured on data that did not calibrate. Give more batches.")
    return (samples[::2], samples[1::2]) if calibrates else (None, samples)


@dataclass
class _Run:
    network: Network
    source: frontend.Source
    samples: Samples | None
    scored: Samples | None
    progress: Progress
    facts: dict[str, Any] = field(default_factory=dict)
    shortfall: str = ""

    def compiled(self, source: frontend.Source) -> NativeModel:
        assert self.samples is not None
        self.progress("Compiling", 0, 1)
        return compile_model(source, self.samples.shapes, self.network.threads)

    @cached_property
    def original(self) -> NativeModel:
        return self.compiled(self.source)

    def score(self, plan: QuantizerPlan, judge: Judge, max_drop: float | None) -> QuantizerPlan:
        """The plan, less the nodes that the budget keeps in float."""
        assert self.samples is not None
        tried: dict[frozenset[str], float] = {}

        def drop(kept: Sequence[str]) -> float:
            if (key := frozenset(kept)) not in tried:
                proto = write_model(self.network, plan.without(key))
                model = self.compiled(frontend.Source(proto, "The compressed model"))
                tried[key] = round(judge.baseline - judge.points(model), 9)
            return tried[key]

        kept: list[str] | None = []
        if max_drop is not None and not drop([]) <= max_drop:
            errors = budget.sensitivities(self.network, plan, self.samples, self.progress)
            kept = budget.fewest_in_float(list(errors), lambda kept: drop(kept) <= max_drop)
            self.facts["sensitivities"] = errors
        met = kept is not None
        if kept is None:
            best = min(tried, key=lambda key: (tried[key], len(key)))
            kept = [name for name in plan.nodes if name in best]
            self.shortfall = (
                f"The budget of {max_drop:g} points cannot be met. The least drop reached was "
                f"{drop(kept):.2f}, from {judge.baseline:.2f} in {judge.measure}, with "
                f"{len(kept)} of {len(plan.nodes)} nodes kept in float."
            )
        self.facts["kept_in_float"] = kept
        self.facts["accuracy"] = {
            "measure": judge.measure,
            "samples": judge.samples.count,
            "before": judge.baseline,
            "after": judge.baseline - drop(kept),
            "drop": drop(kept),
            "max_drop": max_drop,
            "met": met,
        }
        return plan.without(kept)

    def finish(self, plan: QuantizerPlan, explanation: list[dict[str, str]]) -> Compressed:
        proto = write_model(self.network, plan)
        written = frontend.Source(proto, "The compressed model")
        facts = {
            "quantized_nodes": len(plan.nodes),
            "bytes": {"before": stored_bytes(self.source), "after": stored_bytes(written)},
            **self.facts,
        }
        calls = {}
        if self.samples:
            models = {"before": self.original, "after": self.compiled(written)}
            facts["output_error"] = _check_outputs(models, self.scored or self.samples)
            feeds = self.samples.first.feeds
            calls = {name: lambda one=one: one.run(feeds) for name, one in models.items()}

        def measure() -> dict[str, Any]:
            if not calls:
                return facts
            timed = race(calls, _TIMED_ROUNDS)
            seconds = {name: timed.seconds(name) for name in calls}
            return {**facts, "seconds": seconds, "speedup": timed.speedup("after", over="before")}

        whole = Plan(format=plans.FORMAT, fingerprint=self.network.fingerprint, quantizer=plan)
        return Compressed(
            proto, whole.to_json(), explanation, _source=self.source, _measure=measure
        )


def _check_outputs(models: dict[str, NativeModel], samples: Samples) -> float:
    """The relative error on a few batches, with a warning if it is beyond what int8 should cost."""
    few = samples[:: -(-len(samples) // _CHECKED_BATCHES)]
    runs = (
        {name: list(m.run(batch.feeds).values()) for name, m in models.items()} for batch in few
    )
    error = sum(relative_error(run["after"], run["before"]) for run in runs) / len(few)
    if not error <= _ALARMING_ERROR:
        warnings.warn(
            f"The compressed model's outputs are {error:.0%} off. Track it to see where, or give "
            "it an accuracy budget.",
            KilnWarning,
            stacklevel=4,
        )
    return error
