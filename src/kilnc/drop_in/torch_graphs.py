"""One of PyTorch's traced graphs, with one set of weights, by way of ONNX to a compiled model."""

from __future__ import annotations

import logging
import tempfile
import warnings
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kilnc import api
from kilnc.dtypes import Array
from kilnc.errors import InputError, UnsupportedError
from kilnc.report.racing import TOLERANCES, relative_error
from kilnc.runtime.arguments import bind_sizes, untyped_view

_TOLERANCE = 1e-2  # This check is for mistranslations. Roundings are far smaller.


@dataclass(frozen=True)
class Roles:
    """What each of a graph's arguments is, by position."""

    weights: list[int]
    inputs: dict[int, list[int]]  # With the axes whose lengths vary.
    lengths: dict[int, tuple[int, int]]  # Numbers that are the length of an input's axis.
    numbers: list[int]  # Any others. They are compiled in.

    @staticmethod
    def of(graph: torch.fx.GraphModule, examples: Sequence[Any]) -> Roles:
        traced = [x.meta.get("example_value") for x in graph.graph.find_nodes(op="placeholder")]
        roles, axes = Roles([], {}, {}, []), dict[str, tuple[int, int]]()
        for at, example in enumerate(examples):
            if _is_weight(example):
                roles.weights.append(at)
            elif isinstance(example, Tensor):
                shape = getattr(traced[at], "shape", ())
                varying = [x for x, size in enumerate(shape) if not str(size).isdecimal()]
                roles.inputs[at] = varying
                axes |= {str(shape[axis]): (at, axis) for axis in varying}
        for at, example in enumerate(examples):
            if str(traced[at]) in axes:
                roles.lengths[at] = axes[str(traced[at])]
            elif not isinstance(example, Tensor):
                roles.numbers.append(at)
        return roles

    def identity(self, arguments: Sequence[Any]) -> Hashable:
        return *[id(arguments[at]) for at in self.weights], *[arguments[at] for at in self.numbers]


def _is_weight(value: Any) -> bool:
    """A parameter or a module's buffer. One made in inference mode keeps no count of changes."""
    is_own = isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type")
    return is_own and not value.is_inference()


def _state(weight: Tensor | None) -> tuple[int, int] | None:
    return None if weight is None else (weight._version, weight.data_ptr())


class _Closed(torch.nn.Module):  # type: ignore[misc]
    """The graph as a module of its inputs alone, which gives only tensors and numbers."""

    def __init__(self, graph: torch.fx.GraphModule, roles: Roles, arguments: Sequence[Any]) -> None:
        super().__init__()
        self.graph, self.roles, self.arguments = graph, roles, list(arguments)
        for at in roles.weights:
            self.register_buffer(f"weight{at}", arguments[at].detach())
        for at in (*roles.weights, *roles.inputs):
            self.arguments[at] = None

    def forward(self, inputs: Sequence[Tensor]) -> list[Any]:
        arguments = dict(enumerate(self.arguments))
        arguments |= dict(zip(self.roles.inputs, inputs, strict=True))
        arguments |= {at: getattr(self, f"weight{at}") for at in self.roles.weights}
        arguments |= {at: arguments[x].shape[axis] for at, (x, axis) in self.roles.lengths.items()}
        return [one for one in self.graph(*arguments.values()) if one is not None]


class CompiledGraph:
    def __init__(
        self,
        graph: torch.fx.GraphModule,
        roles: Roles,
        arguments: Sequence[Any],
        options: Mapping[str, Any],
    ) -> None:
        """Raises if the graph cannot be compiled, or does not then give PyTorch's answer."""
        self._roles = roles
        self._weights = [weakref.ref(arguments[at]) for at in roles.weights]
        self._states = [_state(arguments[at]) for at in roles.weights]
        with torch.inference_mode(False), torch.no_grad():
            copies = [x.detach().clone() if isinstance(x, Tensor) else x for x in arguments]
            expected, is_random = _try_out(graph, copies)
            self._kinds = [Tensor if isinstance(x, Tensor) else type(x) for x in expected]
            with tempfile.TemporaryDirectory(prefix="kilnc-") as folder:
                _export(_Closed(graph, roles, copies), copies, path := Path(folder, "graph.onnx"))
                self._model = api.compile(path, **options)
        self._places = {f"input{at}": at for at in roles.inputs}
        if not is_random:
            self._check(self(arguments), expected, options.get("precision") == "bf16")

    def _check(self, ours: Sequence[Any], expected: Sequence[Any], is_rounded: bool) -> None:
        pairs = (pair for pair in zip(ours, expected, strict=True) if pair[1] is not None)
        for one, other in (map(torch.as_tensor, pair) for pair in pairs):
            if (one.dtype, one.shape) != (other.dtype, other.shape):
                raise UnsupportedError(
                    f"it would give {one.dtype} of {one.shape} for {other.shape}."
                )
            is_narrow = is_rounded or other.dtype.itemsize < 4
            error = relative_error([one.double().numpy()], [other.double().numpy()])
            if other.is_floating_point() and error > _TOLERANCE + TOLERANCES["bf16"] * is_narrow:
                raise UnsupportedError(f"its answer would be {error:.0e} off PyTorch's.")

    def is_fresh(self) -> bool:
        return [_state(weight()) for weight in self._weights] == self._states

    def serves(self, arguments: Sequence[Any]) -> bool:
        """The exporter may have fixed a length that the trace left open."""
        specs = self._model.inputs
        try:
            if any(self._roles.inputs.values()):
                bind_sizes(specs, [arguments[self._places[spec.name]].shape for spec in specs])
        except InputError:
            return False
        return self.is_fresh()

    def __call__(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        names = (spec.name for spec in self._model.inputs)
        feeds = {name: _as_array(arguments[self._places[name]]) for name in names}
        results = iter(self._model.run(feeds).values())
        return tuple(_as_kind(kind, results) for kind in self._kinds)


def _as_array(tensor: Tensor) -> Array:
    return untyped_view(tensor.detach().resolve_neg(), "An input")


def _as_kind(kind: type, results: Iterator[Array]) -> Any:
    if kind is type(None):
        return None
    if kind is not Tensor:
        return kind(next(results).item())
    if (array := next(results)).dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _try_out(graph: torch.fx.GraphModule, copies: Sequence[Any]) -> tuple[Sequence[Any], bool]:
    """PyTorch's own answer, and whether it drew random numbers. Side effects are refused."""
    tensors = [x for x in copies if isinstance(x, Tensor)]
    if elsewhere := [x.device for x in tensors if x.device.type != "cpu"]:
        raise UnsupportedError(f"it has a tensor on {elsewhere[0]}.")
    states, seed = list(map(_state, tensors)), torch.get_rng_state()
    try:
        results = graph(*copies)
        is_random = not seed.equal(torch.get_rng_state())
    finally:
        torch.set_rng_state(seed)
    if list(map(_state, tensors)) != states:
        raise UnsupportedError("it changes an input or a buffer in place.")
    given = {x.untyped_storage().data_ptr() for x in tensors} - {0}
    if any(isinstance(x, Tensor) and x.untyped_storage().data_ptr() in given for x in results):
        raise UnsupportedError("it gives a view of an input.")
    return results, is_random


def _export(module: _Closed, arguments: Sequence[Any], path: Path) -> None:
    inputs = module.roles.inputs
    varying = [dict.fromkeys(axes, torch.export.Dim.AUTO) or None for axes in inputs.values()]
    options: dict[str, Any] = {
        "dynamo": False
    }  # The older exporter is trusted with fixed sizes only.
    if find_spec("onnxscript"):
        # kilnc folds constants itself, and far sooner.
        options = {"dynamo": True, "optimize": False}
        options["dynamic_shapes"] = (varying,) if any(varying) else None
    examples, names = [arguments[at].contiguous() for at in inputs], [f"input{at}" for at in inputs]
    with _quiet():
        torch.onnx.export(
            module, (examples,), str(path), input_names=names, verbose=False, **options
        )


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter's remarks are about a module that the user never wrote."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
