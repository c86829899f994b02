"""Running a model a few nodes at a time on all the data. Live tensors are spooled to disk."""

from __future__ import annotations

from collections.abc import Iterator

from onnx import numpy_helper

from kilnc.base.dtypes import Array
from kilnc.base.target import find_target
from kilnc.compiler.job import Job
from kilnc.compiler.kernel import compiling
from kilnc.compiler.onnx import SourceModel
from kilnc.compression.data.samples import Arrays, Samples, Spool
from kilnc.compression.graph.execution import compile_model
from kilnc.partition.dataflow import DataflowGraph
from kilnc.partition.node_sets import node_range
from kilnc.partition.typed_graph import TypedGraph
from kilnc.runtime.backends import NATIVE


class LayerwiseRunner:
    def __init__(self, source: SourceModel, samples: Samples, threads: int) -> None:
        with compiling():
            job = Job(source, samples.shapes, find_target("host", threads))
            self._graph = TypedGraph(job, [], frozenset())
        self._flow = DataflowGraph(self._graph, lambda _: frozenset([NATIVE]))
        self._threads, self._done = threads, 0
        self._values = Spool(batch.feeds for batch in samples)
        self.order = {site.node.output[0]: at for at, site in enumerate(self._flow.sites)}

    def assign(self, weight: str, value: Array) -> None:
        """Replaces a weight, for the nodes that have yet to run."""
        self._graph.weights[weight] = numpy_helper.from_array(value, weight)

    def has(self, tensor: str) -> bool:
        """Whether a tensor that later nodes consume has been computed."""
        return self.order.get(tensor, -1) < self._done

    def before(self, result: str, tensor: str) -> Iterator[Array]:
        """Runs up to the producer of `result`, and yields its operand `tensor` for each batch."""
        flow, end = self._flow, self.order[result]
        if end > self._done:
            subgraph = flow.subgraph(node_range(self._done, end)).model()
            model = compile_model(SourceModel(subgraph, "The model"), {}, self._threads)
            live, _ = flow.boundary(node_range(end, len(flow.sites)))

            def advanced(values: Arrays) -> Arrays:
                values |= model.run({spec.name: values[spec.name] for spec in model.inputs})
                return {name: values[name] for name in live}

            self._values, self._done = Spool(map(advanced, self._values)), end
        return (values[tensor] for values in self._values)
