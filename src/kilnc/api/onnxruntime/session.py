"""`kilnc.InferenceSession`: ONNX Runtime's session interface over a compiled `Model`."""

from __future__ import annotations

import inspect
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kilnc.api.model import compile
from kilnc.api.onnxruntime.io_binding import IOBinding, OrtValue, element_type_of, unwrap
from kilnc.api.onnxruntime.metadata import (
    ModelMetadata,
    NodeArg,
    metadata_of,
    node_arg_of,
    type_name,
)
from kilnc.api.onnxruntime.options import (
    CPU,
    SessionOptions,
    check_providers,
    overrides_of,
    threads_of,
    warn_if_ignored,
)
from kilnc.api.onnxruntime.overrides import Overrides, overridden, weights_folder
from kilnc.base.dtypes import Array
from kilnc.base.errors import InputError, KilnError, brief, unknown
from kilnc.runtime import Model, load
from kilnc.runtime.cancellation import watching
from kilnc.runtime.models.loading import is_compiled
from kilnc.runtime.models.model import Feeds

if TYPE_CHECKING:
    from kilnc.compiler.onnx import ModelSource

_COMPILE_OPTIONS = tuple(inspect.signature(compile).parameters)[1:]
SESSION_KEYWORDS = ("disabled_optimizers", "enable_fallback", "read_config_from_model")


def check_compile_options(options: Iterable[str]) -> None:
    if unknown_names := [name for name in options if name not in _COMPILE_OPTIONS]:
        raise KilnError(unknown("argument", unknown_names[0], _COMPILE_OPTIONS))


def is_precompiled(model: object) -> bool:
    return isinstance(model, Model) or (isinstance(model, str | os.PathLike) and is_compiled(model))


def listed_names(output_names: Iterable[str] | None) -> Sequence[str]:
    if output_names is None or isinstance(output_names, list | tuple):
        return output_names or ()
    if isinstance(output_names, str) or not isinstance(output_names, Iterable):
        raise InputError(f"output_names must be a list or None, not {output_names!r}.")
    return list(output_names)


class InferenceSession:
    """A drop-in replacement for ONNX Runtime's class. `model` is the compiled `Model`."""

    def __init__(
        self,
        path_or_bytes: ModelSource | Model,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **options: Any,
    ) -> None:
        """Also accepts a `.kiln` file or a `Model`, and the keywords of `kilnc.compile`."""
        self._remember(path_or_bytes, sess_options)
        check_providers(providers)
        warn_if_ignored(self._sess_options)
        self._compile(path_or_bytes, options)

    def _remember(self, given: object, sess_options: Any) -> None:
        """Sets ONNX Runtime's private attributes, which packages such as Optimum read."""
        self._sess_options = sess_options or SessionOptions()
        if not hasattr(self._sess_options, "intra_op_num_threads"):
            raise KilnError(f"sess_options must be SessionOptions, not {sess_options!r}.")
        self._model_path = os.fspath(given) if isinstance(given, str | os.PathLike) else None
        self._model_bytes = given if isinstance(given, bytes) else None
        self._providers = [CPU]
        self._provider_options: dict[str, dict[str, str]] = {CPU: {}}

    def _compile(self, given: ModelSource | Model, options: dict[str, Any]) -> None:
        options = {name: value for name, value in options.items() if name not in SESSION_KEYWORDS}
        check_compile_options(options)
        threads = options.pop("threads", None) or threads_of(self._sess_options)
        if not is_precompiled(given):
            overrides = overrides_of(self._sess_options) or Overrides()
            source = overridden(given, overrides, weights_folder(self._sess_options))
            self._serve(compile(source, threads=threads, **options), takes_defaults=True)
        elif options:
            raise KilnError(f"The model is already compiled. Leave out {', '.join(options)}.")
        else:
            self._serve(given if isinstance(given, Model) else load(given, threads))  # type: ignore[arg-type]

    def _serve(self, model: Model, takes_defaults: bool = False) -> None:
        """With `takes_defaults`, a call may feed an input that has an initializer."""
        self._input_types = {spec.name: spec.dtype for spec in model.inputs}
        self._outputs = {spec.name: spec for spec in model.outputs}
        self._output_names = model.metadata.get("output_names", list(self._outputs))
        self._defaults = model.metadata.get("defaults", {}) if takes_defaults else {}
        self.model = model  # Last, since another thread may be in a call.

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Feeds,
        run_options: Any = None,
        *,
        out: Feeds | None = None,
    ) -> list[Array]:
        """`out` maps output names to preallocated buffers."""
        if run_options is not None:
            with watching(run_options):
                return InferenceSession.run(self, output_names, input_feed, out=out)
        for name in (output_names := listed_names(output_names)):
            if name not in self._output_names:
                raise InputError(unknown("output", name, self._output_names))
        if isinstance(input_feed, Mapping):
            input_feed = {
                name: value if type(value) is np.ndarray else self._convert_input(name, value)
                for name, value in input_feed.items()
            }
        results = self.model.run(input_feed, out)
        return [results[name] for name in output_names or self._output_names]

    def _convert_input(self, name: str, value: Any) -> Any:
        """Accepts nested lists and `OrtValue`s, as ONNX Runtime does."""
        dtype = self._input_types.get(name)
        if not isinstance(value, list | tuple) or dtype is None or dtype.hasobject:
            return unwrap(value)
        try:
            return np.array(value, dtype)
        except (OverflowError, TypeError, ValueError) as error:
            raise InputError(f"Input {name!r} cannot be converted to {dtype}: {error}") from None

    def run_with_ort_values(
        self,
        output_names: Iterable[str] | None,
        input_dict_ort_values: Feeds,
        run_options: Any = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Iterable[str] | None,
        input_feed: Feeds,
        callback: Callable[[list[Array], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        def work() -> None:
            try:
                results, failure = self.run(output_names, input_feed, run_options), ""
            except Exception as error:  # The callback is all that can hear of it.
                results, failure = [], brief(error)
            callback(results, user_data, failure)

        threading.Thread(target=work, name="kilnc-call").start()

    def io_binding(self) -> IOBinding:
        return IOBinding()

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        if not iobinding.outputs:
            raise InputError("No output is bound. Call bind_output first.")
        out = {name: buffer for name, buffer in iobinding.outputs.items() if buffer is not None}
        iobinding.results = self.run([*iobinding.outputs], iobinding.inputs, run_options, out=out)

    def get_inputs(self) -> list[NodeArg]:
        return [node_arg_of(self.model, spec) for spec in self.model.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [node_arg_of(self.model, self._outputs[name]) for name in self._output_names]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [
            NodeArg(name, type_name(element_type_of(code)), list(shape))
            for name, (code, shape) in self._defaults.items()
            if name not in self.model.pinned
        ]

    def get_modelmeta(self) -> ModelMetadata:
        return metadata_of(self.model)

    def get_session_options(self) -> Any:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return dict(self._provider_options)

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        check_providers(providers)

    def end_profiling(self) -> str:
        """Returns an empty file name: kilnc writes no profile."""
        return ""

    def disable_fallback(self) -> None:
        """Does nothing: there is only one execution provider."""

    enable_fallback = disable_fallback
