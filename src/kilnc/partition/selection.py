"""What the `backends` and `estimator` options ask for: native code, a fallback, or a partition."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kilnc.base.dtypes import Array
from kilnc.base.errors import BackendError, KilnWarning, UnsupportedError
from kilnc.base.progress import Progress
from kilnc.compiler.job import Job
from kilnc.compiler.kernel import compiling
from kilnc.partition.estimators import Estimator, find_estimator
from kilnc.partition.partitioner import Request, partition
from kilnc.runtime import Model
from kilnc.runtime.backends import NATIVE, find_backend, installed_backends
from kilnc.runtime.models.loading import load_native
from kilnc.runtime.models.model import Feeds


@dataclass(frozen=True)
class BackendSelection:
    request: Request | None = None  # With None, native code is tried first.
    may_fall_back: bool = False

    @staticmethod
    def of(
        backends: Sequence[str] | None,
        estimator: Estimator | str | None = None,
        feeds: Feeds | None = None,
    ) -> BackendSelection:
        names = backends.split(",") if isinstance(backends, str) else backends
        if estimator is None and (names is None or names in ([NATIVE], (NATIVE,))):
            return BackendSelection(None, names is None)
        if names is not None and not (isinstance(names, Sequence) and names):
            raise BackendError(f"backends must be a list of names like ['native'], not {names!r}.")
        found = installed_backends() if names is None else map(find_backend, names)
        chosen = {backend.name: backend for backend in found}
        if estimator is not None:
            return BackendSelection(Request(list(chosen.values()), find_estimator(estimator)))
        if list(chosen) == [NATIVE]:
            return BackendSelection()
        return BackendSelection(Request(list(chosen.values()), None, len(chosen) > 1, feeds))

    def build(
        self,
        job: Job,
        values: Mapping[str, Array],
        overridden: frozenset[str],
        progress: Progress = lambda *_: None,
    ) -> Model:
        """Raises `NeedsValues` as `Job.run` does."""
        if self.request:
            return partition(job, self.request, overridden, progress)
        try:
            with compiling():  # The collector then finds the graph freed already.
                artifact = job.run(values, overridden, progress).artifact
            return load_native(artifact, job.target.threads)
        except UnsupportedError as refusal:
            return self.fall_back(job, overridden, progress, refusal)

    def fall_back(
        self, job: Job, overridden: frozenset[str], progress: Progress, refusal: UnsupportedError
    ) -> Model:
        """Backends after the first two are tried only if needed: some take seconds to import."""
        if not self.may_fall_back or (job.padding, job.last_position) != (None, None):
            raise refusal from None
        backends = installed_backends()
        if len(backends) == 1:
            advice = "To run those nodes on another backend: pip install onnxruntime"
            raise UnsupportedError(f"{refusal}\n{advice}") from None
        try:
            model = partition(job, Request(backends[:2]), overridden, progress)
        except UnsupportedError:
            model = partition(job, Request(backends), overridden, progress)
        if foreign := [region for region in model.placement if region.backend != NATIVE]:
            count = sum(len(region.nodes) for region in foreign)
            names = list(dict.fromkeys(region.backend for region in foreign))
            off_gpu = ", off the GPU" if job.target.gpu and "torch" not in names else ""
            message = (
                f"{count} of the model's nodes will run on {' and '.join(names)}{off_gpu}: see its "
                f"`placement`. To partition by measuring, pass backends={[NATIVE, *names]}."
            )
            model._warning = f"{message} {refusal}"
            warnings.warn(model._warning, KilnWarning, stacklevel=7)
        return model
