"""Marks for tests that not every system can run. A run's summary counts skips by these reasons."""

import ctypes
import os
import shutil
import signal
from contextlib import suppress

import pytest

from kilnc.base.system import host
from kilnc.base.target import host_architecture

IS_X86 = host_architecture() == "x86_64"
IS_WINDOWS = host.name == "win32"
IS_WINE = IS_WINDOWS and hasattr(ctypes.CDLL("ntdll"), "wine_get_version")
WINE_NOISE = "Failed to create DXGI factory.\n"  # From ONNX Runtime, as it is imported there.
KILLED = 1 if IS_WINDOWS else -signal.SIGKILL  # The status after `Popen.kill`.

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
needs_x86 = pytest.mark.skipif(not IS_X86, reason="needs an x86 CPU")
needs_new_onnxruntime = pytest.mark.skipif(
    "ORACLE_PYTHON" in os.environ, reason="an old ONNX Runtime lacks this opset or type"
)
CAN_EXPORT = host.name == "linux" and bool(shutil.which("cc"))
needs_export = pytest.mark.skipif(not CAN_EXPORT, reason="the C export needs Linux and cc")


def link(path, target):
    """Makes a symbolic link, or skips the test: Windows allows few users to, and Wine none."""
    with suppress(OSError):
        path.symlink_to(target)
    if not path.is_symlink():
        pytest.skip("needs symbolic links")
