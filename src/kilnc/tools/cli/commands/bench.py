"""`kilnc bench`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from kilnc.base.errors import KilnError
from kilnc.base.progress import progress_bar
from kilnc.measure.accuracy import TOLERANCES, relative_error
from kilnc.measure.feeds import describe
from kilnc.measure.peers import Server, check_peer, is_quantized, precision_of, start_server
from kilnc.measure.throughput import load_test
from kilnc.measure.timer import ROUNDS, benchmark, time_once
from kilnc.runtime.backends import Settings
from kilnc.runtime.models.model import Feeds
from kilnc.tools.cli import options
from kilnc.tools.cli.inputs import InputFlags
from kilnc.tools.cli.loader import ModelLoader
from kilnc.tools.cli.options import split_list
from kilnc.tools.cli.output import milliseconds, print_json, print_table, print_text

_MAX_CALLERS = 1024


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
    callers: Annotated[
        int | None,
        typer.Option(
            min=1, max=_MAX_CALLERS, help="Measure throughput with so many calls at once."
        ),
    ] = None,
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
    mixed = samples if samples and callers else [feeds]
    servers: dict[str, Server] = {"kilnc": lambda one: list(compiled.run(one).values())}
    servers["kilnc"](mixed[0])
    precision, path = precision_of(compiled), onnx or loader.onnx_path or Path()
    built_for = next((native.variant["target"] for native in compiled.natives), "host")
    settings = Settings(compiled.threads, precision, built_for)
    whole = [{**one, **compiled.pinned} for one in mixed]
    for peer in peers:
        server = start_server(peer, path, whole, settings, callers or 1)
        servers[peer] = (
            partial(_with_pinned, server, compiled.pinned) if compiled.pinned else server
        )
    if tolerance is None:
        tolerance = TOLERANCES["int8" if is_quantized(compiled) else precision]

    reference = "onnxruntime" if "onnxruntime" in peers else next(iter(peers), "kilnc")
    expected = servers[reference](mixed[0])
    errors = {x: relative_error(servers[x](mixed[0]), expected) for x in servers if x != reference}
    figures = (
        _under_load(servers, mixed, callers, rounds) if callers else _alone(servers, feeds, rounds)
    )
    rows: list[dict[str, Any]] = [
        {
            "runtime": name,
            "error": error if math.isfinite(error := errors.get(name, math.inf)) else None,
        }
        | own
        for name, own in figures.items()
    ]
    passed = errors.get("kilnc", 0) <= tolerance
    if json:
        facts = {"threads": compiled.threads, "ready_seconds": ready, "reference": reference}
        facts |= {"callers": callers} if callers else {}
        print_json({**facts, "made_up_inputs": not samples, "passed": passed, "runtimes": rows})
    else:
        others = f", and {len(mixed) - 1} more" * (len(mixed) > 1)
        print_text(f"On {given.origin}: {describe(mixed[0])}{others}")
        load = f", {callers} calls at once" * bool(callers)
        print(f"{compiled.threads} threads{load}; ready in {ready:.1f} s\n")
        if built_for.startswith("cuda"):
            print(f"kilnc is on {built_for}. Of the peers, only torch uses a GPU.\n")
        timing = (
            [">Calls a second", ">Median, ms", ">99th percentile, ms"]
            if callers
            else [">Latency, ms"]
        )
        print_table(
            ["Runtime", *timing, ">Relative error", ">kilnc is"],
            (
                (
                    name,
                    *([f"{own['calls_per_second']:.1f}"] if callers else []),
                    *(milliseconds(own[key]) for key in ("seconds", "p99_seconds") if key in own),
                    f"{errors[name]:.1e}" if name in errors else "reference" * bool(peers),
                    f"{own['kilnc_speedup']:.2f}x as fast" * (name != "kilnc"),
                )
                for name, own in figures.items()
            ),
        )
    if not passed:
        print_text(f"failed: the error against {reference} is above {tolerance:g}.", error=True)
        raise typer.Exit(1)


def _with_pinned(server: Server, pinned: Feeds, feeds: Feeds) -> list[Any]:
    return server({**feeds, **pinned})


def _alone(servers: Mapping[str, Server], feeds: Feeds, rounds: int) -> dict[str, dict[str, float]]:
    with progress_bar() as progress:
        result = benchmark(
            {x: partial(serve, feeds) for x, serve in servers.items()}, rounds, progress
        )
    return {
        name: {"seconds": result.seconds(name), "kilnc_speedup": result.speedup("kilnc", over=name)}
        for name in servers
    }


def _under_load(
    servers: Mapping[str, Server], samples: Sequence[Feeds], callers: int, rounds: int
) -> dict[str, dict[str, float]]:
    with progress_bar() as progress:
        result = load_test(servers, samples, callers, rounds, progress)
    return {
        name: {
            "calls_per_second": result.calls_per_second(name),
            "seconds": result.latency(name, 50),
            "p99_seconds": result.latency(name, 99),
            "kilnc_speedup": result.timings.speedup("kilnc", over=name),
        }
        for name in servers
    }
