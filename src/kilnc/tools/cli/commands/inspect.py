"""`kilnc inspect`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kilnc.base.errors import KilnError, UnsupportedError
from kilnc.base.progress import progress_bar
from kilnc.measure.profile import summary
from kilnc.runtime import NativeModel, Region
from kilnc.runtime.models.loading import load_native
from kilnc.tools.cli import options
from kilnc.tools.cli.inputs import InputFlags
from kilnc.tools.cli.loader import ModelLoader
from kilnc.tools.cli.options import check_destination
from kilnc.tools.cli.output import (
    milliseconds,
    print_json,
    print_placement,
    print_result,
    print_table,
    print_text,
)
from kilnc.tools.overview import overview

if TYPE_CHECKING:
    from kilnc.compiler.pipeline import Compilation

LEVELS = ("graph", "te", "schedule", "loops", "unrolled", "llvm", "asm", "driver")


def inspect(
    model: options.ModelArgument,
    ir: Annotated[
        str | None, typer.Option(metavar="LEVEL", help=f"Print one of: {', '.join(LEVELS)}.")
    ] = None,
    kernel: Annotated[int | None, typer.Option(help="With --ir, print only this kernel.")] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Time each kernel.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Profile it, and write an HTML report.")
    ] = None,
    original: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="With --html, show the error against this model."),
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
    target: options.TargetOption = "host",
    precision: options.PrecisionOption = "f32",
    threads: options.ThreadsOption = None,
    backends: options.BackendsOption = None,
    records: options.RecordsOption = None,
    json: options.JsonOption = False,
) -> None:
    """Show a model's kernels, their schedules and code, or where its time goes."""
    level = ir and ir.lower()
    if level is not None and level not in LEVELS:
        raise KilnError(f"Unknown level {ir!r}. Choose from: {', '.join(LEVELS)}.")
    given = InputFlags(inputs, data, processor, column)
    flags = target, precision, threads, backends, records, given, value, at, padding
    loader = ModelLoader(model, shape, *flags, state, last_position)
    if original and not html:
        raise KilnError("--original needs --html.")
    if html and level:
        raise KilnError("--html cannot be combined with --ir. Leave one out.")
    if html:
        check_destination(html, model, given.path, original, records)
    if level is not None:
        listings = _listings(*_open_native(loader), level, kernel)
        text = "\n\n".join(f"# {title}\n{listing}" for title, listing in listings.items())
        print_result(json, listings, text.expandtabs())
        return
    compiled = loader.model._storable()
    if html:
        from kilnc.tools.cli.commands.inspect_html import write_page

        write_page(loader, compiled, html, original)
        print_result(json, {"output": str(html)}, f"Wrote {html}.")
        return
    feeds = loader.feeds(compiled) if profile else None
    report = overview(compiled, feeds)
    if json:
        print_json(report | ({"made_up_inputs": not given.path} if profile else {}))
    else:
        _print_report(report, compiled.placement, given.origin * profile)


def _open_native(loader: ModelLoader) -> tuple[NativeModel, Compilation | None]:
    if loader.is_compiled:
        if not isinstance(loader.model, NativeModel):
            raise KilnError("This model is partitioned. For its schedules, use --json, not --ir.")
        return loader.model, None
    from kilnc.compiler.onnx import NeedsValues
    from kilnc.partition.specialization import needs_values_message

    job = loader.job()
    with progress_bar() as progress:
        try:
            compilation = job.run(progress=progress)
        except NeedsValues as needed:
            try:
                compilation = job.run(progress=progress, may_specialise=False)
            except UnsupportedError:
                problem = needs_values_message(needed.names)
                raise KilnError(f"Cannot inspect this model. {problem}") from None
    return load_native(compilation.artifact, loader.threads), compilation


def _listings(
    model: NativeModel, compilation: Compilation | None, level: str, only: int | None
) -> dict[str, str]:
    from kilnc.compiler.schedule import Schedule

    entries = model.variant["kernels"]
    if only is not None and not 0 <= only < len(entries):
        raise KilnError(f"There is no kernel {only}: the model has {len(entries)}, counted from 0.")
    numbers = range(len(entries)) if only is None else [only]
    titles = {n: f"kernel {n}: {summary(entries[n]['operators'])}" for n in numbers}
    if level == "schedule":
        return {titles[n]: str(Schedule.from_json(entries[n]["schedule"])) for n in numbers}
    if compilation is None:
        raise KilnError(f"A .kiln file keeps only schedules. For {level}, inspect the ONNX model.")
    if level in ("graph", "driver"):
        return {level: str(compilation.graph if level == "graph" else compilation.program)}
    kernels = list(compilation.program.kernels.values())
    return {title: kernels[number].show(level) for number, title in titles.items()}


def _print_report(report: dict[str, Any], placement: list[Region], profiled: str) -> None:
    """`profiled` says on which inputs, or is empty."""
    for role in ("input", "output"):
        for name, spec in report[f"{role}s"].items():
            print_text(f"{role} {name}: {spec}")
    print_placement(placement)
    if report["target"] is None:
        return
    print(f"Native code for {report['target']}; {report['weight_bytes'] / 1e6:.1f} MB of weights")
    if arena := report.get("arena"):
        planned, least = (f"{arena[key] / 1e6:.1f} MB" for key in ("bytes", "lower_bound"))
        print(f"At typical sizes, the arena has {planned}, and no plan could need under {least}")
    print()
    kernels = sorted(report["kernels"], key=lambda kernel: -kernel["seconds"])
    timing = [">ms", ">GFLOP/s", ">GB/s", ">Of roofline"] if profiled else []

    def row(kernel: dict[str, Any]) -> list[object]:
        nodes, seconds = kernel["nodes"], max(kernel["seconds"], 1e-9)
        cells: list[object] = [kernel["number"], kernel["launches"]]
        if profiled:
            rates = (f"{kernel[key] / seconds / 1e9:.0f}" for key in ("operations", "bytes"))
            cells += [milliseconds(seconds), *rates, f"{kernel['of_roofline']:.0%}"]
        covered = "".join(nodes[:1]) + (f" and {len(nodes) - 1} more" if nodes[1:] else "")
        return [*cells, summary(kernel["operators"]), " x ".join(kernel["shape"]), covered]

    columns = [">Kernel", ">Launches", *timing, "Operators", "Result", "Nodes"]
    print_table(columns, map(row, kernels))
    if profiled:
        operations, moved = (rate / 1e9 for rate in report["roofline"].values())
        total = milliseconds(sum(kernel["seconds"] for kernel in kernels))
        print_text(f"\n{total} ms on {report['threads']} threads, on {profiled}.")
        print(f"The roofline is {operations:.0f} GFLOP/s and {moved:.0f} GB/s.")
