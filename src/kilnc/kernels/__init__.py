"""One expression to one callable, and the disk cache between them."""

from kilnc.kernels.callable import LoadedKernel, build
from kilnc.kernels.compiler import LEVELS, Kernel, make_kernel, runtime_code

__all__ = ["LEVELS", "Kernel", "LoadedKernel", "build", "make_kernel", "runtime_code"]
