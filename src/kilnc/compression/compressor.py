"""`compress` and `explain`: checking the arguments, and running the stages in order."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Literal

import onnx

from kilnc.base import dtypes
from kilnc.base.errors import ConfigurationError, InputError, KilnWarning, ModelError
from kilnc.base.progress import Progress
from kilnc.base.target import Target, find_targets
from kilnc.compiler.onnx import ModelSource, SourceModel, is_quantized, read_source
from kilnc.compiler.onnx.protos import opset_of
from kilnc.compiler.onnx.state import restore_eviction, without_eviction
from kilnc.compression.config.configuration import Configuration
from kilnc.compression.config.documents import Document
from kilnc.compression.config.methods import DISTILLER, PRUNER, QUANTIZER
from kilnc.compression.data.batching import stacked, unpadded
from kilnc.compression.data.files import MAX_SAMPLES, FileOptions, needs_processor
from kilnc.compression.data.processors import ProcessorSource
from kilnc.compression.data.reader import Data, read_samples
from kilnc.compression.data.samples import Samples
from kilnc.compression.data.signature import Signature
from kilnc.compression.distill.distiller import Distiller
from kilnc.compression.distill.losses import Losses
from kilnc.compression.evaluate.accuracy import Metric, Scorer
from kilnc.compression.graph.network import Network
from kilnc.compression.graph.opsets import MIN_OPSET, upgrade_opset
from kilnc.compression.narrow.methods import WeightRules, names_a_method
from kilnc.compression.pipeline import Pipeline, as_source
from kilnc.compression.prune.pruner import Pruner
from kilnc.compression.quantize.qconfig import QConfigMapping
from kilnc.compression.quantize.qdq import quantize_model
from kilnc.compression.result import Compressed, build_result, enforce_budget
from kilnc.compression.search.greedy import Budget, Trial
from kilnc.compression.search.mixed_precision import choose_float_nodes, sensitive_nodes
from kilnc.compression.search.trials import best_trial, float_nodes
from kilnc.compression.storage.checkpoints import Checkpoints
from kilnc.compression.storage.plans import FORMAT, Plan, QuantizerPlan, check_against, read_plan
from kilnc.runtime.native.thread_pool import thread_count


def compress(
    model: ModelSource,
    data: Data | None = None,
    config: Document | None = None,
    prune: float | Literal["auto"] | None = None,
    quantize: bool = True,
    distill: bool = False,
    max_drop: float | None = None,
    *,
    weights: str | None = None,
    blocks: float | None = None,
    target: str | Sequence[str] = "host",
    processor: ProcessorSource | None = None,
    column: str | Sequence[str] | None = None,
    label_column: str | None = None,
    max_samples: int = MAX_SAMPLES,
    max_latency: float | None = None,
    max_size: float | None = None,
    min_speedup: float | None = None,
    metric: Metric | None = None,
    score_data: Data | None = None,
    plan: Document | None = None,
    checkpoints: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    progress: Progress = lambda *_: None,
) -> Compressed:
    """Prune a model, distil it and quantize it to int8, or any of those.

    Args:
        model: As for `compile`. It is never changed.
        data: An `.npz` file or a dictionary with an array for each input, samples along the first
            axis; or feeds to iterate over. An array named `labels` holds the true classes.
            Or a folder of images or sounds, or a `.txt`, `.csv`, `.tsv` or `.jsonl` file.
        config: Strategies, as a YAML or JSON file or as Python data. A section for the pruner or
            for the distiller turns that tool on.
        prune: The share of channels and heads to keep, or `"auto"` to find it from a budget.
        quantize: False leaves the model in float.
        distill: Whether to train the pruned model, or else the quantized one, on `data`.
        max_drop: The most points of accuracy to lose. Sensitive layers are kept in float.
        weights: `"int4"`, `"int8"` or `"float16"` narrows only the weights, in place of all that.
            It needs no data, and 4 bits lose less with some.
        blocks: The share of residual blocks to keep. A transformer's layer has two.
        target: The ISA levels that will serve the model, as for `compile`.
        processor: Turns an image, a sound or a text into feeds: a Hugging Face repository or
            folder, or a function. By default the one beside the model.
        column: A table's column of text, or several. By default `text` or `sentence`.
        label_column: Its column of labels. By default `label` or `labels`, if there is one.
        max_samples: Of a larger folder or table, a seeded random subset is read.
        max_latency: The most seconds for a call on the first batch. It implies `prune="auto"`.
        max_size: The most bytes, likewise.
        min_speedup: How many times as fast as the original it must be, likewise.
        metric: Given the outputs by name and the labels, a score where 1.0 is a hundred points.
            By default top-1 on the labels, or failing those agreement with the original.
        score_data: What accuracy is measured on. By default, if there is a budget or a
            `metric`, a random half of `data`, which then does not calibrate.
        plan: A saved plan to apply. Then only a refit and distillation need data.
        checkpoints: A folder for finished stages. The same call again resumes from it.
        threads: As for `compile`.

    Raises:
        BudgetError: No model that was tried stays within the budget.
        KilnError: The model, the data, the configuration or the plan is wrong.
    """
    budget = Budget(max_drop, max_latency, max_size, min_speedup)
    configuration = Configuration(config)
    distill = distill or configuration.has(DISTILLER)
    searches = _is_auto(prune) or budget.limits_cost
    block_share = 1 if blocks is None else _share(blocks, "`blocks` must be the share to keep")
    density = _default_density(prune, configuration, searches or blocks is not None)
    if searches and budget == Budget():
        raise ConfigurationError(
            "`auto` needs a budget: `max_drop`, `max_latency`, `max_size` or `min_speedup`."
        )
    if metric is not None and not callable(metric):
        raise ConfigurationError(f"`metric` must be a function of two arguments, not {metric!r}.")
    narrows = weights is not None or names_a_method(configuration.strategies(QUANTIZER))
    if narrows and (density or distill or not quantize):
        raise ConfigurationError(
            "Weights are narrowed in a call of their own. Prune or distil in an earlier one."
        )
    if plan is not None and (configuration.has(QUANTIZER) or density is not None or narrows):
        raise ConfigurationError("A plan replaces strategies, `prune` and a search. Give only one.")
    if not (quantize or plan or density):
        raise ConfigurationError("There is nothing to do. Turn on quantization, or set `prune`.")
    if data is None and (distill or searches):
        raise InputError(f"{'Distillation' if distill else 'A search'} needs data. Give some.")
    if data is None and quantize and plan is None and not narrows:
        raise InputError("Calibration needs data. Give some, or a plan to apply.")

    given, targets = read_source(model), _targets(target)
    source = without_eviction(given)
    options = FileOptions(processor, column, label_column, max_samples)
    samples, scored = _read([data, score_data], source, options, progress)
    if samples and scored:
        samples = replace(samples, shapes=dict(samples.shapes.items() & scored.shapes.items()))
    elif not scored and (budget != Budget() or metric is not None):
        samples, scored = _hold_out(samples, calibrates=plan is None or distill)
    network = _open_network(source, threads, samples or scored)
    saved = None if plan is None else read_plan(plan, network)
    store = Checkpoints.at(checkpoints)
    pipeline = Pipeline(source, network, configuration, samples, scored, progress, store, targets)
    if narrows or (saved and saved.weights):
        result = _narrow(pipeline, weights, saved, metric)
        restore_eviction(result.model, given.proto)
        enforce_budget(budget, pipeline.report, None, result)
        return result
    qconfigs = pipeline.qconfigs(network)
    pipeline.agreement = qconfigs.agreement
    quantizes = quantize and (saved is None or saved.quantizer is not None)
    if (
        quantizes
        and not saved
        and not (qconfigs.gainless or any(x.encoding for x in qconfigs.by_use.values()))
    ):
        no_layers = "no Conv, Gemm or MatMul has constant float32 weights"
        reason = "the strategies skip every tensor" if network.layers else no_layers
        raise ModelError(f"There is nothing to quantize: {reason}.")
    density = 1 if saved and saved.pruner else density
    pruner, distiller = _make_tools(pipeline, density, block_share, distill)
    if pruner and not (pruner.groups or (pruner.blocks and (searches or saved or blocks))):
        if not (searches and quantizes and prune is None):
            raise pruner.nothing_to_prune()
        pruner = None
    if scored:
        pipeline.scorer = Scorer(pipeline.original, scored, metric, qconfigs.agreement, progress)

    best = best_trial(pipeline, pruner, quantizes, budget) if searches else None
    proto, applied = _run_stages(pipeline, pruner, quantizes, distiller, saved, best, budget)
    explanation = [
        *(pruner.explanation() if pruner and not saved else ()),
        *(distiller.losses.explanation() if distiller else ()),
        *(qconfigs.explanation() if quantizes and not saved else ()),
    ]
    result = build_result(pipeline, proto, applied, explanation)
    restore_eviction(result.model, given.proto)
    enforce_budget(budget, pipeline.report, best, result)
    return result


def explain(
    model: ModelSource,
    config: Document | None = None,
    prune: float | Literal["auto"] | None = None,
    quantize: bool = True,
    distill: bool = False,
    *,
    weights: str | None = None,
    target: str | Sequence[str] = "host",
) -> list[dict[str, str]]:
    """The rule that governs each tensor at each stage. No data is needed."""
    network = _open_network(without_eviction(read_source(model)), None, None)
    configuration = Configuration(config)
    strategies, rows = configuration.strategies, []
    if weights is not None or names_a_method(strategies(QUANTIZER)):
        return WeightRules(network, strategies(QUANTIZER), weights).explanation()
    if density := _default_density(prune, configuration, searches=False):
        rows += Pruner(network, strategies(PRUNER), density, None, expects_data=True).explanation()
    if distill or configuration.has(DISTILLER):
        rows += Losses(network, strategies(DISTILLER)).explanation()
    if quantize:
        rows += QConfigMapping(network, strategies(QUANTIZER), _targets(target)).explanation()
    return rows


def _targets(names: str | Sequence[str]) -> list[Target]:
    targets = find_targets(names, dots=[dtypes.uint8, dtypes.int8])
    if targets[0].gpu:
        raise ConfigurationError("int8 is only for CPUs. Name a CPU's level as the target.")
    return targets


def _read(
    data: Sequence[Data | None], source: SourceModel, options: FileOptions, progress: Progress
) -> list[Samples | None]:
    signature = Signature.of_source(source)
    samples = [None if x is None else read_samples(x, signature, options, progress) for x in data]
    paths = (Path(x).expanduser() for x in data if isinstance(x, str | os.PathLike))
    if any(samples) and options != FileOptions() and not any(map(needs_processor, paths)):
        raise InputError(
            "`processor`, the columns and `max_samples` are for a folder or a table, and this "
            "data is arrays already."
        )
    return samples


def _narrow(
    pipeline: Pipeline, weights: str | None, saved: Plan | None, metric: Metric | None
) -> Compressed:
    network, has_data = pipeline.network, pipeline.samples is not None
    rules = WeightRules(network, pipeline.configuration.strategies(QUANTIZER), weights)
    formats = saved.weights if saved and saved.weights else rules.plan(has_data)
    if not has_data and any(format.rounding == "gptq" for format in formats.values()):
        message = "Without data, the weights' rounding errors are not compensated."
        warnings.warn(message, KilnWarning, stacklevel=3)
    if pipeline.scored:
        pipeline.scorer = Scorer(
            pipeline.original, pipeline.scored, metric, None, pipeline.progress
        )
    plan = Plan(format=FORMAT, fingerprint=network.fingerprint, weights=formats)
    return build_result(pipeline, pipeline.narrow(formats), plan, rules.explanation())


def _is_auto(prune: object) -> bool:
    return isinstance(prune, str) and prune == "auto"


def _default_density(prune: object, configuration: Configuration, searches: bool) -> float | None:
    """The density of groups that no strategy selects, or None if there is no pruning."""
    if prune is None or _is_auto(prune):
        return 1 if prune or searches or configuration.has(PRUNER) else None
    return _share(prune, "`prune` must be 'auto' or the share to keep")


def _share(given: object, rule: str) -> float:
    if isinstance(given, bool) or not (isinstance(given, Real) and 0 < float(given) <= 1):
        raise ConfigurationError(f"{rule}, above 0 and at most 1, not {given!r}.")
    return float(given)


def _hold_out(samples: Samples | None, calibrates: bool) -> tuple[Samples | None, Samples]:
    """Splits the data into calibration and scoring samples, so that no sample serves both."""
    if samples is None or len(samples) < 1 + calibrates:
        raise InputError("Measuring accuracy needs `score_data`, or more batches of `data`.")
    return samples.halves() if calibrates else (None, samples)


def _open_network(source: SourceModel, threads: int | None, samples: Samples | None) -> Network:
    if is_quantized(source.proto):
        raise ModelError(f"{source.label} is quantized already. Give the original.")
    network = Network(source, thread_count(threads), shapes := samples.shapes if samples else None)
    if opset_of(source.proto) >= MIN_OPSET:
        return network
    return Network(upgrade_opset(network), network.threads, shapes, source)


def _make_tools(
    pipeline: Pipeline, density: float | None, block_share: float, distill: bool
) -> tuple[Pruner | None, Distiller | None]:
    if density is None and not distill:
        return None, None
    network = Network(pipeline.network.source, pipeline.network.threads)  # With dynamic dimensions.
    configuration, samples = pipeline.configuration, pipeline.samples
    samples = samples and unpadded(samples, network)
    if pipeline.checkpoints.folder:
        inputs = pipeline.network.fingerprint, samples and samples.digest()
        pipeline.checkpoints = pipeline.checkpoints.keyed_by(*inputs)
    pruner = None
    distiller = Distiller(network, configuration, samples) if distill and samples else None
    if density:
        data = samples and stacked(samples, network)
        strategies, lanes = configuration.strategies(PRUNER), max(x.lanes for x in pipeline.targets)
        pruner = Pruner(
            network,
            strategies,
            density,
            data,
            pipeline.progress,
            block_share=block_share,
            lanes=lanes,
            measure_influence=distiller.influence if distiller else None,
        )
    return pruner, distiller


def _run_stages(
    pipeline: Pipeline,
    pruner: Pruner | None,
    quantizes: bool,
    distiller: Distiller | None,
    saved: Plan | None,
    best: Trial | None,
    budget: Budget,
) -> tuple[onnx.ModelProto, Plan]:
    """Prunes, distils, quantizes, and distils again, as far as each is asked for."""
    network, proto = pipeline.network, None
    pruning, plan = (saved.pruner, saved.quantizer) if saved else (None, None)
    if pruner:
        if pruning and pruning.refit and not pruner.samples:
            message = "Without data, the pruned layers are not refitted."
            warnings.warn(message, KilnWarning, stacklevel=3)
        pruning = pruner.plan(best.candidate.counts, best.candidate.dropped) if best else pruning
        proto, pruning = pipeline.prune(pruner, pruning)
        if distiller and not pruning.is_empty:
            # What comes before a dropped block should learn to stand in for it.
            shortcuts = set(pruner.shortcuts(pruning).values())
            distiller.losses.restrict(as_source(proto).producers.keys() - shortcuts)
            distiller.masks = pruner.masks(pruning)
            proto = pipeline.distill("distilled", proto, distiller)
        network = pipeline.network_of(proto)
    if not quantizes:
        proto = proto or quantize_model(network, QuantizerPlan())
        return proto, Plan.of(pipeline.network, pruning, None)
    if plan:
        check_against(plan, network, "The plan")
    else:
        plan = pipeline.calibrate(network)
        pipeline.report["no_faster_in_int8"] = pipeline.qconfigs(network).gainless
    if best:
        kept = float_nodes(network, plan, best.candidate)
    elif budget.drop is not None:
        kept = choose_float_nodes(pipeline, network, plan, budget.drop)
    else:
        kept = [] if saved else sensitive_nodes(pipeline, network, plan)
    pipeline.report["kept_in_float"], plan = kept, plan.without(kept)
    proto = pipeline.quantize(network, plan)
    if distiller and (distiller.options.quantized or "distilled" not in pipeline.stages):
        proto = pipeline.distill("distilled in int8", proto, distiller)
    return proto, Plan.of(pipeline.network, pruning, plan)
