"""The `kilnc` command. It exits with 0 on success, 1 if a check failed, and 2 on bad input.

`application` lists the `commands/`. They share `options`, the model `loader`, and `output`.
"""

from __future__ import annotations

import io
import sys
from typing import Any

from kilnc.tools.launcher import launch

_INTERRUPTED = 130  # As a shell reports SIGINT, and as Typer exits once a command has begun.


def main(arguments: list[str] | None = None) -> None:
    # Importing the commands would delay every program that `kilnc exec` starts.
    match sys.argv[1:] if arguments is None else arguments:
        case ["exec", "--background", first, *rest] if not first.startswith("--"):
            launch([first, *rest], background=True)
        case ["exec", first, *rest] if not first.startswith("--"):
            launch([first, *rest], background=False)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe's encoding may lack a name's letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        from kilnc.tools.cli.application import run_command

        run_command(arguments)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)


def __getattr__(name: str) -> Any:
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kilnc.tools.cli.application import app

    return app
