"""Loading and running compiled models. Nothing here imports the compiler or `onnx`."""

from kilnc.runtime.arguments import TensorSpec
from kilnc.runtime.model import Model, NativeModel, Region, load

__all__ = ["Model", "NativeModel", "Region", "TensorSpec", "load"]
