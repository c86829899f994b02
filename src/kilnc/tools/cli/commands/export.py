"""`kilnc export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from kilnc.base.errors import KilnError
from kilnc.runtime.models.loading import is_compiled
from kilnc.tools.cli import options
from kilnc.tools.cli.inputs import InputFlags
from kilnc.tools.cli.loader import ModelLoader
from kilnc.tools.cli.output import print_result


def export(
    model: options.ModelArgument,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Where to write.")],
    name: Annotated[str, typer.Option(help="The prefix of the files and C identifiers.")] = "model",
    shape: options.ShapeOption = None,
    value: options.ValueOption = None,
    at: options.AtOption = None,
    padding: options.PaddingOption = None,
    state: options.StateOption = None,
    last_position: options.LastPositionOption = None,
    target: options.TargetOption = "host",
    precision: options.PrecisionOption = "f32",
    threads: options.ThreadsOption = None,
    records: options.RecordsOption = None,
    json: options.JsonOption = False,
) -> None:
    """Write a header, a shared library and weights, for programs without Python."""
    from kilnc.api import c_export

    if output.exists() and not output.is_dir():
        raise KilnError(f"Cannot write in {output}: it is not a folder.")
    backends = None if is_compiled(model) else "native"
    flags = target, precision, threads, backends, records
    loader = ModelLoader(
        model, shape, *flags, InputFlags(), value, at, padding, state, last_position, will_run=False
    )
    paths = c_export.export(loader.model, output, name)
    sizes = {str(path): path.stat().st_size for path in paths}
    print_result(json, {"files": sizes}, f"Wrote {', '.join(sizes)}.")
