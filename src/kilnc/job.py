"""A model and the options to compile it with, checked once."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass

from kilnc import dtypes, frontend, pipeline
from kilnc.dtypes import Array
from kilnc.errors import KilnWarning, UnsupportedError
from kilnc.frontend.inputs import Shapes
from kilnc.graph.constants import Evaluator
from kilnc.kernels import Progress, compiling
from kilnc.kernels.records import UNTUNED, RecordsPath, Winners
from kilnc.runtime.pool import thread_count
from kilnc.target import LEVELS, Target, find_target


@dataclass(frozen=True)
class Job:
    source: frontend.Source
    shapes: Shapes
    target: Target
    bfloat16: bool = False
    literal: bool = False  # Quantized operators run as they are defined, with no integer kernels.
    winners: Winners = UNTUNED

    @staticmethod
    def of(
        model: frontend.ModelSource,
        shapes: Shapes | None = None,
        target: str = "host",
        precision: str = "f32",
        threads: int | None = None,
        records: RecordsPath | Winners = None,
    ) -> Job:
        if precision not in ("f32", "bf16"):
            raise UnsupportedError(f"Unknown precision {precision!r}. Use 'f32' or 'bf16'.")
        name, bfloat16 = str(target).lower(), precision == "bf16"
        source = frontend.read_source(model)
        narrow = [dtypes.bfloat16] * bfloat16 + [dtypes.uint8] * frontend.is_quantized(source.proto)
        described = find_target(name, thread_count(threads), narrow)
        if bfloat16 and not described.has_bfloat16:
            warnings.warn(_without_bfloat16(name), KilnWarning, stacklevel=3)
        shapes = {} if shapes is None else shapes
        winners = records if isinstance(records, Winners) else Winners.stored(records, described)
        return Job(source, shapes, described, bfloat16 and described.has_bfloat16, winners=winners)

    def run(
        self,
        values: Mapping[str, Array] | None = None,
        overridden: frozenset[str] = frozenset(),
        progress: Progress = lambda *_: None,
        may_specialise: bool = True,
    ) -> pipeline.Compilation:
        """Raises `NeedsValues` if `values` lacks an input whose contents decide a shape."""
        folded = [
            name for name in frontend.optional_inputs(self.source.proto) if name not in overridden
        ]
        with compiling():
            evaluator = Evaluator(self.target.threads)
            imported = frontend.import_model(
                self.source, self.shapes, evaluator, values, overridden, may_specialise
            )
            return pipeline.compile_graph(
                imported.graph,
                self.target,
                self.bfloat16,
                evaluator,
                imported.nodes,
                folded,
                progress,
                self.literal,
                self.winners,
            )


def _without_bfloat16(target: str) -> str:
    lacking = "This CPU" if target == "host" else f"The target {target}"
    able = " and ".join(level.name for level in LEVELS if level.has_bfloat16)
    return (
        f"{lacking} has no bfloat16 dot instruction, so the model is compiled in f32. "
        f"The targets {able} have one."
    )
