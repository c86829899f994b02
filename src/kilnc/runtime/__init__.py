"""Loading and running compiled code. Nothing here imports the compiler or `onnx`."""

from kilnc.runtime.arguments import TensorSpec
from kilnc.runtime.loading import load
from kilnc.runtime.model import Model, NativeModel, Region
from kilnc.runtime.operators import Operator, OperatorLibrary, load_library
from kilnc.runtime.patterns import merge_axes

__all__ = [
    "Model",
    "NativeModel",
    "Operator",
    "OperatorLibrary",
    "Region",
    "TensorSpec",
    "load",
    "load_library",
    "merge_axes",
]
