"""`kilnc run`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from kilnc.base.npz import write_arrays
from kilnc.measure.feeds import describe
from kilnc.tools.cli import options
from kilnc.tools.cli.inputs import InputFlags
from kilnc.tools.cli.loader import ModelLoader
from kilnc.tools.cli.options import refuse_to_overwrite
from kilnc.tools.cli.output import print_result


def run(
    model: options.ModelArgument,
    inputs: Annotated[Path, typer.Option(help="An .npz with an array for each input.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .npz file to write.")],
    shape: options.ShapeOption = None,
    value: options.ValueOption = None,
    at: options.AtOption = None,
    padding: options.PaddingOption = None,
    state: options.StateOption = None,
    last_position: options.LastPositionOption = None,
    target: options.TargetOption = "host",
    precision: options.PrecisionOption = "f32",
    threads: options.ThreadsOption = None,
    backends: options.BackendsOption = None,
    records: options.RecordsOption = None,
    json: options.JsonOption = False,
) -> None:
    """Run a model on the arrays in an .npz file."""
    refuse_to_overwrite(output, model, inputs)
    flags = target, precision, threads, backends, records, InputFlags(inputs), value, at, padding
    loader = ModelLoader(model, shape, *flags, state, last_position)
    (feeds,) = loader.samples
    results = loader.model.run(feeds)
    write_arrays(output, results)
    arrays = {name: {"dtype": x.dtype.name, "shape": x.shape} for name, x in results.items()}
    report = {"output": str(output), "arrays": arrays}
    print_result(json, report, f"Wrote {output}: {describe(results)}.")
