"""Calibration: runs data through the float model, and turns the observed statistics into a plan.

A smoothed activation needs a second, partial pass, since its range depends on the factors.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kilnc.base.dtypes import SUMMABLE_RUN, Array
from kilnc.base.errors import InputError
from kilnc.base.progress import Progress
from kilnc.compiler.graph.quantize.small_weights import MAX_SUM, largest_sums
from kilnc.compression.config.rules import EXIT, Rule, Use
from kilnc.compression.data.samples import Samples
from kilnc.compression.graph.execution import Probe, View
from kilnc.compression.graph.layers import Layer
from kilnc.compression.graph.network import IMMODERATE, Network, is_moderate
from kilnc.compression.quantize.observers import ChannelStatistics, Distribution, Histogram
from kilnc.compression.quantize.qconfig import QConfig, QConfigMapping
from kilnc.compression.storage.plans import Grid, NodePlan, QuantizerPlan, short_floats

_MIN_VALUES, _MIN_BATCHES = 1 << 16, 32  # For the histograms of the second pass.
_Factors = list[float] | None  # SmoothQuant's, for each channel.


@dataclass(eq=False)
class _Observer:
    """The statistics of an activation, for all consumers that smooth it alike, or not at all."""

    view: View
    smoother: Rule | None
    layers: list[Layer] = field(default_factory=list)
    histogram: Histogram | None = None
    channels: ChannelStatistics | None = None
    factors: _Factors = None


def calibrate(qconfigs: QConfigMapping, samples: Samples, progress: Progress) -> QuantizerPlan:
    network, observers = qconfigs.network, _place_observers(qconfigs)
    if observers:
        _observe(network, list(dict.fromkeys(observers.values())), samples, progress)
    nodes: dict[str, dict[str, Any]] = defaultdict(lambda: {"tensors": {}})
    outputs: dict[str, Grid] = {}
    # A node's activation comes before its weights, and its weights before its bias.
    for done, (use, qconfig) in enumerate(qconfigs.by_use.items()):
        progress("Choosing scales", done, len(qconfigs.by_use))
        name, observer = use.node, observers.get(use)
        if use.role == "bias" and observer and observer.channels and name in nodes:
            if (layer := network.layers[name]).weights in nodes[name]["tensors"]:
                means = qconfig.rules["correct"].numbers(layer.input_channels, observer.channels)
                nodes[name]["input_means"] = short_floats(means)
        elif qconfig.encoding and use.role == "weight":
            grid = _weight_grid(network, name, nodes[name].get("smoothing"), qconfig)
            nodes[name]["tensors"][use.tensor] = grid
        elif qconfig.encoding:
            grids = outputs if use.consumer is EXIT else nodes[name]["tensors"]
            grids[use.tensor] = _activation_grid(observer, qconfig)
            if observer and observer.factors:
                nodes[name]["smoothing"] = observer.factors
    entries = {name: NodePlan(**fields) for name, fields in nodes.items()}
    return QuantizerPlan(nodes=entries, outputs=outputs)


def _place_observers(qconfigs: QConfigMapping) -> dict[Use, _Observer]:
    """An observer for each use that needs statistics. Uses share observers where they can."""
    network, observers = qconfigs.network, {}
    shared: dict[tuple[View, str], _Observer] = {}
    axes = {layer.activation: layer.channel_axis for layer in network.layers.values()}
    smoothers: dict[str, Rule | None] = {}
    for use, qconfig in qconfigs.by_use.items():
        rules = map(qconfig.active_rule, ("smooth", "calibrate", "correct"))
        if use.role == "weight" or not any(rules):
            continue
        layer = network.layers.get(use.node) if use.stages[0] != "calibrate" else None
        if layer:
            view = layer.activation, layer.channel_axis
            smoother = smoothers.setdefault(use.node, qconfig.active_rule("smooth"))
        else:
            view, smoother = (use.tensor, axes.get(use.tensor, -1)), None
        key = view, str(smoother)
        observer = observers[use] = shared.setdefault(key, _Observer(view, smoother))
        if qconfig.active_rule("calibrate"):
            observer.histogram = observer.histogram or Histogram()
        if layer and layer not in observer.layers:
            observer.layers.append(layer)
            observer.channels = observer.channels or ChannelStatistics(layer.input_channels)
    return observers


def _observe(
    network: Network, observers: list[_Observer], samples: Samples, progress: Progress
) -> None:
    progress("Compiling", 0, 1)
    probe = Probe(network, (observer.view for observer in observers), samples.shapes)
    for batch in samples.with_progress(progress, "Calibrating"):
        tensors = probe(batch.feeds)
        for observer in observers:
            values = tensors[observer.view]
            if not is_moderate(values):
                raise InputError(
                    f"The tensor {observer.view[0]!r} has {IMMODERATE} in {batch.place}, "
                    "so it cannot be quantized. Fix the data, or have a strategy skip it."
                )
            if observer.channels:
                observer.channels.add(values)
            if observer.histogram and not observer.smoother:
                observer.histogram.add(values)
    for observer in observers:
        observer.factors = _smoothing_factors(network, observer)
    if smoothed := [observer for observer in observers if observer.smoother and observer.histogram]:
        _observe_smoothed(probe, smoothed, samples, progress)


def _observe_smoothed(
    probe: Probe, observers: list[_Observer], samples: Samples, progress: Progress
) -> None:
    """The extremes follow from the channels' statistics, so part of the data fills in the rest."""
    counts = (x.channels.rows * len(x.channels.low) for x in observers if x.channels)
    stride = max(1, min(min(counts) // _MIN_VALUES, len(samples) // _MIN_BATCHES))
    for batch in samples.at_most(len(samples) // stride).with_progress(
        progress, "Calibrating smoothed tensors"
    ):
        tensors = probe(batch.feeds)
        for observer in observers:
            histogram, channels = observer.histogram, observer.channels
            assert histogram and channels
            factors = np.array(observer.factors or 1, np.float32)
            histogram.add(tensors[observer.view] / factors)
            histogram.widen(np.stack([channels.low, channels.high]) / factors)


def _smoothing_factors(network: Network, observer: _Observer) -> _Factors:
    if (rule := observer.smoother) is None:
        return None
    weights = np.hstack([x.by_input(network.finite_weights(x)) for x in observer.layers])
    factors: list[float] = short_floats(rule.numbers(len(weights), observer.channels, weights))
    if not 1e-30 <= min(factors) <= max(factors) <= 1e30:
        raise rule.must_return("positive numbers", factors)
    return None if set(factors) == {1} else factors


def _range(rule: Rule, distribution: Distribution) -> Array:
    ends = rule.numbers(2, distribution)
    if ends[0] > ends[1]:
        raise rule.must_return("the lower end of the range first", ends.tolist())
    return ends


def _activation_grid(observer: _Observer | None, qconfig: QConfig) -> Grid:
    assert qconfig.encoding is not None
    if qconfig.encoding.dynamic:
        return Grid(dynamic=True)
    assert observer is not None and observer.histogram is not None
    bits, symmetric = qconfig.encoding.bits, bool(qconfig.encoding.symmetric)
    distribution = observer.histogram.distribution(2**bits - 1 - symmetric, symmetric)
    low, high = _range(qconfig.rules["calibrate"], distribution)
    return Grid.spanning(low, high, bits, signed=symmetric, symmetric=symmetric)


def _weight_grid(network: Network, name: str, factors: _Factors, qconfig: QConfig) -> Grid:
    assert qconfig.encoding is not None
    layer, encoding, rule = network.layers[name], qconfig.encoding, qconfig.rules["calibrate"]
    weights = network.finite_weights(layer)
    rows = layer.by_output(weights := layer.scale_inputs(weights, factors) if factors else weights)
    rows = np.sort(rows if encoding.per_channel else rows.reshape(1, -1))
    symmetric, counts = encoding.symmetric is not False, np.ones(rows.shape[1])
    steps = 2**encoding.bits - 1 - symmetric
    ends = np.array([_range(rule, Distribution(row, counts, steps, symmetric)) for row in rows])
    low, high = ends.T if encoding.per_channel else ends[0]
    if encoding.summable and symmetric and layer.activation:
        least = _summable_scales(layer, weights)
        high = np.maximum(high, (least if encoding.per_channel else least.max()) * (steps // 2))
    return Grid.spanning(low, high, encoding.bits, signed=True, symmetric=symmetric)


def _summable_scales(layer: Layer, weights: Array) -> Array:
    """The least for each output channel. Rounding adds up to half a step to each of four terms."""
    if layer.groups > 1 or layer.input_channels % SUMMABLE_RUN:
        return np.zeros(layer.output_channels)
    sums = layer.by_output(largest_sums(weights, 1 - layer.output_axis))
    return np.asarray(sums.max(1) / (MAX_SUM - 2))
