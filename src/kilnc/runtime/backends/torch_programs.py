"""An ONNX model as a function of PyTorch's tensors."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor

from kilnc.runtime.backends.torch_operators import TABLE, attributes_of


class Program:
    """The nodes must be in an order in which they can run. Those of constants run only once."""

    def __init__(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        self.constants = {x.name: torch.tensor(numpy_helper.to_array(x)) for x in graph.initializer}
        self._outputs, self._steps = [one.name for one in graph.output], []
        last_reader = {name: node for node in graph.node for name in node.input}
        for node in graph.node:
            function = partial(TABLE[node.op_type], **attributes_of(node))
            spent = {x for x in node.input if x and last_reader[x] is node} - {*self._outputs}
            step = function, list(node.input), list(node.output), spent
            if all(name in self.constants for name in node.input if name):
                _run(self.constants, *step)
            else:
                self._steps.append(step)

    def __call__(self, feeds: Mapping[str, Tensor]) -> list[Tensor]:
        values = {**self.constants, **feeds}
        for step in self._steps:
            _run(values, *step)
        return [values[name] for name in self._outputs]


def _run(
    values: dict[str, Tensor],
    function: partial[Tensor | list[Tensor]],
    inputs: list[str],
    outputs: list[str],
    spent: set[str],
) -> None:
    results = function(*(values[name] if name else None for name in inputs))
    values.update(zip(outputs, [results] if isinstance(results, Tensor) else results, strict=True))
    for name in spent:
        del values[name]
