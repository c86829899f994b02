"""`kilnc tune`."""

from __future__ import annotations

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kilnc.base.progress import progress_bar
from kilnc.measure.profile import summary
from kilnc.runtime import Model
from kilnc.tools.cli import options
from kilnc.tools.cli.inputs import InputFlags, signature_of
from kilnc.tools.cli.loader import read_onnx
from kilnc.tools.cli.options import check_destination, parse_shapes, parse_values
from kilnc.tools.cli.output import milliseconds, print_json, print_table, print_text

if TYPE_CHECKING:
    from kilnc.tuning import Tuned


def tune(
    model: options.OnnxArgument,
    budget: Annotated[float, typer.Option(metavar="SECONDS", help="The total tuning time.")] = 60,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The .kiln file to write.")
    ] = None,
    shape: options.ShapeOption = None,
    value: options.ValueOption = None,
    at: options.AtOption = None,
    padding: options.PaddingOption = None,
    inputs: options.InputsOption = None,
    data: options.DataOption = None,
    processor: options.ProcessorOption = None,
    column: options.ColumnOption = None,
    records: options.RecordsOption = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler to measure on.")
    ] = None,
    chooser: Annotated[
        bool, typer.Option(help="Start from the analytic chooser's schedules, not random ones.")
    ] = True,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    target: options.TargetOption = "host",
    precision: options.PrecisionOption = "f32",
    threads: options.ThreadsOption = None,
    json: options.JsonOption = False,
) -> None:
    """Search for faster kernels by measuring, and record them for later compilations."""
    from kilnc import tuning
    from kilnc.compiler.records import Records

    source, values = read_onnx(model), parse_values(value)
    given = InputFlags(inputs, data, processor, column)
    if output:
        check_destination(output, *source.files, given.path, Records(records).path)
    try:
        with progress_bar() as progress:
            result = tuning.tune(
                source,
                budget,
                parse_shapes(shape),
                target,
                precision.lower(),
                threads,
                records,
                at=options.parse_points(at),
                padding=padding,
                feeds=next(iter(given.read(partial(signature_of, source, values))), None),
                values=values,
                cluster=cluster,
                from_chooser=chooser,
                seed=seed,
                progress=progress,
            )
    except KeyboardInterrupt:
        print_text("Interrupted. Finished trials are recorded. Run again to resume.", error=True)
        raise typer.Exit(130) from None
    if output:
        result.model.save(output)
    if json:
        facts = {name: getattr(result, name) for name in ("speedup", "found_speedup", "trials")}
        facts["made_up_inputs"] = not given.path
        kernels = list(map(asdict, result.kernels))
        print_json({"output": output and str(output), **facts, "kernels": kernels})
    else:
        print_text(f"Timed on {given.origin}.\n")
        _print_gains(result, output)


def _print_gains(result: Tuned[Model], output: Path | None) -> None:
    print_table(
        ["Operators", "Result", ">Launches", ">Trials", ">Before, ms", ">After, ms", ">Gain"],
        (
            [
                *(summary(row.operators), " x ".join(row.shape), row.launches, row.trials),
                *(milliseconds(row.before), milliseconds(row.after)),
                f"{row.before / row.after:.2f}x" if row.after not in (0, row.before) else "",
            ]
            for row in result.kernels
        ),
    )
    faults = (f", {count} {status}" for status, count in result.trials.items() if status != "ok")
    print(f"\n{sum(result.trials.values())} trials{''.join(faults)}.", end=" ")
    if result.speedup == 1:
        print("Nothing was clearly faster, so the model stays untuned.")
    else:
        print(f"The model is {result.speedup:.2f} times as fast as untuned.")
    if output:
        print_text(f"Wrote {output}.")
