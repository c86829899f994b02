"""The stages that a model goes through. Each one's result is checked before the next begins."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib import util
from typing import Any

import onnx

from kilnc import frontend
from kilnc.compression import budget, quantizer
from kilnc.compression.accuracy import Judge
from kilnc.compression.checkpoints import Checkpoints, Stage
from kilnc.compression.choices import Choices
from kilnc.compression.configuration import Configuration
from kilnc.compression.distillation.losses import Losses, Options
from kilnc.compression.methods import DISTILLER, QUANTIZER
from kilnc.compression.network import Network, compile_model
from kilnc.compression.plans import PrunerPlan, QuantizerPlan
from kilnc.compression.pruning.pruner import Pruner
from kilnc.compression.results import LARGEST_FILE, stored_bytes
from kilnc.compression.samples import Samples
from kilnc.compression.search import Budget, Point, Trial, search
from kilnc.compression.weighing import weigh
from kilnc.compression.writing import write_model
from kilnc.errors import KilnError, KilnWarning, ModelError, brief
from kilnc.kernels import Progress
from kilnc.report.racing import race, relative_error
from kilnc.runtime import NativeModel

_CHECKED_BATCHES = 8
_ALARMING_ERROR = 0.3
_TIMED_ROUNDS = 5


def as_source(proto: onnx.ModelProto) -> frontend.Source:
    return frontend.Source(proto, "The compressed model")


@dataclass
class Chain:
    source: frontend.Source
    network: Network  # With the data's sizes.
    configuration: Configuration
    samples: Samples | None
    scored: Samples | None
    progress: Progress
    checkpoints: Checkpoints
    judge: Judge | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    models: dict[str, NativeModel] = field(default_factory=dict)  # By stage.
    stages: dict[str, dict[str, Any]] = field(default_factory=dict)

    def compiled(self, source: frontend.Source) -> NativeModel:
        self.progress("Compiling", 0, 1)
        return compile_model(source, self._checked.shapes, self.network.threads)

    @property
    def _checked(self) -> Samples:
        samples = self.samples or self.scored
        assert samples is not None
        return samples

    @cached_property
    def original(self) -> NativeModel:
        return self.compiled(self.source)

    def drop(self, model: NativeModel) -> float:
        assert self.judge is not None
        return round(self.judge.baseline - self.judge.points(model), 9)

    def network_of(self, proto: onnx.ModelProto) -> Network:
        shapes = self._checked.shapes if self.samples or self.scored else None
        return Network(as_source(proto), self.network.threads, shapes)

    def check(
        self, stage: str, proto: onnx.ModelProto, facts: dict[str, Any] | None = None
    ) -> None:
        row = self.stages[stage] = {
            "stage": stage,
            "bytes": stored_bytes(as_source(proto)),
            **(facts or {}),
        }
        if self.samples or self.scored:
            model = self.models[stage] = self.compiled(as_source(proto))
            row["output_error"] = _output_error(model, self.original, self.scored or self._checked)
            if self.judge:
                row["drop"] = self.drop(model)

    def pruned(self, pruner: Pruner, plan: PrunerPlan | None) -> tuple[onnx.ModelProto, PrunerPlan]:
        def make() -> Stage:
            decided = plan or pruner.decide()
            is_asked = pruner.density < 1 or not all(map(pruner.is_free, pruner.groups.values()))
            if is_asked and not (plan or decided.groups):
                raise ModelError(pruner.why_nothing_goes())
            proto = pruner.apply(decided)
            _check_form(proto)
            return proto, {"plan": decided.model_dump()}

        self.checkpoints = self.checkpoints.after(plan or pruner.explanation())
        proto, facts = self.checkpoints.stage("pruned", make)
        decided = PrunerPlan(**facts.pop("plan"))
        self.facts["pruned_groups"] = {
            x: [len(own.kept), own.units] for x, own in decided.groups.items()
        }
        self.check("pruned", proto, facts)
        return proto, decided

    def distilled(
        self, stage: str, proto: onnx.ModelProto, distiller: Distiller, selections: Any
    ) -> onnx.ModelProto:
        from kilnc.compression.distillation.training import Trainer

        def make() -> Stage:
            self.progress("Compiling", 0, 1)
            own = distiller.losses, distiller.options, distiller.samples
            return Trainer(distiller.teacher, proto, selections, *own).train(
                self.checkpoints, self.progress
            )

        self.checkpoints = self.checkpoints.after(distiller.losses.explanation(), distiller.options)
        trained, facts = self.checkpoints.stage(stage, make)
        self.check(stage, trained, {"resumed": facts.pop("resumed", False), "training": facts})
        return trained

    def calibrated(self, network: Network) -> QuantizerPlan:
        assert self.samples is not None
        choices = Choices(network, self.configuration.strategies(QUANTIZER))
        return quantizer.decide(choices, self.samples, self.progress)

    def quantized(self, network: Network, plan: QuantizerPlan) -> onnx.ModelProto:
        self.checkpoints = self.checkpoints.after(plan)
        self.check("quantized", proto := write_model(network, plan))
        return proto

    def within(self, network: Network, plan: QuantizerPlan, max_drop: float) -> list[str]:
        """The fewest nodes to keep in float, or those that come nearest."""
        tried: dict[frozenset[str], float] = {}

        def meets(kept: Sequence[str]) -> bool:
            if (key := frozenset(kept)) not in tried:
                tried[key] = self.drop(
                    self.compiled(as_source(write_model(network, plan.without(key))))
                )
            return tried[key] <= max_drop

        is_lost = bool(self.stages) and list(self.stages.values())[-1]["drop"] > max_drop
        if is_lost or meets([]):
            return []
        errors = budget.sensitivities(network, plan, self._checked, self.progress)
        self.facts["sensitivities"] = errors
        if (kept := budget.fewest_in_float(list(errors), meets)) is not None:
            return kept
        best = min(tried, key=lambda key: (tried[key], len(key)))
        return [name for name in plan.nodes if name in best]

    def searched(self, pruner: Pruner | None, quantizes: bool, limits: Budget) -> Trial:
        assert self.samples is not None and self.judge is not None
        whole = self.calibrated(self.network) if quantizes else None
        by_size = bool(limits.size) and not limits.seconds
        path = weigh(self.network, pruner, whole, self.samples, by_size, self.progress).path()
        seconds = self.race({"original": self.original}).seconds("original")

        def attempt(point: Point) -> Trial:
            network, plan = self.network, whole
            if pruner and (decided := pruner.decide(point.counts)).groups:
                made = self.checkpoints.after(decided).stage(
                    "pruned", lambda: (pruner.apply(decided), {"plan": decided.model_dump()})
                )
                network = self.network_of(made[0])
                plan = self.calibrated(network) if point.quantized else None
            plan = plan.without(in_float(network, plan, point)) if plan else QuantizerPlan()
            model = self.compiled(source := as_source(write_model(network, plan)))
            # The machine's speed drifts, so each is timed against the original.
            speedup = self.race({"original": self.original, "new": model}).speedup(
                "new", "original"
            )
            return Trial(point, self.drop(model), seconds / speedup, stored_bytes(source))

        excess = Trial(path[0][0], 0, seconds, stored_bytes(self.source)).excess(limits)
        best, trials = search(path, limits, attempt, excess)
        sizes = {name: len(group) for name, group in pruner.groups.items()} if pruner else {}
        self.facts["trials"] = [
            {
                "density": sum(x / sizes[name] / len(sizes) for name, x in one.point.counts.items())
                or 1,
                "quantized_layers": len(one.point.quantized),
                "seconds": one.seconds,
                "bytes": one.size,
                "accuracy": self.judge.baseline - one.drop,
                "chosen": one is best,
            }
            for one in sorted(trials, key=lambda one: -one.seconds)
        ]
        return best

    def race(self, models: dict[str, NativeModel]) -> Any:
        feeds = self._checked.first.feeds
        return race({name: partial(one.run, feeds) for name, one in models.items()}, _TIMED_ROUNDS)


def in_float(network: Network, plan: QuantizerPlan, point: Point) -> list[str]:
    """A node that is no layer reads integers only where a layer that is quantized has to."""
    read = {x for name in point.quantized for x in network.nodes[name].input}
    return [
        name
        for name, entry in plan.nodes.items()
        if (
            name not in point.quantized
            if name in network.layers
            else read.isdisjoint(entry.tensors)
        )
    ]


class Distiller:
    """All that can be checked is checked here, before any stage has taken its time."""

    def __init__(self, teacher: Network, configuration: Configuration, samples: Samples) -> None:
        self.teacher, self.samples = teacher, samples
        self.losses = Losses(teacher, configuration.strategies(DISTILLER))
        self.options = configuration.options(DISTILLER, Options)
        if util.find_spec("torch") is None:
            raise KilnError('Distillation needs PyTorch. Run: pip install "kilnc[torch]"')
        from kilnc.compression.distillation.student import check_operators

        check_operators(teacher.source.proto)


def _check_form(proto: onnx.ModelProto) -> None:
    """The checker takes no model of 2 GB, and none whose outputs have no declared shapes."""
    is_typed = all(info.type.tensor_type.HasField("shape") for info in proto.graph.output)
    try:
        if is_typed and stored_bytes(as_source(proto)) < LARGEST_FILE:
            onnx.checker.check_model(proto)
    except onnx.checker.ValidationError as error:
        warnings.warn(
            f"ONNX's checker faults the pruned model: {brief(error)}", KilnWarning, stacklevel=2
        )


def _output_error(model: NativeModel, original: NativeModel, samples: Samples) -> float:
    few = samples[:: -(-len(samples) // _CHECKED_BATCHES)]
    runs = ([list(one.run(batch.feeds).values()) for one in (model, original)] for batch in few)
    return math.fsum(relative_error(*run) for run in runs) / len(few)


def warn_if_ruined(error: float, is_pruned: bool) -> None:
    if not error <= _ALARMING_ERROR:
        advice = "Prune less, or distil it," if is_pruned else "Track it to see where,"
        warnings.warn(
            f"The compressed model's outputs are {error:.0%} off. {advice} or give it an "
            "accuracy budget.",
            KilnWarning,
            stacklevel=5,
        )
