"""Replaces this process with a Python interpreter that calls `kilnc.install` as it starts."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import NoReturn

from kilnc.base.system import host


def launch(arguments: list[str], background: bool) -> NoReturn:
    """`arguments` are Python's. `startup/sitecustomize.py` does the rest."""
    paths = filter(None, [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")])
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "KILNC_EXEC": "background" if background else "foreground",
    }
    host.become([sys.executable, *arguments], environment)
