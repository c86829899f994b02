"""`kilnc compile`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from kilnc.base.errors import KilnError
from kilnc.measure.timer import time_once
from kilnc.tools.cli import options
from kilnc.tools.cli.inputs import InputFlags
from kilnc.tools.cli.loader import ModelLoader
from kilnc.tools.cli.options import check_destination
from kilnc.tools.cli.output import print_placement, print_result, print_text


def compile(
    model: options.ModelArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .kiln file to write.")],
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
    inputs: options.InputsOption = None,
    json: options.JsonOption = False,
) -> None:
    """Compile an ONNX model to a .kiln file."""
    flags = target, precision, threads, backends, records, InputFlags(inputs), value, at, padding
    loader = ModelLoader(model, shape, *flags, state, last_position)
    if loader.is_compiled:
        raise KilnError(f"{model} is a .kiln file, by its name or contents. Give an ONNX model.")
    check_destination(output, model, inputs)
    seconds = time_once(lambda: loader.model.save(output))
    size, placement = output.stat().st_size, loader.model.placement
    if not json and (len(placement) > 1 or backends not in (None, "native")):
        print_placement(placement)
        if any(region.seconds for region in placement):
            print_text(f"Timed on {loader.inputs.origin}.")
    report = {"output": str(output), "bytes": size, "seconds": seconds}
    report["placement"] = list(map(asdict, placement))
    print_result(json, report, f"Wrote {output} ({size / 1e6:.1f} MB) in {seconds:.1f} s.")
