"""The `state` and `last_position` options, checked against a model's inputs and outputs."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from copy import deepcopy
from dataclasses import replace

import onnx

from kilnc.base import dims
from kilnc.base.errors import InputError, unknown
from kilnc.compiler.graph.nodes import Graph
from kilnc.compiler.onnx.builders import sliced
from kilnc.compiler.onnx.inputs import declared_shape
from kilnc.compiler.onnx.protos import required_inputs
from kilnc.compiler.onnx.source import SourceModel

# Words that say which side of a call a tensor is on.
_SIDES = re.compile(
    r"(?:past|present)(?:_key_values?)?|(?<![a-z])(?:in|out|input|output|new|next|prev|init|old)(?![a-z])"
)


def state_pairs(model: onnx.ModelProto, state: Mapping[str, str] | str | None) -> dict[str, str]:
    """Each state input's name, with that of the output that is fed back to it."""
    sides = required_inputs(model), model.graph.output
    inputs, outputs = ({info.name: info for info in infos} for infos in sides)
    if state is None:
        return {}
    if state == "auto":
        stems = {_stem(name, final): name for final in (True, False) for name in outputs}
        found = ((name, stems.get(_stem(name))) for name in inputs if _stem(name))
        if pairs := {x: y for x, y in found if y and _fits(inputs[x], outputs[y])}:
            return pairs
        raise InputError(
            "No output is named like an input, as present.0.key is like past_key_values.0.key. "
            "Name the pairs: state={'input': 'output'}, or --state input=output."
        )
    if not isinstance(state, Mapping):
        raise InputError(
            f"`state` must be 'auto', or a dictionary from input to output, not {state!r}."
        )
    for past, present in state.items():
        for noun, name, known in ("input", past, inputs), ("output", present, outputs):
            if not isinstance(name, str) or name not in known:
                raise InputError(f"Cannot apply `state`. {unknown(noun, name, known)}")
        if not _fits(inputs[past], outputs[present]):
            raise InputError(
                f"Output {present!r} cannot be fed back to input {past!r}: "
                "their types or shapes differ."
            )
    return dict(state)


def without_eviction(source: SourceModel, state: Collection[str] | None = None) -> SourceModel:
    """A stream's cache grows, so windowed attention need not evict from it. Its mask remains.

    By default any input may be such a cache, as in compression, whose samples start with none.
    """
    state = {x.name for x in source.proto.graph.input} if state is None else state
    if not any(x.i for x in _evictions(source.proto, state).values()):
        return source
    for attribute in _evictions(proto := deepcopy(source.proto), state).values():
        attribute.i = 0
    return replace(source, proto=proto)


def restore_eviction(proto: onnx.ModelProto, original: onnx.ModelProto) -> None:
    """Undoes that, in a model that was made from the result."""
    inputs = {x.name for x in original.graph.input}
    before = _evictions(original, inputs)
    for name, attribute in _evictions(proto, inputs).items():
        attribute.i = before.get(name, attribute).i


def _evictions(proto: onnx.ModelProto, state: Collection[str]) -> dict[str, onnx.AttributeProto]:
    """By the name of each node's last output."""
    nodes = (node for node in proto.graph.node if any(name in state for name in node.input))
    return {n.output[-1]: x for n in nodes for x in n.attribute if x.name == "sliding_window_cache"}


def _stem(name: str, is_final: bool = False) -> str:
    """A recurrent network's final state ends in n, as `hn` does, and its first one may in 0."""
    stem = re.sub(r"[\W_]", "", _SIDES.sub("", name.lower()))
    return re.sub("^([hc])0$", r"\1", stem.removesuffix("n") if is_final else stem)


def _fits(past: onnx.ValueInfoProto, present: onnx.ValueInfoProto) -> bool:
    old, new = map(declared_shape, (past, present))
    if present.type.tensor_type.elem_type not in (0, past.type.tensor_type.elem_type):
        return False
    if old is None or new is None:
        return True
    pairs = zip(old, new, strict=False)
    return len(old) == len(new) and all(a == b or str in (type(a), type(b)) for a, b in pairs)


def with_last_position(graph: Graph, name: str | None) -> Graph:
    """Cuts `[batch, length, ...]` to its last position. Slice hoisting then spares the others."""
    if name is None:
        return graph
    if not isinstance(name, str) or name not in graph.outputs:
        raise InputError(f"Cannot apply `last_position`. {unknown('output', name, graph.outputs)}")
    if (node := graph.outputs[name]).rank < 2:
        raise InputError(f"Cannot apply `last_position`. Output {name!r} has no second axis.")
    length = node.shape[1]
    needed = dims.Requirement(dims.at_least(length, 1), "There is no last position.")
    outputs = {**graph.outputs, name: sliced(node, 1, length - 1, 1)}
    return replace(graph, outputs=outputs, requirements=(*graph.requirements, (name, needed)))
