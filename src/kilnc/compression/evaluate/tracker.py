"""The tracker finds where error comes from, by comparing tensors between three forms of a model.

*original* is the model as given. *compressed* is the new file with each operator run as ONNX
defines it. *compiled* is that file on integer kernels, as `kilnc.compile` runs it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from kilnc.base.dtypes import Array
from kilnc.base.errors import ConfigurationError, ModelError
from kilnc.base.progress import Progress
from kilnc.compiler.onnx import ModelSource, read_source
from kilnc.compiler.onnx.state import without_eviction
from kilnc.compression.config.configuration import Configuration, Strategy
from kilnc.compression.config.documents import Document
from kilnc.compression.config.methods import TRACKER, register_method
from kilnc.compression.config.rules import EXIT, Rule, Rules, Use, built_in
from kilnc.compression.data.files import MAX_SAMPLES, FileOptions
from kilnc.compression.data.processors import ProcessorSource
from kilnc.compression.data.reader import Data, read_samples
from kilnc.compression.data.samples import Samples
from kilnc.compression.data.signature import Signature
from kilnc.compression.graph.execution import Probe
from kilnc.compression.graph.network import Network
from kilnc.measure import accuracy
from kilnc.runtime.native.thread_pool import thread_count

_PAIRS = (("compressed", "original"), ("compiled", "original"), ("compiled", "compressed"))


@register_method("tracker", "relative_error")
def relative_error(tensor: Array, reference: Array) -> float:
    return accuracy.relative_error([tensor], [reference])


@register_method("tracker", "largest_error")
def largest_error(tensor: Array, reference: Array) -> float:
    """Matching infinities, as in a mask, are no error."""
    differs = tensor != reference
    return float(np.abs(tensor[differs] - reference[differs]).max(initial=0))


def track(
    original: ModelSource,
    compressed: ModelSource,
    data: Data,
    tensors: Sequence[str] | None = None,
    config: Document | None = None,
    *,
    processor: ProcessorSource | None = None,
    column: str | Sequence[str] | None = None,
    max_samples: int = MAX_SAMPLES,
    threads: int | None = None,
    progress: Progress = lambda *_: None,
) -> list[dict[str, Any]]:
    """Compare the tensors that two models have in common, the worst layers first.

    Args:
        original: As for `compile`.
        compressed: From `compress` or from any other tool.
        data: As for `compress`, like `processor`, `column` and `max_samples`.
        tensors: The tensors to compare. By default the outputs, and each layer's result.
        config: Strategies for the tracker, which select tensors and say how to compare them.

    Returns:
        For each tensor its `tensor`, `node`, `operator` and `method`; its errors
        `compressed_to_original`, `compiled_to_original` and `compiled_to_compressed`; and `added`,
        the part of `compiled_to_original` that its inputs did not already have.
    """
    options = FileOptions(processor, column, max_samples=max_samples)
    sources = [without_eviction(read_source(model)) for model in (original, compressed)]
    samples = read_samples(data, Signature.of_source(sources[0]), options, progress)
    before, after = (Network(source, thread_count(threads), samples.shapes) for source in sources)
    strategies = Configuration(config, TRACKER).strategies(TRACKER)
    if tensors is not None:
        names = [tensors] if isinstance(tensors, str) else list(tensors)
        named = {"The tensors": Strategy(methods={"tensor": "relative_error"}, tensor_names=names)}
        strategies = (named if names else {}) | strategies
    rules = _select(before, after, strategies, only_named=tensors is not None)
    errors = _compare(before, after, rules, samples, progress)
    added = _added_errors(
        before, {name: row["compiled_to_original"] for name, row in errors.items()}
    )
    return [
        {
            "tensor": name,
            "node": before.producers[name],
            "operator": before.nodes[before.producers[name]].op_type,
            "method": str(rules[name]),
            "added": added[name],
            **errors[name],
        }
        for name in sorted(rules, key=lambda name: -added[name])
    ]


def _counterpart(before: Network, after: Network, name: str) -> str:
    """The tensor itself, or what its node produces with a gain and a shift folded into it."""
    node = after.nodes.get(before.producers[name])
    is_folded = name not in after.tensors and before.tensors[name].rank > 2
    return node.output[0] if node and is_folded else name


def _unfolded(values: Array, original: Array) -> Array:
    """Undoes each channel's gain and shift, which least squares finds."""
    if values.shape != original.shape:
        return values
    mean = partial(np.mean, axis=(0, *range(2, values.ndim)), keepdims=True)
    centred = values - mean(values)
    gain = mean(centred * original) / np.maximum(mean(centred * centred), 1e-30)
    return np.asarray(centred * gain + mean(original))


def _select(
    before: Network, after: Network, strategies: dict[str, Strategy], only_named: bool
) -> dict[str, Rule]:
    uses = []
    for name, producer in before.producers.items():
        twin = _counterpart(before, after, name)
        is_common = before.is_activation(name) and after.is_activation(twin)
        if is_common and before.tensors[name].rank == after.tensors[twin].rank:
            consumer = EXIT if name in before.outputs else None
            types = ("output",) if consumer or producer in before.layers else ()
            uses.append(Use(name, "output", ("track",), consumer, before.node_ref(producer), types))
    if not uses:
        raise ModelError("The two models share no float32 tensor names, so none can be compared.")
    given, rules = Rules(TRACKER, strategies, uses, before.names), {}
    for use in uses:
        default = (
            built_in(TRACKER, "relative_error") if use.default_types and not only_named else None
        )
        if (rule := given.winner(use, "track") or default) and not rule.skips:
            rules[use.tensor] = rule
    if not rules:
        raise ConfigurationError("`tensors` and the strategies select no tensor to track.")
    return rules


def _compare(
    before: Network, after: Network, rules: dict[str, Rule], samples: Samples, progress: Progress
) -> dict[str, dict[str, float]]:
    progress("Compiling", 0, 1)
    twins = {name: _counterpart(before, after, name) for name in rules}
    views = [(twin, -1) for twin in twins.values()]
    probes = {
        "original": Probe(before, [(name, -1) for name in rules], samples.shapes),
        "compressed": Probe(after, views, samples.shapes, fake_quantize=True),
        "compiled": Probe(after, views, samples.shapes),
    }
    errors = {name: {f"{form}_to_{base}": 0.0 for form, base in _PAIRS} for name in rules}
    for batch in samples.with_progress(progress, "Comparing"):
        probed = {form: probe(batch.feeds) for form, probe in probes.items()}
        for view, (name, rule) in zip(views, rules.items(), strict=True):
            tensors = {"original": probed["original"][name, -1]}
            for form in "compressed", "compiled":
                found = probed[form][view]
                is_folded = twins[name] != name
                tensors[form] = _unfolded(found, tensors["original"]) if is_folded else found
            for form, base in _PAIRS:
                actual, exact = tensors[form], tensors[base]
                error = float(rule(actual, exact)) if actual.shape == exact.shape else math.inf
                errors[name][f"{form}_to_{base}"] += error / len(samples)
    return errors


def _added_errors(network: Network, errors: dict[str, float]) -> dict[str, float]:
    """Errors from different sources are independent, so it is their squares that add up."""
    carried: dict[str, float] = {}
    added = {}
    for node in network.nodes.values():
        inherited = max((carried.get(name, 0) for name in node.input), default=0)
        for name in node.output:
            carried[name] = errors.get(name, inherited)
            excess = np.nan_to_num(carried[name] ** 2 - inherited**2, posinf=math.inf)
            added[name] = math.sqrt(max(excess, 0))
    return added
