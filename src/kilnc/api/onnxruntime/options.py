"""ONNX Runtime's options and execution providers. Most are accepted and have no effect."""

from __future__ import annotations

import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any
from weakref import WeakKeyDictionary

from kilnc.api.onnxruntime.overrides import Overrides
from kilnc.base.errors import BackendError, KilnError, KilnWarning, unknown
from kilnc.runtime.native.thread_pool import thread_count

CPU = "CPUExecutionProvider"

# ONNX Runtime's own options cannot be read back, so `kilnc.install` records what is done to them.
RECORDED: WeakKeyDictionary[Any, Overrides] = WeakKeyDictionary()
_ALTERNATIVES = {
    "enable_profiling": "kilnc inspect --profile",
    "optimized_model_filepath": "session.model.save",
}

GraphOptimizationLevel = IntEnum(
    "GraphOptimizationLevel",
    {
        "ORT_DISABLE_ALL": 0,
        "ORT_ENABLE_BASIC": 1,
        "ORT_ENABLE_EXTENDED": 2,
        "ORT_ENABLE_LAYOUT": 3,
        "ORT_ENABLE_ALL": 99,
    },
)
ExecutionMode = IntEnum("ExecutionMode", {"ORT_SEQUENTIAL": 0, "ORT_PARALLEL": 1})
ExecutionOrder = IntEnum(
    "ExecutionOrder", {"DEFAULT": 0, "PRIORITY_BASED": 1, "MEMORY_EFFICIENT": 2}
)


@dataclass(slots=True)
class SessionOptions:
    intra_op_num_threads: int = 0  # Zero or less means all available CPUs.
    inter_op_num_threads: int = 0
    graph_optimization_level: Any = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: Any = ExecutionMode.ORT_SEQUENTIAL
    execution_order: Any = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    fixed_sizes: dict[str, int] = field(default_factory=dict)
    _entries: dict[str, str] = field(default_factory=dict)
    _initializers: dict[str, Any] = field(default_factory=dict)
    _libraries: list[str] = field(default_factory=list)

    @property
    def _overrides(self) -> Overrides:
        unsupported = ["register_custom_ops_library"] if self._libraries else []
        return Overrides(self.fixed_sizes, self._initializers, unsupported)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._overrides.add_free_dimension_override_by_name(name, size)

    def add_initializer(self, name: str, value: Any) -> None:
        self._overrides.add_initializer(name, value)

    def add_external_initializers(self, names: list[str], values: list[Any]) -> None:
        self._overrides.add_external_initializers(names, values)

    def register_custom_ops_library(self, path: str) -> None:
        """Only ONNX Runtime can load it, so this takes effect under `kilnc.install` alone."""
        self._libraries.append(path)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)


@dataclass(slots=True)
class RunOptions:
    terminate: bool = False  # Stops the calls that were given these options, and refuses new ones.
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise KilnError(unknown("config entry", key, entries))
    return entries[key]


def get_available_providers() -> list[str]:
    return [CPU]


get_all_providers = get_available_providers


def get_device() -> str:
    return "CPU"


def set_default_logger_severity(severity: int) -> None:
    """Does nothing: kilnc has no logger, and reports through `warnings`."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Does nothing: kilnc has no logger."""


def disable_telemetry_events() -> None:
    """Does nothing: kilnc has no telemetry."""


enable_telemetry_events = disable_telemetry_events


def preload_dlls(*args: Any, **kwargs: Any) -> None:
    """Does nothing: a session needs none of CUDA's libraries."""


def overrides_of(options: Any) -> Overrides | None:
    """None for ONNX Runtime's options, unless they were created under `kilnc.install`."""
    with suppress(TypeError):  # Not every object can be a weak key.
        return options._overrides if isinstance(options, SessionOptions) else RECORDED.get(options)
    return None


def threads_of(options: Any) -> int | None:
    """Programs often ask for `os.cpu_count()`, which ignores a container's quota."""
    return thread_count(options.intra_op_num_threads) if options.intra_op_num_threads > 0 else None


def provider_names(providers: Any) -> list[str]:
    listed = [providers] if isinstance(providers, str) else providers or []
    if not isinstance(listed, list | tuple):
        raise BackendError(f"providers must be a list of names, not {providers!r}.")
    return [item[0] if isinstance(item, tuple | list) and item else item for item in listed]


def check_providers(providers: Any) -> None:
    """As in ONNX Runtime, an unavailable provider is skipped with a warning."""
    if unavailable := [name for name in provider_names(providers) if name != CPU]:
        message = f"kilnc has no provider {', '.join(map(repr, unavailable))}. It uses {CPU}."
        warnings.warn(message, KilnWarning, stacklevel=3)


def unsupported_options(options: Any) -> list[str]:
    overrides = overrides_of(options) or Overrides()
    return [name for name in _ALTERNATIVES if getattr(options, name, None)] + overrides.unsupported


def warn_if_ignored(options: Any) -> None:
    for name in unsupported_options(options):
        alternative = _ALTERNATIVES.get(name, "kilnc.install() with ONNX Runtime installed")
        message = f"kilnc ignores SessionOptions.{name}. Use {alternative}."
        warnings.warn(message, KilnWarning, stacklevel=3)
