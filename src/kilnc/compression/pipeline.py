"""The stages of compression. Each stage's model is compiled and checked before the next begins."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import onnx

from kilnc.base.errors import KilnWarning, brief
from kilnc.base.progress import Progress
from kilnc.base.target import Target, find_target
from kilnc.compiler.onnx import SourceModel
from kilnc.compression.config.configuration import Configuration
from kilnc.compression.config.methods import PRUNER, QUANTIZER
from kilnc.compression.config.rules import Rule
from kilnc.compression.data.samples import Samples
from kilnc.compression.distill.distiller import Distiller
from kilnc.compression.evaluate.accuracy import Scorer
from kilnc.compression.evaluate.agreement import Comparison, Reference
from kilnc.compression.graph.execution import compile_model
from kilnc.compression.graph.network import Network
from kilnc.compression.narrow.writer import narrow_model
from kilnc.compression.prune.pruner import Pruner
from kilnc.compression.quantize.calibration import calibrate
from kilnc.compression.quantize.qconfig import QConfigMapping
from kilnc.compression.quantize.qdq import quantize_model
from kilnc.compression.storage.checkpoints import Checkpoints, StageResult
from kilnc.compression.storage.onnx_files import MAX_FILE_BYTES, stored_bytes
from kilnc.compression.storage.plans import PrunerPlan, QuantizerPlan, WeightFormat
from kilnc.measure import timer
from kilnc.runtime import NativeModel

_TIMED_ROUNDS = 5
_TRIAL_BATCHES = 128  # A search calibrates many times, and more data hardly changes a range.


def as_source(proto: onnx.ModelProto) -> SourceModel:
    return SourceModel(proto, "The compressed model")


@dataclass
class Pipeline:
    source: SourceModel
    network: Network  # Specialized to the data's shapes.
    configuration: Configuration
    samples: Samples | None  # To calibrate, refit and train on.
    scored: Samples | None  # To measure accuracy on.
    progress: Progress
    checkpoints: Checkpoints
    targets: Sequence[Target]  # The ISA levels that will serve the model, the weakest last.
    agreement: Rule | None = None  # By default it depends on the outputs.
    scorer: Scorer | None = None
    report: dict[str, Any] = field(default_factory=dict)
    models: dict[str, NativeModel] = field(default_factory=dict)  # By stage.
    stages: dict[str, dict[str, Any]] = field(default_factory=dict)  # Each one's row in the report.
    comparison: Comparison | None = None  # Of the last stage.

    @property
    def any_samples(self) -> Samples:
        samples = self.samples or self.scored
        assert samples is not None
        return samples

    @cached_property
    def original(self) -> NativeModel:
        return self.compile(self.source)

    def compile(self, source: SourceModel) -> NativeModel:
        self.progress("Compiling", 0, 1)
        level = next((x.name for x in reversed(self.targets) if not x.missing_features()), "host")
        return compile_model(source, self.any_samples.shapes, self.network.threads, target=level)

    def reference(self, model: NativeModel, samples: Samples) -> Reference:
        return Reference(model, samples, self.agreement, self.progress)

    @cached_property
    def _original_outputs(self) -> Reference:
        return self.reference(self.original, self.scored or self.any_samples)

    def network_of(self, proto: onnx.ModelProto) -> Network:
        shapes = self.any_samples.shapes if self.samples or self.scored else None
        return Network(as_source(proto), self.network.threads, shapes)

    def benchmark(self, models: dict[str, NativeModel]) -> timer.Timings:
        feeds = self.any_samples.first.feeds
        calls = {name: partial(model.run, feeds) for name, model in models.items()}
        return timer.benchmark(calls, _TIMED_ROUNDS)

    def apply_pruner(self, pruner: Pruner, plan: PrunerPlan | None) -> StageResult:
        """Prunes by `plan`, or else by the pruner's rules, without recording a stage."""

        def run() -> StageResult:
            chosen = plan or pruner.plan()
            is_requested = min(pruner.density, pruner.block_share) < 1 or self.configuration.has(
                PRUNER
            )
            if is_requested and not plan and chosen.is_empty:
                raise pruner.nothing_to_prune()
            return pruner.apply(chosen), {"plan": chosen.model_dump()}

        options = pruner.block_share, pruner.lanes
        is_usual = options == (1, find_target().lanes)
        settings = pruner.explanation() if is_usual else (pruner.explanation(), options)
        by_influence = ["by influence"] if pruner.measure_influence else []
        return self.checkpoints.keyed_by(plan or settings, *by_influence).resume_or_run(
            "pruned", run
        )

    def prune(self, pruner: Pruner, plan: PrunerPlan | None) -> tuple[onnx.ModelProto, PrunerPlan]:
        proto, details = self.apply_pruner(pruner, plan)
        plan = PrunerPlan(**details.pop("plan"))
        self.checkpoints = self.checkpoints.keyed_by(plan)
        self.report["pruned_groups"] = {k: [len(x.kept), x.units] for k, x in plan.groups.items()}
        self.report["dropped_blocks"] = plan.blocks or []
        _run_onnx_checker(proto)
        self._record("pruned", proto, **details)
        return proto, plan

    def distill(self, stage: str, proto: onnx.ModelProto, distiller: Distiller) -> onnx.ModelProto:
        settings = distiller.losses.explanation(), distiller.options
        self.checkpoints = self.checkpoints.keyed_by(*settings)
        train = partial(distiller.train, proto, self.checkpoints, self.progress)
        trained, details = self.checkpoints.resume_or_run(stage, train)
        self._record(stage, trained, resumed=details.pop("resumed", False), training=details)
        return trained

    def calibrate(self, network: Network, is_trial: bool = False) -> QuantizerPlan:
        assert self.samples is not None
        samples = self.samples.at_most(_TRIAL_BATCHES) if is_trial else self.samples
        return calibrate(self.qconfigs(network), samples, self.progress)

    def qconfigs(self, network: Network, in_float: Collection[str] = ()) -> QConfigMapping:
        strategies = self.configuration.strategies(QUANTIZER)
        return QConfigMapping(network, strategies, self.targets, in_float)

    def quantize(self, network: Network, plan: QuantizerPlan) -> onnx.ModelProto:
        self.checkpoints = self.checkpoints.keyed_by(plan)
        self._record("quantized", proto := quantize_model(network, plan))
        return proto

    def narrow(self, plan: Mapping[str, WeightFormat]) -> onnx.ModelProto:
        self._record(
            "narrowed", proto := narrow_model(self.network, plan, self.samples, self.progress)
        )
        return proto

    def _record(self, name: str, proto: onnx.ModelProto, /, **details: Any) -> None:
        source = as_source(proto)
        row = self.stages[name] = {"stage": name, "bytes": stored_bytes(source), **details}
        if self.scored or self.samples:
            model = self.models[name] = self.compile(source)
            self.comparison = comparison = self._original_outputs.compare(model)
            row |= {"output_error": comparison.error, "agreement": comparison.agreement}
            if self.scorer:
                row["drop"] = self.scorer.drop(model)


def _run_onnx_checker(proto: onnx.ModelProto) -> None:
    """The checker cannot take a model of 2 GB, or one whose outputs have no declared shapes."""
    has_shapes = all(info.type.tensor_type.HasField("shape") for info in proto.graph.output)
    try:
        if has_shapes and stored_bytes(as_source(proto)) < MAX_FILE_BYTES:
            onnx.checker.check_model(proto)
    except onnx.checker.ValidationError as error:
        message = f"ONNX's checker rejects the pruned model: {brief(error)}"
        warnings.warn(message, KilnWarning, stacklevel=2)
