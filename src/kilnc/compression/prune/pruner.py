"""`Pruner`: resolves the strategies, chooses the units to keep, and applies that plan."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice
from typing import Annotated

import numpy as np
import onnx
import pydantic

from kilnc.base.dtypes import Array
from kilnc.base.errors import ConfigurationError, InputError, ModelError, unknown
from kilnc.base.progress import Progress
from kilnc.base.target import find_target
from kilnc.compiler.onnx import SourceModel
from kilnc.compression.config.configuration import Strategy
from kilnc.compression.config.methods import PRUNER, register_method
from kilnc.compression.config.rules import Rule, Rules, Use, built_in
from kilnc.compression.data.samples import Samples
from kilnc.compression.graph.influence import Influence
from kilnc.compression.graph.moments import MAX_FEATURES
from kilnc.compression.graph.network import Network
from kilnc.compression.prune.blocks import elimination, find_blocks
from kilnc.compression.prune.groups import Group, find_groups
from kilnc.compression.prune.importance import EvidenceCollector
from kilnc.compression.prune.propagation import find_dependencies
from kilnc.compression.prune.refit import refit
from kilnc.compression.prune.slicing import KeepMask, slice_model
from kilnc.compression.storage.plans import GroupPlan, PrunerPlan

MeasureInfluence = Callable[[Sequence[str], Samples, Progress], Mapping[str, Influence]]


@dataclass(frozen=True)
class PruningTarget:
    density: float
    stride: int | None = None


@register_method("pruner", "per_channel", stage="prune")
def per_channel(
    density: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.8,
    stride: pydantic.PositiveInt | None = None,
) -> PruningTarget:
    return PruningTarget(density, stride)


@register_method("pruner", "least_squares", stage="refit")
def least_squares(damping: pydantic.PositiveFloat = 1e-3) -> float:
    return damping


class Pruner:
    def __init__(
        self,
        network: Network,
        strategies: Mapping[str, Strategy],
        density: float,
        samples: Samples | None,
        progress: Progress = lambda *_: None,
        expects_data: bool = False,
        block_share: float = 1,
        lanes: int = 0,
        measure_influence: MeasureInfluence | None = None,
    ) -> None:
        """`network` must keep its dynamic dimensions, since the pruned model has to as well.

        With `expects_data`, the defaults are those for a run with samples. That is for `explain`.
        `lanes` is the vector width of the CPU that will serve, and by default this one's.
        With `measure_influence`, errors count by how far they move the model's outputs.
        """
        self._has_data, self._progress = expects_data or bool(samples), progress
        self.network, self.samples, self.density = network, samples, density
        self.dependencies = find_dependencies(network)
        self.groups, self.blocks = find_groups(self.dependencies), find_blocks(network)
        self.block_share, self.lanes = block_share, lanes or find_target().lanes
        self._eliminated: list[tuple[str, float]] = []
        self._uses = list(self._all_uses())
        self._rules = Rules(PRUNER, strategies if self.groups else {}, self._uses, network.names)
        self._defaults = {
            "prune": built_in(PRUNER, "per_channel", density=density),
            "rank": built_in(PRUNER, "reconstruction" if self._has_data else "l1"),
            "refit": built_in(PRUNER, "least_squares"),
        }
        self.measure_influence = measure_influence
        collector = EvidenceCollector(
            network, self.groups.values(), samples, progress, lambda: self._influences
        )
        self.evidence, self.ranking = cache(collector.evidence), cache(self._ranking)

    @cached_property
    def _influences(self) -> dict[str, Influence]:
        """For the consumers that work on tokens."""
        network, names = self.network, (x for one in self.groups.values() for x in one.consumers)
        results = {
            network.nodes[name].output[0]: name
            for name in names
            if network.nodes[name].op_type != "Conv"
            and network.layers[name].output_channels <= MAX_FEATURES
        }
        if not (self.measure_influence and self.samples and results):
            return {}
        found = self.measure_influence(list(results), self.samples, self._progress)
        return {results[tensor]: influence for tensor, influence in found.items()}

    def _all_uses(self) -> Iterator[Use]:
        producers = {name for group in self.groups.values() for name in group.producers}
        consumers = {name for group in self.groups.values() for name in group.consumers}
        for name, layer in self.network.layers.items():
            node, output = self.network.node_ref(name), self.network.nodes[name].output[0]
            if stages := ("prune", "rank") * (name in producers) + ("refit",) * (name in consumers):
                yield Use(layer.weights, "weight", stages, node, None, ("weight", "weights"))
            if name in producers:
                yield Use(output, "output", ("prune", "rank"), None, node, ("output",))

    def _rule(self, layers: Container[str], stage: str) -> Rule:
        """The most specific rule for any of `layers`. On a tie `skip` wins, and then the last."""
        found = [
            (rule.specificity(use)[0], not rule.skips, -self._rules.rules.index(rule), rule)
            for use in self._uses
            if stage in use.stages and use.node in layers
            if (rule := self._rules.winner(use, stage)) and not (stage == "rank" and rule.skips)
        ]
        return min(found, key=lambda entry: entry[:3])[3] if found else self._defaults[stage]

    def explanation(self) -> list[dict[str, str]]:
        """A group's rules are listed for each of its producers."""
        uses = {use.node: use for use in self._uses if use.consumer}
        rows = [
            uses[name].explanation(stage, self._rule(group.producers, stage))
            for group in self.groups.values()
            for name in group.producers
            for stage in ("prune", "rank")
        ]
        refits = (use for use in uses.values() if "refit" in use.stages and self._has_data)
        return rows + [use.explanation("refit", self._rule([use.node], "refit")) for use in refits]

    def nothing_to_prune(self) -> ModelError:
        if self.block_share < 1:
            return ModelError(
                f"There is no block to drop: the model has {len(self.blocks)} residual blocks, of "
                f"which {self.block_share:.0%} are to be kept."
            )
        if not self.groups:
            return ModelError(
                "There is nothing to prune: the channels of every Conv, Gemm and MatMul reach an "
                "output, a layer norm, or an operator that the pruner does not support."
            )
        widest, lanes = max(self.groups.values(), key=len), self.lanes
        advice = "Lower the density, or give" if len(widest) > lanes else "Give"
        return ModelError(
            f"There is nothing to prune at this density: channels are pruned {lanes} at a time, "
            f"and the widest group, {widest.name!r}, has {len(widest)}. {advice} the pruner's "
            "`per_channel` a smaller `stride`."
        )

    def is_searchable(self, group: Group) -> bool:
        """Whether neither `prune` nor a strategy has set the group's density."""
        return self.density == 1 and self._rule(group.producers, "prune") is self._defaults["prune"]

    def kept_count(self, group: Group) -> int:
        if (rule := self._rule(group.producers, "prune")).skips:
            return len(group)
        target = result if isinstance(result := rule(), PruningTarget) else PruningTarget(result)
        if not (isinstance(target.density, int | float) and 0 < target.density <= 1):
            raise rule.must_return("a density in (0, 1]", target.density)
        return group.kept_at(target.density, target.stride or self.lanes)

    def _ranking(self, group: Group) -> Array:
        """The group's units, the least important first."""
        scores = self._rule(group.producers, "rank").numbers(len(group), self.evidence(group))
        return np.argsort(scores, kind="stable")

    @cached_property
    def _elimination(self) -> Iterator[tuple[str, float]]:
        if self.samples is None:
            raise InputError("Choosing which blocks to drop needs data. Give some.")
        return elimination(self.network, self.blocks, self.samples, self._progress)

    def cheapest_blocks(self, count: int) -> dict[str, float]:
        """In the order in which to drop them, with the squared error that each adds."""
        if count > len(self._eliminated):
            self._eliminated += islice(self._elimination, count - len(self._eliminated))
        return dict(self._eliminated[:count])

    @property
    def dropped_count(self) -> int:
        return round(len(self.blocks) * (1 - self.block_share))

    def plan(self, counts: Mapping[str, int] | None = None, dropped: int = 0) -> PrunerPlan:
        """`counts` overrides the number of units to keep in each group, and `dropped` of blocks."""
        blocks, groups = list(self.cheapest_blocks(dropped or self.dropped_count)), {}
        gone = {node for name in blocks for node in self.blocks[name].nodes}
        for done, (name, group) in enumerate(self.groups.items()):
            self._progress("Choosing channels", done, len(self.groups))
            count = (counts or {}).get(name) or self.kept_count(group)
            if count < len(group) and not gone.issuperset(group.producers):
                kept = sorted(self.ranking(group)[-count:].tolist())
                groups[name] = GroupPlan(units=len(group), kept=kept)
        consumers = [name for group in groups for name in self.groups[group].consumers]
        layers = (x for x in (*consumers, *self._layers_after(blocks)) if x not in gone)
        rules = {name: self._rule([name], "refit") for name in layers if self.samples}
        dampings = {name: rule() for name, rule in rules.items() if not rule.skips}
        return PrunerPlan(groups=groups, refit=dampings, blocks=blocks or None)

    def _layers_after(self, nodes: Container[str]) -> Iterator[str]:
        changed: set[str] = set()
        for name, node in self.network.nodes.items():
            if name in nodes or not changed.isdisjoint(node.input):
                changed.update(filter(self.network.is_activation, node.output))
                if name in self.network.layers:
                    yield name

    def shortcuts(self, plan: PrunerPlan) -> dict[str, str]:
        """What is left of each dropped block."""
        if wrong := [name for name in plan.blocks or () if name not in self.blocks]:
            raise ConfigurationError(f"The plan: {unknown('block', wrong[0], self.blocks)}")
        return {name: self.blocks[name].shortcut for name in plan.blocks or ()}

    def _keep_mask(self, plan: PrunerPlan) -> KeepMask:
        pruned: list[int] = []
        for name, entry in plan.groups.items():
            if name not in self.groups:
                raise ConfigurationError(f"The plan: {unknown('group', name, self.groups)}")
            if entry.units != (size := len(self.groups[name])):
                raise ConfigurationError(f"The plan: {name!r} has {size} units, not {entry.units}.")
            pruned.extend(np.delete(self.groups[name].units, entry.kept))
        return lambda channels: ~np.isin(self.dependencies.units.find(channels), pruned)

    def apply(self, plan: PrunerPlan, refits: bool = True) -> onnx.ModelProto:
        """Without `refits`, the model has the same nodes and size, but no solved weights."""
        keep_mask, shortcuts = self._keep_mask(plan), self.shortcuts(plan)
        inputs, outputs = self.dependencies.inputs, self.dependencies.outputs
        changed = {name for name in inputs if not keep_mask(inputs[name]).all()}
        changed.update(self._layers_after(shortcuts))
        dampings = {name: x for name, x in plan.refit.items() if name in changed and self.samples}
        proto = slice_model(self.network, self.dependencies.edits, keep_mask, shortcuts, dampings)
        if refits and dampings and self.samples:
            pruned = Network(SourceModel(proto, "The pruned model"), self.network.threads)
            layers = {
                x: (dampings[x], keep_mask(outputs[x])) for x in dampings if x in pruned.layers
            }
            refit(self.network, pruned, layers, self.samples, self._progress, self._influences)
        return proto

    def masks(self, plan: PrunerPlan) -> dict[str, tuple[Array, int]]:
        """For each activation that shrinks along a plain axis: which slices stay, and the axis."""
        keep_mask, maps = self._keep_mask(plan), self.dependencies.channel_maps
        shrunk = {tensor for name in plan.groups for tensor in self.groups[name].tensors}
        return {x: (keep_mask(maps[x].channels), maps[x].axis) for x in shrunk if maps[x].is_plain}
