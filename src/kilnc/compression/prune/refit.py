"""Repairing a pruned model by least squares, without training.

Each layer that has lost inputs gets the weights that best reconstruct the original's output from
its pruned input. Layers are refitted in order, so each also compensates for those before it.
A layer that adds to a residual stream is fitted to the whole sum, and so repairs the stream.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from kilnc.base.dtypes import Array
from kilnc.base.progress import Progress
from kilnc.compiler.onnx.protos import attributes_of
from kilnc.compression.data.layerwise import LayerwiseRunner
from kilnc.compression.data.samples import Samples
from kilnc.compression.graph.influence import Influence
from kilnc.compression.graph.layers import Layer
from kilnc.compression.graph.moments import MAX_FEATURES, Moments, sample_rows
from kilnc.compression.graph.network import Network

_SCARCITY = 100  # The extra factor of damping when there are only as many rows as features.


def refit(
    original: Network,
    pruned: Network,
    layers: Mapping[str, tuple[float, Array]],
    samples: Samples,
    progress: Progress,
    influences: Mapping[str, Influence],
) -> None:
    """Updates `pruned` in place. `layers` has each one's damping and its mask of kept outputs."""
    teacher, student = (LayerwiseRunner(x.source, samples, x.threads) for x in (original, pruned))
    stored = {tensor.name: tensor for tensor in pruned.source.proto.graph.initializer}
    order = sorted(layers, key=lambda name: teacher.order[original.nodes[name].output[0]])
    for done, name in enumerate(order):
        progress("Refitting", done, len(order))
        (damping, is_kept), node, layer = layers[name], pruned.nodes[name], pruned.layers[name]
        target = original.value(original.layers[name].weights).compress(is_kept, layer.output_axis)
        weights, bias = pruned.value(layer.weights), _own_bias(pruned, name, stored)
        inputs = [runner.before(node.output[0], node.input[0]) for runner in (student, teacher)]
        if (groups := original.layers[name].groups) != layer.groups:  # Depthwise, and pruned.
            width = original.layers[name].input_channels // groups
            is_read = is_kept.reshape(groups, -1).any(1).repeat(width)
            inputs[1] = map(partial(np.compress, is_read, axis=1), inputs[1])
        pairs = zip(*inputs, strict=True)
        drifts: Iterable[Array | None] = repeat(None)
        if (stream := _stream(pruned, name)) and all(x.has(stream) for x in (student, teacher)):
            streams = (runner.before(node.output[0], stream) for runner in (student, teacher))
            axis = 1 if node.op_type == "Conv" else -1
            drifts = (
                np.moveaxis(exact.compress(is_kept, axis) - ours, axis, -1)
                for ours, exact in zip(*streams, strict=True)
            )
        tokens = influences[name].tokens if name in influences else repeat(None)
        batches = zip(pairs, drifts, tokens, strict=False)
        moments = _observe(batches, len(samples), node, layer, weights, target)
        change, shift = _solve(moments, damping, bias is not None)
        values = {layer.weights: weights + (layer.ungrouped(change) if change.size else 0)}
        if bias:
            values[bias] = pruned.value(bias) + shift * attributes_of(node).get("alpha", 1)
        for tensor, value in values.items():
            student.assign(tensor, value := value.astype(np.float32))
            stored[tensor].CopyFrom(numpy_helper.from_array(value, tensor))


def _stream(network: Network, name: str) -> str | None:
    """The tensor that the layer's result is added to, and is used for nothing else."""
    last, _ = network.bias_add(name) or (name, "")
    result = network.nodes[last].output[0]
    consumers = [network.nodes[consumer] for consumer in network.consumers[result]]
    if [node.op_type for node in consumers] != ["Add"] or result in network.outputs:
        return None
    if attributes_of(network.nodes[name]).get("alpha", 1) != 1:
        return None
    shape = network.tensors[result].shape
    streams = (x for x in consumers[0].input if x != result and network.is_activation(x))
    return next((x for x in streams if network.tensors[x].shape == shape), None)


def _own_bias(network: Network, name: str, stored: Mapping[str, onnx.TensorProto]) -> str | None:
    """The layer's bias, if it can be changed without affecting anything else."""
    node, (_, added) = network.nodes[name], network.bias_add(name) or ("", "")
    bias = next(iter(node.input[2:]), added)
    if bias not in stored or len(network.consumers[bias]) != 1 or bias in network.outputs:
        return None
    is_per_channel = stored[bias].dims[-1:] == [network.layers[name].output_channels]
    return bias if is_per_channel and attributes_of(node).get("beta", 1) == 1 else None


def _observe(
    inputs: Iterable[tuple[tuple[Array, Array], Array | None, Array | None]],
    batches: int,
    node: onnx.NodeProto,
    layer: Layer,
    weights: Array,
    target: Array,
) -> list[Moments]:
    """For each convolution group, the moments of the layer's input features and output errors.

    For each batch, `inputs` has the pruned and the exact input, the error of any stream, and any
    weights of the rows.
    """
    new, old = (x.reshape(*x.shape[:2], -1).mT for x in map(layer.grouped, (weights, target)))
    features = new.shape[1] if new.shape[1] <= MAX_FEATURES else 0  # 0 fits only the bias.
    moments, random = [Moments(node.input[0], features) for _ in new], np.random.default_rng(0)
    for pair, drift, tokens in inputs:
        windows = [_windows(x, node, layer, weights.shape[2:]) for x in pair]
        positions = windows[0].shape[: -1 - len(weights.shape[2:])]
        chosen = sample_rows(int(np.prod(positions)), batches, random)
        rows = np.unravel_index(chosen, positions)
        shape = len(rows[0]), layer.groups, -1
        pruned, exact = (x[rows].reshape(shape).swapaxes(0, 1) for x in windows)
        errors = exact @ old - pruned @ new
        if drift is not None:
            errors += np.atleast_2d(drift)[rows].reshape(shape).swapaxes(0, 1)
        columns = np.concatenate([pruned[..., :features], errors], 2)
        for group, values in zip(moments, columns, strict=True):
            group.add(values, None if tokens is None else tokens[chosen])
    return moments


def _windows(x: Array, node: onnx.NodeProto, layer: Layer, size: tuple[int, ...]) -> Array:
    """im2col, as a view `[*position, channel, *tap]`."""
    if not size:
        return np.atleast_2d(np.moveaxis(x, layer.channel_axis, -1))
    attributes, space = attributes_of(node), tuple(range(2, x.ndim))
    dilations = attributes.get("dilations") or [1] * len(size)
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(size, dilations, strict=True)]
    pads = np.reshape(attributes.get("pads") or [0] * 2 * len(size), (2, -1)).T
    strides = np.array(attributes.get("strides") or [1] * len(size))
    if (mode := attributes.get("auto_pad", "")).startswith("SAME"):
        total = np.maximum(spans - (np.array(x.shape[2:]) - 1) % strides - 1, 0)
        before = (total + (mode == "SAME_LOWER")) // 2
        pads = np.stack([before, total - before], 1)
    padded = np.pad(x, [(0, 0), (0, 0), *pads]) if pads.any() else x
    windows: Any = np.lib.stride_tricks.sliding_window_view(padded, spans, space)
    taps: Array = windows[(..., *(slice(None, None, step) for step in (*strides, *dilations)))]
    return np.moveaxis(taps, 1, x.ndim - 1)


def _solve(groups: list[Moments], damping: float, has_bias: bool) -> tuple[Array, Array]:
    """Ridge regression for the change in the weights, as `[group, output, feature]`, and the bias.

    Damping the change, not the weights, means that scant data leaves the weights as they were.
    """
    changes, shifts = [], []
    for moments in groups:
        count, mean, products = moments.features, moments.mean, moments.covariance
        products = products if has_bias else products + np.outer(mean[:count], mean)
        gram, diagonal = products[:, :count], np.diag(products[:, :count])
        ridge = damping * (1 + _SCARCITY * count / moments.count)
        gram[np.diag_indices(count)] += ridge * (diagonal + diagonal.sum() / (count or 1)) + 1e-20
        changes.append(change := np.linalg.solve(gram, products[:, count:]).T)
        shifts.append(mean[count:] - change @ mean[:count])
    return np.stack(changes), np.concatenate(shifts)
