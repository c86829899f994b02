"""`kilnc.compile`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from kilnc import frontend
from kilnc.api.job import Job
from kilnc.api.specialising import SpecialisingModel
from kilnc.kernels import Progress
from kilnc.kernels.records import RecordsPath
from kilnc.runtime import Model, NativeModel


def compile(
    model: frontend.ModelSource,
    shapes: Mapping[str, Sequence[int]] | None = None,
    target: str = "host",
    precision: str = "f32",
    threads: int | None = None,
    backends: Sequence[str] | None = None,
    *,
    records: RecordsPath = None,
) -> Model:
    """Compile an ONNX model to native code.

    Args:
        model: A path, an `hf://owner/repository/file.onnx` address, bytes, or a `ModelProto`.
        shapes: Shapes of inputs by name. A named size that one of them fixes is fixed in every
            input; the others stay symbolic, and one compile serves all their values.
        target: `"host"`, or a level of CPU such as `"x86-64-v3"`.
        precision: `"f32"`: the model's own types. `"bf16"` rounds the operands of products to
            bfloat16; a CPU with no instruction for those gets f32, and a `KilnWarning`.
        threads: At most this many run a call. By default `KILNC_NUM_THREADS`, or all we may use.
        backends: `["native"]`.
        records: The tuning database whose winners are used. By default the user's own.

    Raises:
        KilnError: The model cannot be read or compiled, or an option is wrong.
    """
    return compile_job(Job.of(model, shapes, target, precision, threads, backends, records))


def compile_job(job: Job, progress: Progress = lambda *_: None) -> Model:
    try:
        native = NativeModel(job.run(progress=progress).artifact, job.target.threads)
    except frontend.NeedsValues as needed:
        return SpecialisingModel(job, None, needed.names)
    return (
        SpecialisingModel(job, native, []) if frontend.optional_inputs(job.source.proto) else native
    )
