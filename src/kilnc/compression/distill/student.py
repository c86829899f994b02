"""An ONNX model that PyTorch can train. Rounding uses the straight-through estimator."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor

from kilnc.base.errors import UnsupportedError
from kilnc.compiler.onnx import SourceModel
from kilnc.compiler.onnx.protos import node_name, operator_name
from kilnc.compression.data.samples import Arrays
from kilnc.runtime.backends.torch.interpreter import Interpreter
from kilnc.runtime.backends.torch.operators import TABLE, takes

# The trainable operands. A batch norm's statistics and quantization scales stay frozen.
_TRAINABLE = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm"), slice(1, 3)),
    **{f"{kind}Normalization": slice(1, 3) for kind in ("Batch", "Instance", "Layer")},
    **dict.fromkeys(("Add", "Mul", "MatMul", "PRelu"), slice(0, 2)),
}
_PASS_THROUGH = ("DequantizeLinear", "Identity", "Reshape", "Transpose")


def _rounded(x: Tensor, low: float, high: float) -> Tensor:
    x = x.clamp(low, high)
    return x + (x.round() - x).detach()


def _channels_last(x: Tensor) -> Tensor:
    """PyTorch's convolutions keep their input's layout, and are fastest in this one."""
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def _along(values: Tensor, x: Tensor, axis: int) -> Tensor:
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if values.ndim else values


def _quantize(x: Tensor, scale: Tensor, zero: Tensor, *, axis: int = 1) -> Tensor:
    """The integers stay in float, for their gradients."""
    limits, zero = torch.iinfo(zero.dtype), _along(zero, x, axis).float()
    steps = x / _along(scale, x, axis)
    return (steps + (steps.round() - steps).detach() + zero).clamp(limits.min, limits.max)


def _dequantize(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1) -> Tensor:
    return (x.float() - (0 if zero is None else _along(zero, x, axis))) * _along(scale, x, axis)


def _quantize_dynamically(x: Tensor) -> list[Tensor]:
    low, high = x.detach().min().clamp(max=0), x.detach().max().clamp(min=0)
    scale = ((high - low) / 255).clamp(min=1e-30)
    zero = (-low / scale).round().to(torch.uint8)
    return [_quantize(x, scale, zero), scale, zero]


_TABLE: dict[str, Callable[..., Tensor | list[Tensor]]] = {
    **TABLE,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "QuantizeLinear": _quantize,
}


def check_operators(source: SourceModel) -> None:
    if unsupported := [x for x in source.nodes.values() if x.domain or not takes(x, _TABLE)]:
        listed = {operator_name(node): node_name(node) for node in reversed(unsupported)}
        raise UnsupportedError(
            "Distillation does not support these nodes' operators or attributes: "
            + ", ".join(f"{name!r} ({operator})" for operator, name in listed.items())
        )


class Student:
    def __init__(self, proto: onnx.ModelProto, tensors: Sequence[str]) -> None:
        """A call returns `tensors`. Integer weights are trained in units of their scale."""
        self._proto, self._tensors = proto, tensors
        stored = {tensor.name: tensor for tensor in proto.graph.initializer}
        arrays = {name: numpy_helper.to_array(stored[name]) for name in _trainable(proto.graph)}
        self.weights = {k: torch.tensor(np.float32(x)).requires_grad_() for k, x in arrays.items()}
        self._types = {name: array.dtype for name, array in arrays.items()}
        integers = {name: array for name, array in arrays.items() if array.dtype.kind != "f"}
        self._limits = {name: (int(x.min()), int(x.max())) for name, x in integers.items()}
        self.scales = {
            node.input[0]: float(numpy_helper.to_array(stored[node.input[1]]).mean())
            for node in proto.graph.node
            if node.op_type == "DequantizeLinear" and node.input[0] in self._limits
        }
        self._interpreter = Interpreter(proto, tensors, self.weights, _TABLE)

    def _values(self) -> dict[str, Tensor]:
        rounded = {name: _rounded(self.weights[name], *ends) for name, ends in self._limits.items()}
        return self.weights | rounded

    def __call__(self, feeds: Arrays) -> dict[str, Tensor]:
        given = {name: _channels_last(torch.tensor(array)) for name, array in feeds.items()}
        return dict(zip(self._tensors, self._interpreter(given | self._values()), strict=True))

    def snapshot(self) -> Arrays:
        return {name: weight.detach().numpy().copy() for name, weight in self.weights.items()}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, weight in self.weights.items():
            weight.detach().copy_(torch.from_numpy(arrays[name]))

    def model(self) -> onnx.ModelProto:
        model, values = deepcopy(self._proto), self._values()
        for tensor in model.graph.initializer:
            if (name := tensor.name) in values:
                array = values[name].detach().numpy()
                array = array.round() if name in self._limits else array
                tensor.CopyFrom(numpy_helper.from_array(array.astype(self._types[name]), name))
        return model


def _trainable(graph: onnx.GraphProto) -> Iterator[str]:
    """Embedding tables stay frozen, since the data reaches too few of their rows."""
    producers = {node.output[0]: node for node in graph.node}
    tables = {node.input[0] for node in graph.node if node.op_type == "Gather"}
    found: dict[str, bool] = {}
    for node in graph.node:
        for name in node.input[_TRAINABLE.get(node.op_type, slice(0))]:
            is_quantized = False
            while name in producers and producers[name].op_type in _PASS_THROUGH:
                is_quantized |= producers[name].op_type == "DequantizeLinear"
                name = producers[name].input[0]
            found[name] = is_quantized or found.get(name, False)
    for tensor in graph.initializer:
        if tensor.name in found and tensor.name not in tables and np.prod(tensor.dims) > 1:
            is_float = tensor.data_type == onnx.TensorProto.FLOAT
            # A tensor with huge values is an attention mask.
            if found[tensor.name] or (is_float and abs(numpy_helper.to_array(tensor)).max() < 1e4):
                yield tensor.name
