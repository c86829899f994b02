"""One expression to one callable, and the disk cache between them."""

from kilnc.kernels.callable import LoadedKernel, build
from kilnc.kernels.compiler import Kernel, Progress, generate_code, make_kernel, runtime_code

__all__ = [
    "Kernel",
    "LoadedKernel",
    "Progress",
    "build",
    "generate_code",
    "make_kernel",
    "runtime_code",
]
