"""The table of commands, and how their warnings and errors are printed."""

from __future__ import annotations

import sys
import warnings
from typing import Annotated

import typer

import kilnc
from kilnc.tools.cli.commands import (
    bench,
    cache,
    compile,
    compress,
    demo,
    exec,
    export,
    generate,
    inspect,
    records,
    reorder,
    run,
    track,
    tune,
)

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
app.command("demo")(demo.demo)
app.command("compile")(compile.compile)
app.command("run")(run.run)
app.command("generate")(generate.generate)
app.command("exec", context_settings=exec.CONTEXT)(exec.execute)
app.command("bench")(bench.bench)
app.command("inspect")(inspect.inspect)
app.command("export")(export.export)
app.add_typer(cache.app, name="cache")
app.command("tune")(tune.tune)
app.add_typer(records.app, name="records")
app.command("compress")(compress.compress)
app.command("track")(track.track)
app.command("reorder", context_settings=reorder.CONTEXT)(reorder.reorder)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kilnc {kilnc.__version__}")
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_print_version, is_eager=True, help="Show version.")


@app.callback()
def _root(version: Annotated[bool, _VERSION] = False) -> None:
    """Compile ONNX models to native code."""


def _print_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {message}", file=sys.stderr)


def run_command(arguments: list[str] | None) -> None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", kilnc.KilnWarning)
            warnings.showwarning = _print_warning
            app(arguments, prog_name="kilnc")
    except kilnc.KilnError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
