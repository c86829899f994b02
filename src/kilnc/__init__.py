"""kilnc compiles ONNX models to native code.

Names are exported lazily, so that `kilnc.load` imports neither `onnx` nor the compiler.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kilnc.errors import (
    ArtifactError,
    InputError,
    KilnError,
    KilnWarning,
    ModelError,
    UnsupportedError,
)
from kilnc.version import __version__

if TYPE_CHECKING:
    from kilnc.api import compile
    from kilnc.runtime import Model, Region, TensorSpec, load

__all__ = [
    "ArtifactError",
    "InputError",
    "KilnError",
    "KilnWarning",
    "Model",
    "ModelError",
    "Region",
    "TensorSpec",
    "UnsupportedError",
    "__version__",
    "compile",
    "load",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'kilnc' has no attribute {name!r}")
    return getattr(import_module("kilnc.api" if name == "compile" else "kilnc.runtime"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
