"""`kilnc track`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from kilnc.base.progress import progress_bar
from kilnc.tools.cli import options
from kilnc.tools.cli.loader import read_onnx
from kilnc.tools.cli.output import print_json, print_table
from kilnc.tools.cli.plugins import import_plugins, load_processor

_ERRORS = {
    "added": ">Added here",
    "compressed_to_original": ">Compressed",
    "compiled_to_original": ">Compiled",
    "compiled_to_compressed": ">Compiled vs compressed",
}


def track(
    original: Annotated[str, typer.Argument(metavar="ORIGINAL", help="The float model.")],
    compressed: Annotated[
        str, typer.Argument(metavar="COMPRESSED", help="From kilnc compress, or another tool.")
    ],
    data: Annotated[Path, typer.Option(help="Samples, as for kilnc compress.")],
    processor: options.ProcessorOption = None,
    column: options.ColumnOption = None,
    max_samples: options.MaxSamplesOption = 4096,
    tensor: Annotated[
        list[str] | None, typer.Option(help="A tensor to track. Default: every layer's output.")
    ] = None,
    top: Annotated[int | None, typer.Option(min=1, help="Show only this many layers.")] = None,
    config: options.ConfigOption = None,
    plugin: options.PluginOption = None,
    threads: options.ThreadsOption = None,
    json: options.JsonOption = False,
) -> None:
    """Show where a compressed model's error comes from, the worst layers first."""
    from kilnc import compression

    import_plugins(plugin)
    models = read_onnx(original), read_onnx(compressed)
    with progress_bar() as progress:
        rows = compression.track(
            *models,
            data,
            tensor or None,
            config,
            processor=load_processor(processor),
            column=column,
            max_samples=max_samples,
            threads=threads,
            progress=progress,
        )[:top]
    if json:
        print_json({"tensors": rows})
        return
    cells = (
        [row["node"], row["operator"], row["tensor"], *(f"{row[key]:.1e}" for key in _ERRORS)]
        for row in rows
    )
    print_table(["Node", "Operator", "Tensor", *_ERRORS.values()], cells)
