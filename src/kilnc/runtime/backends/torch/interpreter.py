"""An ONNX model as a function of PyTorch's tensors."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor

from kilnc.runtime.backends.torch.operators import TABLE, attributes_of

# Operands after the first are read as Python numbers. On a GPU, that would stall the stream.
_HAVE_SHAPE_OPERANDS = (
    *("Clip", "Expand", "Pad", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Tile", "TopK"),
    *("Trilu", "Unsqueeze", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"),
)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    usual = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(usual)


class Interpreter:
    """Runs a topologically sorted graph. Nodes with only constant inputs are folded up front."""

    def __init__(
        self,
        model: onnx.ModelProto,
        outputs: Sequence[str] = (),
        variables: Container[str] = (),
        table: Mapping[str, Callable[..., Any]] = TABLE,
        device: str = "cpu",
    ) -> None:
        """`outputs` default to the model's. `variables` are weights that the caller will feed."""
        graph = model.graph
        stored = (x for x in graph.initializer if x.name not in variables)
        self.constants = {x.name: torch.tensor(numpy_helper.to_array(x)) for x in stored}
        self._outputs = outputs or [info.name for info in graph.output]
        self._steps: list[tuple[Any, list[str], list[str], set[str]]] = []
        nodes, needed = list(graph.node), set[str]()  # Constants that calls read are kept.
        data = set[str]()  # Operands that belong on the device.
        last_reader = {name: node for node in nodes for name in node.input}
        for node in nodes:
            function = partial(table[node.op_type], **attributes_of(node))
            last_uses = {x for x in node.input if x and last_reader[x] is node} - {*self._outputs}
            step = function, list(node.input), list(node.output), last_uses
            if all(name in self.constants for name in node.input if name):
                _run(self.constants, *step[:-1], last_uses - needed)
            else:
                needed.update(node.input)
                data.update(node.input[: 1 if node.op_type in _HAVE_SHAPE_OPERANDS else None])
                self._steps.append(step)
        self._device = None if device == "cpu" else torch.device(device)
        for name in data.intersection(self.constants) if self._device else ():
            self.constants[name] = self.constants[name].to(self._device)

    def __call__(self, feeds: Mapping[str, Tensor]) -> list[Tensor]:
        values = {**self.constants, **feeds}
        for step in self._steps:
            _run(values, *step)
            for name in step[2] if self._device else ():  # A shape, say, is made on the CPU.
                values[name] = values[name].to(self._device)
        return [values[name] for name in self._outputs]


def _run(
    values: dict[str, Tensor],
    function: partial[Tensor | list[Tensor]],
    inputs: list[str],
    outputs: list[str],
    last_uses: set[str],
) -> None:
    results = function(*(values[name] if name else None for name in inputs))
    values.update(zip(outputs, [results] if isinstance(results, Tensor) else results, strict=True))
    for name in last_uses:
        del values[name]
