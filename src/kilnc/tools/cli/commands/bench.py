"""`kilnc bench`."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from kilnc.base.errors import KilnError
from kilnc.base.progress import progress_bar
from kilnc.measure.accuracy import TOLERANCES, relative_error
from kilnc.measure.feeds import describe
from kilnc.measure.peers import Runner, check_peer, is_quantized, precision_of, start_peer
from kilnc.measure.timer import ROUNDS, benchmark, time_once
from kilnc.tools.cli import options
from kilnc.tools.cli.inputs import InputFlags
from kilnc.tools.cli.loader import ModelLoader
from kilnc.tools.cli.options import split_list
from kilnc.tools.cli.output import milliseconds, print_json, print_table, print_text


def bench(
    model: options.ModelArgument,
    vs: Annotated[
        str | None, typer.Option(help="Runtimes to compare with: onnxruntime, openvino, torch.")
    ] = None,
    shape: options.ShapeOption = None,
    value: options.ValueOption = None,
    at: options.AtOption = None,
    padding: options.PaddingOption = None,
    state: options.StateOption = None,
    last_position: options.LastPositionOption = None,
    inputs: options.InputsOption = None,
    data: options.DataOption = None,
    processor: options.ProcessorOption = None,
    column: options.ColumnOption = None,
    onnx: Annotated[
        Path | None, typer.Option(help="The ONNX source of a .kiln MODEL, for --vs.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Interleaved benchmark rounds.")] = ROUNDS,
    tolerance: Annotated[
        float | None,
        typer.Option(help="Max relative error. Default: 1e-4; tf32 0.01; bf16 0.05; int8 0.15."),
    ] = None,
    target: options.TargetOption = "host",
    precision: options.PrecisionOption = "f32",
    threads: options.ThreadsOption = None,
    backends: options.BackendsOption = None,
    records: options.RecordsOption = None,
    json: options.JsonOption = False,
) -> None:
    """Time a model, and compare its results and speed with other runtimes."""
    given = InputFlags(inputs, data, processor, column)
    flags = target, precision, threads, backends, records, given, value, at, padding
    loader = ModelLoader(model, shape, *flags, state, last_position)
    peers = list(dict.fromkeys(split_list(vs)))
    for peer in peers:
        check_peer(peer)
    if peers and loader.is_compiled and onnx is None:
        raise KilnError("Other runtimes cannot open a .kiln file. Name its source with --onnx.")
    samples, ready = loader.samples, time_once(lambda: loader.model)
    compiled = loader.model if samples else loader.model._storable()  # Made-up feeds need ranks.
    feeds = loader.feeds(compiled)
    runners: dict[str, Runner] = {"kilnc": lambda: list(compiled.run(feeds).values())}
    runners["kilnc"]()
    precision, path = precision_of(compiled), onnx or loader.onnx_path or Path()
    built_for = next((native.variant["target"] for native in compiled.natives), "host")
    all_feeds = {**feeds, **compiled.pinned}
    for peer in peers:
        runners[peer] = start_peer(peer, path, all_feeds, compiled.threads, precision, built_for)
    if tolerance is None:
        tolerance = TOLERANCES["int8" if is_quantized(compiled) else precision]

    reference = "onnxruntime" if "onnxruntime" in peers else next(iter(peers), "kilnc")
    expected = runners[reference]()
    errors = {x: relative_error(runners[x](), expected) for x in runners if x != reference}
    with progress_bar() as progress:
        result = benchmark(runners, rounds, progress)
    rows: list[dict[str, Any]] = [
        {
            "runtime": name,
            "seconds": result.seconds(name),
            "error": error if math.isfinite(error := errors.get(name, math.inf)) else None,
            "kilnc_speedup": result.speedup("kilnc", over=name),
        }
        for name in runners
    ]
    passed = errors.get("kilnc", 0) <= tolerance
    if json:
        facts = {"threads": compiled.threads, "ready_seconds": ready, "reference": reference}
        print_json({**facts, "made_up_inputs": not samples, "passed": passed, "runtimes": rows})
    else:
        print_text(f"On {given.origin}: {describe(feeds)}")
        print(f"{compiled.threads} threads; ready in {ready:.1f} s\n")
        if built_for.startswith("cuda"):
            print(f"kilnc is on {built_for}. Of the peers, only torch uses a GPU.\n")
        print_table(
            ["Runtime", ">Latency, ms", ">Relative error", ">kilnc is"],
            (
                (
                    name,
                    milliseconds(result.seconds(name)),
                    f"{errors[name]:.1e}" if name in errors else "reference" * bool(peers),
                    f"{result.speedup('kilnc', over=name):.2f}x as fast" * (name != "kilnc"),
                )
                for name in runners
            ),
        )
    if not passed:
        print_text(f"failed: the error against {reference} is above {tolerance:g}.", error=True)
        raise typer.Exit(1)
