"""kilnc compiles ONNX models and tensor expressions to native code.

Names are exported lazily, so that `kilnc.load` imports neither `onnx` nor the compiler.
"""

from __future__ import annotations

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from kilnc.base import errors
from kilnc.base.errors import (
    ArtifactError,
    BackendError,
    BudgetError,
    CancelledError,
    ConfigurationError,
    DeviceError,
    ExpressionError,
    InputError,
    InternalError,
    KilnError,
    KilnWarning,
    ModelError,
    PartitionError,
    RecordsError,
    ScheduleError,
    TuningError,
    UnsupportedError,
)
from kilnc.base.version import __version__

if TYPE_CHECKING:
    from kilnc import te, tuning
    from kilnc.api.c_export import export
    from kilnc.api.generation import TextGenerator
    from kilnc.api.kernel import build
    from kilnc.api.model import compile
    from kilnc.api.onnx_backend import onnx_backend
    from kilnc.api.onnxruntime.installation import install, uninstall
    from kilnc.api.onnxruntime.io_binding import IOBinding, OrtValue
    from kilnc.api.onnxruntime.metadata import ModelMetadata, NodeArg
    from kilnc.api.onnxruntime.options import (
        ExecutionMode,
        ExecutionOrder,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
        disable_telemetry_events,
        enable_telemetry_events,
        get_all_providers,
        get_available_providers,
        get_device,
        preload_dlls,
        set_default_logger_severity,
        set_default_logger_verbosity,
    )
    from kilnc.api.onnxruntime.session import InferenceSession
    from kilnc.api.operator_library import build_library, defop
    from kilnc.api.reorder import Reorder
    from kilnc.base.dtypes import ALL_TYPES, FLOAT_TYPES, INTEGER_TYPES
    from kilnc.compiler.schedule import Schedule, steps
    from kilnc.compiler.standalone.callable import BuiltKernel
    from kilnc.compression import Compressed, Encoding, compress, register_method, track
    from kilnc.partition import register_estimator
    from kilnc.runtime import (
        Model,
        Operator,
        OperatorLibrary,
        Region,
        Stream,
        TensorSpec,
        load,
        load_library,
        merge_axes,
    )
    from kilnc.runtime.backends import Backend, Pattern, Settings, Site
    from kilnc.tuning import Tuned, tune

__all__ = [
    "ALL_TYPES",
    "FLOAT_TYPES",
    "INTEGER_TYPES",
    "ArtifactError",
    "Backend",
    "BackendError",
    "BudgetError",
    "BuiltKernel",
    "CancelledError",
    "Compressed",
    "ConfigurationError",
    "DeviceError",
    "Encoding",
    "ExecutionMode",
    "ExecutionOrder",
    "ExpressionError",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InputError",
    "InternalError",
    "KilnError",
    "KilnWarning",
    "Model",
    "ModelError",
    "ModelMetadata",
    "NodeArg",
    "Operator",
    "OperatorLibrary",
    "OrtValue",
    "PartitionError",
    "Pattern",
    "RecordsError",
    "Region",
    "Reorder",
    "RunOptions",
    "Schedule",
    "ScheduleError",
    "SessionOptions",
    "Settings",
    "Site",
    "Stream",
    "TensorSpec",
    "TextGenerator",
    "Tuned",
    "TuningError",
    "UnsupportedError",
    "__version__",
    "build",
    "build_library",
    "compile",
    "compress",
    "defop",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "export",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "install",
    "load",
    "load_library",
    "merge_axes",
    "onnx_backend",
    "preload_dlls",
    "register_estimator",
    "register_method",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "steps",
    "te",
    "track",
    "tune",
    "tuning",
    "uninstall",
]

sys.modules["kilnc.errors"] = errors  # Programs import the error classes by this name too.

# Searched in order for an exported name, so the modules that are cheapest to import come first.
_LAZY_MODULES = (
    "base.dtypes",
    "runtime",
    "api.onnxruntime.options",
    "api.onnxruntime.session",
    "api.model",
    "api.generation",
    "runtime.backends",
    "compiler.schedule",
    "api.kernel",
    "api.reorder",
    "api.operator_library",
    "partition",
    "api.onnx_backend",
    "api.c_export",
    "tuning",
    "compression",
)


def __getattr__(name: str) -> Any:
    if name in ("te", "tuning"):
        return import_module(f"kilnc.{name}")
    if name in ("install", "uninstall"):  # These run as a program starts, and need not even NumPy.
        return getattr(import_module("kilnc.api.onnxruntime.installation"), name)
    for path in _LAZY_MODULES if name in __all__ else ():
        if hasattr(module := import_module(f"kilnc.{path}"), name):
            return getattr(module, name)
    raise AttributeError(f"module 'kilnc' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
