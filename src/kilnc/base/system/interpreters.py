"""Starting a new Python interpreter on one of kilnc's functions."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable
from typing import IO, Any

from kilnc.base.system import host

# It finds modules where the program does, and none in the current folder. What a library prints
# must not reach the replies, not even as it is imported.
_BOOTSTRAP = """import os, sys
sys.path[:] = sys.argv[1:]
replies = os.fdopen(os.dup(1), "wb")
os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
from {module} import {function}
{function}(replies, *{arguments})"""


def has_interpreter() -> bool:
    """A frozen program's executable would start that program again."""
    return bool(sys.executable) and not getattr(sys, "frozen", False)


def start_interpreter(
    function: Callable[[IO[bytes]], None] | Callable[[IO[bytes], int], None],
    *arguments: int,
    **options: Any,
) -> subprocess.Popen[bytes]:
    """`function` gets the standard output, and then `arguments`. `options` are Popen's."""
    names = {"module": function.__module__, "function": function.__name__}
    code = _BOOTSTRAP.format(**names, arguments=arguments)
    paths = map(os.path.abspath, sys.path)
    return host.spawn([sys.executable, "-P", "-c", code, *paths], **options)
