"""A model with a switch for each of many edits, so that one compilation can try them all."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx

from kilnc.base.dtypes import Array
from kilnc.compiler.onnx import SourceModel
from kilnc.compression.data.samples import Samples, Spool
from kilnc.compression.graph.builder import ModelBuilder
from kilnc.compression.graph.execution import compile_model
from kilnc.measure.accuracy import largest_ratio, squared_norms

_MAX_ERROR = 1e3  # Of a ruined model, in place of infinity.


class SwitchedModel:
    def __init__(self, builder: ModelBuilder, switches: str, count: int, samples: Samples) -> None:
        """`switches` is the input of `count` booleans that `builder` has added."""
        network, proto = builder.network, builder.model()
        del proto.graph.output[:]
        logits = dict.fromkeys(map(network.logits, network.outputs))
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in logits)
        source = SourceModel(proto, "The model")
        self._model = compile_model(source, samples.shapes, network.threads)
        self._switches, self._count = switches, count
        self._feeds = Spool(batch.feeds for batch in samples)
        self._exact = Spool(self._outputs([]))

    def error(self, turned_on: Iterable[int]) -> float:
        """The logits' relative error, against those with all switches off."""
        pairs = zip(self._outputs(turned_on), self._exact, strict=True)
        squares = [[squared_norms(new[name], old[name]) for name in old] for new, old in pairs]
        return min(largest_ratio(np.sum(squares, 0)), _MAX_ERROR)

    def _outputs(self, turned_on: Iterable[int]) -> Iterable[dict[str, Array]]:
        setting = np.isin(np.arange(self._count), list(turned_on))
        return (self._model.run({**feeds, self._switches: setting}) for feeds in self._feeds)
