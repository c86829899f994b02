"""kilnc's own compiler, as one backend among the others."""

from collections.abc import Sequence

import onnx

from kilnc.base.version import __version__
from kilnc.compiler.job import Job
from kilnc.compiler.records import Winners
from kilnc.runtime import NativeModel
from kilnc.runtime.backends import ANY, Backend, Pattern, Runner, Settings
from kilnc.runtime.models.loading import load_native


class Native(Backend):
    version = __version__

    def patterns(self) -> Sequence[Pattern]:
        return [Pattern(ANY, lambda site: not site.refusal)]

    def load(self, model: onnx.ModelProto, settings: Settings) -> Runner:
        compiled = compile_region(model, settings)
        return lambda feeds: list(compiled.run(feeds).values())


def compile_region(model: onnx.ModelProto, settings: Settings) -> NativeModel:
    """Inputs from other regions are data, however small, and are never specialized on."""
    winners = Winners(settings.winners)
    options = (
        settings.target,
        settings.precision,
        settings.planned_threads or settings.threads,
        winners,
    )
    job = Job.of(model, {}, *options, is_region=True)
    return load_native(job.run(may_specialise=False).artifact, settings.threads)
