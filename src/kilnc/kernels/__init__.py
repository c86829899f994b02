"""One expression to one callable, the disk cache between them, and libraries of such kernels."""

from kilnc.kernels.building import BuiltKernel, build
from kilnc.kernels.compiler import (
    Kernel,
    Progress,
    compiling,
    generate_code,
    make_kernel,
    runtime_code,
)
from kilnc.kernels.libraries import build_library, defop
from kilnc.kernels.reorders import Reorder, compile_reorders

__all__ = [
    "BuiltKernel",
    "Kernel",
    "Progress",
    "Reorder",
    "build",
    "build_library",
    "compile_reorders",
    "compiling",
    "defop",
    "generate_code",
    "make_kernel",
    "runtime_code",
]
