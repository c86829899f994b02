"""A model and the options to compile it with, checked once."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kilnc import frontend, pipeline
from kilnc.dtypes import Array
from kilnc.errors import UnsupportedError
from kilnc.frontend.inputs import Shapes
from kilnc.graph.constants import Evaluator
from kilnc.kernels import Progress
from kilnc.runtime.pool import thread_count
from kilnc.target import Target, find_target

# Expressions are interned in one table, and LLVM runs on one thread at a time anyway.
_lock = threading.RLock()


@dataclass(frozen=True)
class Job:
    source: frontend.Source
    shapes: Shapes
    target: Target

    @staticmethod
    def of(
        model: frontend.ModelSource,
        shapes: Shapes | None = None,
        target: str = "host",
        precision: str = "f32",
        threads: int | None = None,
        backends: Sequence[str] | None = None,
    ) -> Job:
        if precision != "f32":
            raise UnsupportedError(f"The precision {precision!r} is not supported. Use 'f32'.")
        if backends is not None and backends not in ("native", ["native"], ("native",)):
            raise UnsupportedError(f"The backends {backends!r} are not supported. Use ['native'].")
        described = find_target(str(target).lower(), thread_count(threads))
        return Job(frontend.read_source(model), {} if shapes is None else shapes, described)

    def run(
        self,
        values: Mapping[str, Array] | None = None,
        overridden: frozenset[str] = frozenset(),
        progress: Progress = lambda *_: None,
    ) -> pipeline.Compilation:
        """Raises `NeedsValues` if `values` lacks an input whose contents decide a shape."""
        folded = [
            name for name in frontend.optional_inputs(self.source.proto) if name not in overridden
        ]
        with _lock:
            evaluator = Evaluator(self.target.threads)
            imported = frontend.import_model(
                self.source, self.shapes, evaluator, values, overridden
            )
            return pipeline.compile_graph(
                imported.graph, self.target, evaluator, imported.nodes, folded, progress
            )
