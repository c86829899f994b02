"""Loading and running compiled code. Nothing here imports the compiler, and only backends `onnx`.

Start at `models/loading.py`, then `NativeModel.run`. `abi.py` is the contract with generated code.

    models/, kernels/   what users call: whole models; standalone kernels and operator libraries
    arguments/          checking a call's arrays, and binding its dynamic dimensions
    artifacts/          the file formats
    arena.py, system/   a call's memory; the thread pool and all that knows the operating system
    gpu/, backends/     running on a GPU; running a region in another framework
"""

from kilnc.runtime.arguments.inputs import TensorSpec
from kilnc.runtime.kernels.axis_patterns import merge_axes
from kilnc.runtime.kernels.operator_library import Operator, OperatorLibrary, load_library
from kilnc.runtime.models.loading import load
from kilnc.runtime.models.model import Model, NativeModel, Region
from kilnc.runtime.models.streams import Stream

__all__ = [
    "Model",
    "NativeModel",
    "Operator",
    "OperatorLibrary",
    "Region",
    "Stream",
    "TensorSpec",
    "load",
    "load_library",
    "merge_axes",
]
