"""`Job`: the compiler's entry point, from a model and its options to a native artifact."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from kilnc.base import dims, dtypes
from kilnc.base.dtypes import Array
from kilnc.base.errors import InternalError, KilnWarning, ModelError, UnsupportedError, brief
from kilnc.base.progress import Progress
from kilnc.base.target import LEVELS, TF32, Target, find_target, find_targets, rank_of
from kilnc.compiler import pipeline
from kilnc.compiler.graph.bufferize.constants import ConstantEvaluator
from kilnc.compiler.kernel import compiling
from kilnc.compiler.onnx import (
    ModelSource,
    SourceModel,
    declarations,
    import_model,
    is_quantized,
    optional_inputs,
    read_source,
)
from kilnc.compiler.onnx.inputs import Shapes, checked_points, checked_shapes
from kilnc.compiler.onnx.protos import metadata_of
from kilnc.compiler.onnx.scalar_inputs import scalars_or_vectors
from kilnc.compiler.onnx.state import state_pairs, with_last_position, without_eviction
from kilnc.compiler.onnx.typical_sizes import typical_sizes
from kilnc.compiler.records import UNTUNED, RecordsPath, Winners
from kilnc.runtime.arguments.pinned import Pinned, pinned_entries
from kilnc.runtime.artifacts.manifest import Manifest, Metadata
from kilnc.runtime.artifacts.variants import merge_variants
from kilnc.runtime.native.thread_pool import planned_threads, thread_count

_FAULTS = ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError


@dataclass(frozen=True)
class Job:
    source: SourceModel
    shapes: Shapes
    target: Target
    bfloat16: bool = False
    fake_quantize: bool = False  # Quantized operators run in float, as they are defined.
    winners: Winners = UNTUNED
    alternatives: tuple[Job, ...] = ()  # For other ISA levels, in the same artifact.
    pinned: Pinned = field(default_factory=dict)  # Inputs that are weights in `source`.
    # Of the model as it was read. `source` has its corrected declarations.
    original_metadata: Metadata | None = None
    stamp: tuple[int, int] | None = None
    at: Sequence[Shapes] = ()  # To choose schedules for. Their dimensions stay dynamic.
    padding: str | None = None  # The input that is 0 for the tokens to skip.
    state: Mapping[str, str] = field(default_factory=dict)  # The output fed back to each input.
    last_position: str | None = None  # The output of which only that is wanted.

    @staticmethod
    def of(
        model: ModelSource,
        shapes: Shapes | None = None,
        target: str | Sequence[str] = "host",
        precision: str = "f32",
        threads: int | None = None,
        records: RecordsPath | Winners = None,
        *,
        values: Mapping[str, Any] | None = None,
        at: Sequence[Shapes] | Shapes | None = None,
        padding: str | None = None,
        state: Mapping[str, str] | str | None = None,
        last_position: str | None = None,
        examples: Shapes | None = None,
        is_region: bool = False,
    ) -> Job:
        """The model's declarations are made to admit `examples`, the shapes of some call.

        A region of a partitioned model has kilnc's own declarations, which need no correction.
        """
        if precision not in ("f32", "bf16", "tf32"):
            raise UnsupportedError(
                f"Unknown precision {precision!r}. Use 'f32' or 'bf16', or on a GPU 'tf32'."
            )
        original, bfloat16 = read_source(model), precision == "bf16"
        given = checked_shapes({} if shapes is None else shapes)
        pinned = declarations.pinned_arrays(original, {} if values is None else values)
        given, source = {x: shape for x, shape in given.items() if x not in pinned}, original
        points = checked_points(original.proto.graph.input, at)
        if not is_region:
            with compiling(), _as_kiln_errors(original.label):
                source = declarations.corrected(original, given, examples or {}, pinned)
        source = without_eviction(source, pairs := state_pairs(source.proto, state))
        job = partial(Job, source, given, pinned=pinned, stamp=original.stamp, at=points)
        job = partial(job, padding=padding, original_metadata=metadata_of(original.proto))
        job = partial(job, state=pairs, last_position=last_position)
        narrow = [dtypes.uint8, dtypes.int8] * is_quantized(source.proto)
        narrow += [dtypes.bfloat16] * bfloat16
        levels = find_targets(target, planned_threads(threads), narrow)
        if precision == "tf32":
            if not levels[0].gpu:
                raise UnsupportedError("Only a GPU has tf32. Use the target 'cuda', or 'bf16'.")
            levels = [find_target(levels[0].name.removesuffix(TF32) + TF32, levels[0].threads)]
        if bfloat16 and not any(level.has_bfloat16 for level in levels):
            warnings.warn(_without_bfloat16(str(target).lower()), KilnWarning, stacklevel=4)
        # The first is the one that this machine would run, and so the one that tools look into.
        levels.sort(key=lambda level: bool(level.missing_features()))

        def job_for(level: Target) -> Job:
            if isinstance(records, Winners):
                own = records if level is levels[0] else UNTUNED
            else:
                own = Winners.stored(records, level)
            return job(level, bfloat16 and level.has_bfloat16, winners=own)

        first, *others = map(job_for, levels)
        return replace(first, alternatives=tuple(others))

    def with_source(self, source: SourceModel) -> Job:
        others = tuple(replace(job, source=source) for job in self.alternatives)
        return replace(self, source=source, alternatives=others)

    @property
    def threads(self) -> int:
        """That run it here. Its schedules may be for more."""
        return thread_count(self.target.threads)

    @property
    def metadata(self) -> Metadata:
        return self.original_metadata or metadata_of(self.source.proto)

    @property
    def typical(self) -> dict[str, int]:
        return typical_sizes(self.source.proto.graph, self.at)

    def annotate(self, manifest: Manifest, ranks: Mapping[str, int]) -> None:
        """Adds what belongs to the whole model. `ranks` has those of its values that are known."""
        manifest["metadata"] = self.metadata
        if self.state:
            manifest["state"] = dict(self.state)
        if self.pinned:
            manifest["pinned_inputs"] = pinned_entries(self.pinned)
        if names := scalars_or_vectors(self.source, ranks):
            manifest["scalars_or_vectors"] = names

    @property
    def levels(self) -> list[Job]:
        """This job and its alternatives, the highest ISA level first."""
        return sorted([self, *self.alternatives], key=lambda job: rank_of(job.target))

    def run(
        self,
        values: Mapping[str, Array] | None = None,
        overridden: frozenset[str] = frozenset(),
        progress: Progress = lambda *_: None,
        may_specialise: bool = True,
    ) -> pipeline.Compilation:
        """Raises `NeedsValues` if `values` lacks an input whose contents decide a shape."""
        proto = self.source.proto
        folded = [name for name in optional_inputs(proto) if name not in overridden]
        with compiling(), dims.memoization_scope(), _as_kiln_errors(self.source.label):
            evaluator = ConstantEvaluator(self.threads)
            imported = import_model(
                self.source,
                self.shapes,
                evaluator,
                values,
                overridden,
                may_specialise,
                self.typical,
            )
            made = {
                job.target.name: pipeline.compile_graph(
                    with_last_position(imported.graph, self.last_position),
                    job.target,
                    job.bfloat16,
                    evaluator,
                    imported.nodes,
                    folded,
                    progress,
                    self.fake_quantize,
                    job.winners,
                    self.padding,
                    self.state,
                )
                for job in self.levels
            }
        artifacts = [compilation.artifact for compilation in made.values()]
        artifact = merge_variants(artifacts) if self.alternatives else artifacts[0]
        self.annotate(artifact.manifest, {name: x.rank for name, x in imported.tensors.items()})
        own = made[self.target.name]
        loops = [partial(kernel.show, "loops") for kernel in own.program.kernels.values()]
        return replace(own, artifact=replace(artifact, loops=loops))


@contextmanager
def _as_kiln_errors(label: str) -> Iterator[None]:
    """Wraps Python's errors, so that a service that compiles models need catch only `KilnError`."""
    try:
        yield
    except MemoryError:
        raise ModelError(f"{label} needs more memory to compile than is free.") from None
    except _FAULTS as error:
        raise InternalError(
            f"{label} has met a fault in kilnc: {type(error).__name__}: {brief(error)}. "
            "Check it with onnx.checker, and report this with the model."
        ) from error


def _without_bfloat16(target: str) -> str:
    lacking = "This CPU" if target == "host" else f"The target {target}"
    able = ", ".join(level.name for level in LEVELS if level.has_bfloat16)
    return (
        f"{lacking} has no bfloat16 dot instruction, so the model is compiled in f32. "
        f"The targets {able} have one."
    )
