"""What `onnxruntime.InferenceSession` is under `kilnc.install`: kilnc, backed by ONNX Runtime."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from kilnc.api.onnxruntime.agreement import disagreement
from kilnc.api.onnxruntime.background.takeover import Takeover
from kilnc.api.onnxruntime.background.verdicts import Subject, Verdict
from kilnc.api.onnxruntime.exceptions import translated
from kilnc.api.onnxruntime.io_binding import IOBinding, OrtValue
from kilnc.api.onnxruntime.options import (
    CPU,
    RECORDED,
    RunOptions,
    check_providers,
    overrides_of,
    provider_names,
    unsupported_options,
)
from kilnc.api.onnxruntime.reference import Reference
from kilnc.api.onnxruntime.session import (
    SESSION_KEYWORDS,
    InferenceSession,
    check_compile_options,
    is_precompiled,
    listed_names,
)
from kilnc.base.dtypes import Array
from kilnc.base.errors import CancelledError, KilnError, KilnWarning, UnsupportedError, brief
from kilnc.base.hub import is_remote, local_path
from kilnc.base.real_onnxruntime import is_installed, real_onnxruntime
from kilnc.runtime.models.model import Feeds

# CPU builds list this provider first, so programs ask for it, but it runs no ordinary operator.
_AZURE = "AzureExecutionProvider"


def _described_by_reference(name: str) -> Callable[..., Any]:
    def describe(self: InstalledSession) -> Any:
        if self._reference and (self.model is None or self._takeover):
            return getattr(self._reference.session, name)()
        return getattr(InferenceSession, name)(self)

    return describe


class InstalledSession(InferenceSession):
    """`model` is None while ONNX Runtime serves the calls."""

    # The arguments of `kilnc.install`.
    _in_background: ClassVar[bool] = False
    _installed_options: ClassVar[Mapping[str, Any]] = {}

    model: Any = None
    _reference: Reference | None = None
    _takeover: Takeover | None = None
    _is_trusted = True  # Not if the options may hold overrides that nobody recorded.
    _has_warned = False

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **keywords: Any,
    ) -> None:
        given = path_or_bytes
        if is_precompiled(given):
            threads = self._installed_options.get("threads")
            options = {"threads": threads, **keywords}
            super().__init__(given, sess_options, providers, provider_options, **options)
            return
        options = {**self._installed_options}
        for name in keywords.keys() - SESSION_KEYWORDS:
            with suppress(KilnError):  # ONNX Runtime ignores keywords that it does not know.
                check_compile_options([name])
                options[name] = keywords.pop(name)
        source = given
        if isinstance(given, str | os.PathLike):
            location = os.fspath(given)
            source = (local_path(location) if is_remote(location) else Path(location)).absolute()
        if not is_installed() or not isinstance(source, Path | bytes):
            self._start_alone(given, source, sess_options, providers, options)
            return
        self._remember(given, sess_options or real_onnxruntime().SessionOptions())
        self._is_trusted = not sess_options or overrides_of(sess_options) is not None
        pinned = options.get("values") or {}
        self._reference = reference = Reference(
            source, self._sess_options, providers, provider_options, keywords, pinned
        )
        if refusal := self._refusal(providers):
            self._hand_over(reference, refusal)
            return
        check_providers([name for name in provider_names(providers) if name != _AZURE])
        if _AZURE in provider_names(providers):
            self._providers = [name for name in provider_names(providers) if name in (_AZURE, CPU)]
            self._provider_options = {name: {} for name in self._providers}
        # Partitioning is left to those who ask: it changes how sequences and maps are described.
        if not options.get("estimator"):
            options.setdefault("backends", ["native"])
        self._start(reference, Subject.of(source, self._sess_options, options, self._in_background))

    def _start_alone(
        self, given: Any, source: Any, sess_options: Any, providers: Any, options: dict[str, Any]
    ) -> None:
        if self._in_background and not is_installed():
            message = "Compiling now: in the background it needs `pip install onnxruntime`."
            warnings.warn(message, KilnWarning, stacklevel=3)
        try:
            super().__init__(given, sess_options, providers, **options)
        except KilnError as error:
            raise translated(error, source) from None

    def _start(self, reference: Reference, subject: Subject) -> None:
        verdict = subject.cached_verdict()
        if verdict and not verdict["takes_over"]:
            self._hand_over(reference, verdict["problem"])
        elif verdict and (model := subject.cached_model(verdict)):
            self._serve(model, takes_defaults=True)
        elif self._in_background:
            self._hand_over(reference, "")
            self._takeover = Takeover(subject, reference.session.get_inputs())
        else:
            try:
                self._compile(subject.model, dict(subject.options))
            except Exception as error:  # Even a bug in the compiler must not stop the program.
                self._hand_over(reference, brief(error))
                if isinstance(error, UnsupportedError):
                    subject.store(Verdict(takes_over=False, problem=brief(error), files=[], key=""))

    def _refusal(self, providers: Any) -> str:
        if unsupported := unsupported_options(self._sess_options):
            return f"kilnc does not support SessionOptions.{unsupported[0]}."
        names = provider_names(providers)
        available = set(real_onnxruntime().get_available_providers())
        for name in itertools.takewhile(lambda name: name != CPU, names):
            if name in available and not (name == _AZURE and CPU in names):
                return f"kilnc has no provider {name!r}."
        return ""

    def _hand_over(self, reference: Reference, problem: str) -> None:
        """If ONNX Runtime refuses the model too, its exception is all that the program gets."""
        session = reference.session
        self.model = self._takeover = None
        self._providers = session.get_providers()
        self._provider_options = session.get_provider_options()
        if problem:
            self._warn("", problem)

    def _warn(self, scope: str, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            label = self._model_path or "a model given as bytes"
            message = f"ONNX Runtime serves {scope}{label}. {problem}"
            warnings.warn(message, KilnWarning, stacklevel=2)

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Feeds,
        run_options: Any = None,
        *,
        out: Feeds | None = None,
    ) -> list[Array]:
        if (reference := self._reference) is None:
            try:
                return super().run(output_names, input_feed, run_options, out=out)
            except KilnError as error:
                raise translated(error) from None
        names = listed_names(output_names)
        if self.model is None:
            takeover = self._takeover
            sample = takeover.sample(input_feed) if takeover else None  # `out` may be a feed.
            results = reference.run(names, input_feed, run_options, out)
            if takeover and sample is not None:
                takeover.offer(sample, self._conclude)
            return results
        try:
            if run_options and not isinstance(run_options, RunOptions) and run_options in RECORDED:
                raise UnsupportedError("kilnc does not support RunOptions.add_active_adapter.")
            if not self._is_trusted:
                self._compare(reference, input_feed)
                return InstalledSession.run(self, names, input_feed, run_options, out=out)
            return super().run(names, input_feed, run_options, out=out)
        except CancelledError as error:
            raise translated(error) from None
        except Exception as error:
            refusal = error
        try:
            _ = reference.session
        except Exception:  # The file is gone, or only kilnc can read it.
            raise (translated(refusal) if isinstance(refusal, KilnError) else refusal) from None
        results = reference.run(names, input_feed, run_options, out)  # Raises for a mistaken call.
        self._warn("some calls of ", brief(refusal))
        return results

    def _compare(self, reference: Reference, feeds: Feeds) -> None:
        model, ours = self.model, super().run(None, feeds)
        if problem := disagreement(model, ours, reference.run((), feeds)):
            self._hand_over(
                reference, f"{problem} Create its SessionOptions after kilnc.install()."
            )
        self._is_trusted = True

    def _conclude(self, model: Any, problem: str) -> None:
        """Called by the takeover's thread."""
        if model and self._takeover:
            self._serve(model, takes_defaults=True)
            return
        self._takeover = None
        if problem:
            self._warn("", problem)

    def run_with_ort_values(
        self,
        output_names: Iterable[str] | None,
        input_dict_ort_values: Feeds,
        run_options: Any = None,
    ) -> list[OrtValue]:
        arguments = listed_names(output_names), input_dict_ort_values, run_options
        if self._is_handed_over:
            return list(self.__getattr__("run_with_ort_values")(*arguments))
        return list(map(_as_ort_value, self.run(*arguments)))

    @property
    def _is_handed_over(self) -> bool:
        return self.model is None and self._takeover is None

    def io_binding(self) -> IOBinding:
        return InstalledBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        if isinstance(iobinding, IOBinding):
            super().run_with_iobinding(iobinding, run_options)
        else:
            self.__getattr__("run_with_iobinding")(iobinding, run_options)

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        if self._reference and ((refusal := self._refusal(providers)) or self._is_handed_over):
            self._reference.session.set_providers(providers, provider_options)
            self._hand_over(self._reference, refusal)
        else:
            check_providers([name for name in provider_names(providers) if name != _AZURE])

    get_inputs = _described_by_reference("get_inputs")
    get_outputs = _described_by_reference("get_outputs")
    get_overridable_initializers = _described_by_reference("get_overridable_initializers")
    get_modelmeta = _described_by_reference("get_modelmeta")
    end_profiling = _described_by_reference("end_profiling")

    def __getattr__(self, name: str) -> Any:
        """The rest of ONNX Runtime's interface is its own session's."""
        if self._reference is None or not (
            name in _PRIVATE_ATTRIBUTES or hasattr(real_onnxruntime().InferenceSession, name)
        ):
            raise AttributeError(f"'InferenceSession' object has no attribute {name!r}")
        return getattr(self._reference.session, name)


_PRIVATE_ATTRIBUTES = ("_sess", "_inputs_meta", "_outputs_meta", "_model_meta", "_enable_fallback")


class InstalledBinding(IOBinding):
    """A session that ONNX Runtime serves for good gets its binding, which knows other devices."""

    def __new__(cls, session: Any) -> Any:
        if isinstance(session, InferenceSession) and not getattr(session, "_is_handed_over", False):
            return super().__new__(cls)
        return real_onnxruntime().IOBinding(session)

    def __init__(self, session: Any) -> None:
        super().__init__()

    def get_outputs(self) -> list[OrtValue]:
        return [_as_ort_value(value.array) for value in super().get_outputs()]


def _as_ort_value(array: Any) -> Any:
    """Of the class that the program knows as `onnxruntime.OrtValue`, where that can hold it."""
    with suppress(ImportError, RuntimeError, TypeError, AttributeError):
        if is_installed() and array.flags.c_contiguous:
            return real_onnxruntime().OrtValue.ortvalue_from_numpy(array)
    return OrtValue(array)
