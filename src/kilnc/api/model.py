"""`kilnc.compile`: compiles an ONNX model to a runnable `Model`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from kilnc.api.model_cache import CacheEntry, Facts
from kilnc.base.progress import progress_bar
from kilnc.runtime import Model
from kilnc.runtime.models.model import Feeds

if TYPE_CHECKING:
    from kilnc.compiler.onnx import ModelSource
    from kilnc.compiler.onnx.inputs import Shapes
    from kilnc.compiler.records import RecordsPath
    from kilnc.partition import Estimator

_QUIET_SECONDS = 1.0  # Before a terminal shows progress.


def compile(
    model: ModelSource,
    shapes: Mapping[str, Sequence[int]] | None = None,
    target: str | Sequence[str] = "host",
    precision: str = "f32",
    threads: int | None = None,
    backends: Sequence[str] | None = None,
    estimator: Estimator | str | None = None,
    records: RecordsPath = None,
    *,
    feeds: Feeds | None = None,
    values: Mapping[str, Any] | None = None,
    at: Sequence[Shapes] | Shapes | None = None,
    padding: str | None = None,
    state: Mapping[str, str] | str | None = None,
    last_position: str | None = None,
) -> Model:
    """Compile an ONNX model to native code, or load it from the cache if that has been done.

    Args:
        model: A path, an `hf://owner/repository/file.onnx` address, bytes, or a `ModelProto`.
        shapes: Input shapes by name. A dynamic dimension that one of them fixes is fixed in every
            input. The others stay dynamic, and one compilation serves all their values.
        target: `"host"`, `"cuda"`, or a CPU level such as `"x86-64-v3"`. With a list of levels, or
            `"x86-64"` or `"aarch64"` for every useful level, the artifact holds a variant for each,
            and loading picks the best that the machine can run.
        precision: `"f32"` keeps the model's types. `"bf16"` rounds the operands of GEMMs and
            convolutions to bfloat16; a CPU without bfloat16 instructions gets f32 and a
            `KilnWarning`. On a GPU, `"tf32"` runs float32 GEMMs on the tensor cores.
        threads: The maximum for one call. By default `KILNC_NUM_THREADS`, or all available CPUs.
        backends: By default native code, with a `KilnWarning` and a fallback to an installed
            backend for unsupported nodes. `["native"]` forbids the fallback. With several, such as
            `["native", "onnxruntime"]`, the model is partitioned by measuring its regions.
        estimator: Replaces those measurements: a function from a region's `ModelProto` and a
            backend's name to seconds, or a name given to `register_estimator`.
        records: The tuning database to look schedules up in. By default the user's own.
        feeds: Inputs to measure on. By default they are generated. Where the model declares no
            rank, or one name for different lengths, it is compiled to accept these.
        values: Pins inputs, such as `{"sr": 16000}`: they are compiled in as constants. A call may
            leave them out, or feed the same values.
        at: The input shapes that matter most, or a list of such. Kernels are scheduled for them,
            and their dimensions stay dynamic.
        padding: A `[batch, length]` input, such as `"attention_mask"`. Where it is 0, tokens are
            not computed, and their outputs are 0.
        state: Inputs, each with the output that is fed back to it, or `"auto"` to pair them by
            name. `Model.stream` then keeps them, and a KV cache grows in place.
        last_position: An output of `[batch, length, ...]`, such as `"logits"`, which is to be
            computed for the last position alone.

    Raises:
        KilnError: The model cannot be read or compiled, or an option is wrong.
    """
    options: dict[str, Any] = {
        "shapes": shapes,
        "target": target,
        "precision": precision,
        "threads": threads,
    }
    options |= {"backends": backends, "estimator": estimator, "records": records}
    options |= {"feeds": feeds, "values": values, "at": at, "padding": padding}
    options |= {"state": state, "last_position": last_position}
    entry = CacheEntry.of(model, options)
    cached = entry and entry.load(partial(_compile, options=options))
    return cached or _compile(model, options, entry)


def _compile(
    given: ModelSource, options: Mapping[str, Any], entry: CacheEntry | None = None
) -> Model:
    from kilnc.compiler.job import Job  # A warm start needs none of these.
    from kilnc.compiler.onnx import optional_inputs, read_source
    from kilnc.compiler.onnx.source import external_files
    from kilnc.partition.fallback import compile_job, first_compile
    from kilnc.partition.redeclaration import shapes_of
    from kilnc.partition.selection import BackendSelection

    with progress_bar(_QUIET_SECONDS) as progress:
        source, full_key = read_source(given), None
        files = list(map(str, external_files(source.proto))) if entry and entry.path else []
        with suppress(OSError):  # The importer will say which file is missing.
            full_key = entry and entry.full_key(files)
        common = (options[name] for name in ("shapes", "target", "precision", "threads", "records"))
        named = {
            name: options[name] for name in ("values", "at", "padding", "state", "last_position")
        }
        job = Job.of(source, *common, **named, examples=shapes_of(options["feeds"]))
        selection = BackendSelection.of(options["backends"], options["estimator"], options["feeds"])
        model = compile_job(job, selection, progress)
    is_as_asked = job.bfloat16 or options["precision"] != "bf16"  # If not, it is to warn again.
    if entry and full_key and is_as_asked and (first := first_compile(model)):
        may_recompile = bool(model._recompiler or optional_inputs(source.proto))
        facts = Facts(external_files=files, may_recompile=may_recompile, warning=first._warning)
        entry.store(first, facts, full_key)
    return model
