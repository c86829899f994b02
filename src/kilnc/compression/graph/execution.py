"""Compiling a model for this machine, and probing its inner tensors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import replace

import onnx

from kilnc import te
from kilnc.base import dtypes
from kilnc.base.dtypes import Array
from kilnc.base.target import find_target
from kilnc.compiler.job import Job
from kilnc.compiler.onnx import SourceModel, is_quantized
from kilnc.compiler.onnx.inputs import Shapes
from kilnc.compression.graph.network import Network
from kilnc.runtime import NativeModel

View = tuple[str, int]  # A tensor, and which of its axes to move to the end.


def compile_model(
    source: SourceModel,
    shapes: Shapes,
    threads: int,
    fake_quantize: bool = False,
    target: str = "host",
) -> NativeModel:
    narrow = [dtypes.uint8] * is_quantized(source.proto)
    job = Job(source, shapes, find_target(target, threads, narrow), fake_quantize=fake_quantize)
    return NativeModel(job.run().artifact, threads)


class Probe:
    """A network compiled with extra outputs.

    Convolutions store their results channels-last, so a view in that order costs only a copy.
    """

    def __init__(
        self,
        network: Network,
        views: Iterable[View],
        shapes: Shapes,
        fake_quantize: bool = False,
        only: bool = False,
    ) -> None:
        """With `only`, the network's own outputs are not computed."""
        proto = deepcopy(network.source.proto)
        del proto.graph.output[: None if only else 0]
        self._names: dict[View, str] = {}
        for number, (tensor, last) in enumerate(dict.fromkeys(views)):
            name = self._names[tensor, last] = te.unused_name(f"probe{number}.", network.tensors)
            if order := list(range(network.tensors[tensor].rank)):
                order.append(order.pop(last))
            op_type = "Transpose" if order else "Identity"
            proto.graph.node.append(
                onnx.helper.make_node(op_type, [tensor], [name], perm=order or None)
            )
            proto.graph.output.append(onnx.ValueInfoProto(name=name))
        source = replace(network.source, proto=proto)
        self._model = compile_model(source, shapes, network.threads, fake_quantize)

    def __call__(self, feeds: Mapping[str, Array]) -> dict[View, Array]:
        outputs = self._model.run(feeds)
        return {view: outputs[name] for view, name in self._names.items()}
