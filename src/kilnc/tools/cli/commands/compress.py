"""`kilnc compress`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

import kilnc
from kilnc.base.errors import BudgetError, KilnError
from kilnc.base.progress import progress_bar
from kilnc.tools.cli import options
from kilnc.tools.cli.commands.compress_report import print_explanation, print_report
from kilnc.tools.cli.loader import read_onnx
from kilnc.tools.cli.options import check_destination, refuse_to_overwrite
from kilnc.tools.cli.output import print_json, print_text
from kilnc.tools.cli.plugins import import_plugins, load_function, load_processor


def compress(
    model: options.OnnxArgument,
    data: options.DataOption = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The .onnx file to write. A .kiln name compiles too."),
    ] = None,
    config: options.ConfigOption = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Print the rule that governs each tensor.")
    ] = False,
    max_drop: Annotated[
        float | None, typer.Option(metavar="POINTS", help="Maximum accuracy loss.")
    ] = None,
    max_latency: Annotated[
        float | None, typer.Option(metavar="MS", help="Latency budget. Implies a search.")
    ] = None,
    max_size: Annotated[
        float | None, typer.Option(metavar="MB", help="File size budget. Implies a search.")
    ] = None,
    min_speedup: Annotated[
        float | None, typer.Option(metavar="TIMES", help="Speed to reach. Implies a search.")
    ] = None,
    score_data: Annotated[
        Path | None, typer.Option(help="Validation samples. Default: a random half of --data.")
    ] = None,
    metric: Annotated[
        str | None, typer.Option(metavar="FILE:FUNCTION", help="Scores the outputs and labels.")
    ] = None,
    plan: Annotated[
        Path | None, typer.Option(help="A plan to apply instead of calibrating.")
    ] = None,
    save_plan: Annotated[
        Path | None, typer.Option(help="The plan to write. Default: beside the output.")
    ] = None,
    plugin: options.PluginOption = None,
    prune: Annotated[
        str | None,
        typer.Option(
            metavar="DENSITY", help="The fraction of channels to keep, or auto to search."
        ),
    ] = None,
    distill: Annotated[bool, typer.Option("--distill", help="Distil on --data.")] = False,
    quantize: Annotated[bool, typer.Option(help="Whether to quantize to int8.")] = True,
    weights: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="Narrow only the weights: int4, int8, float16."),
    ] = None,
    blocks: Annotated[
        float | None, typer.Option(metavar="SHARE", help="The fraction of residual blocks to keep.")
    ] = None,
    processor: options.ProcessorOption = None,
    column: options.ColumnOption = None,
    label_column: Annotated[str | None, typer.Option(help="A table's column of labels.")] = None,
    max_samples: options.MaxSamplesOption = 4096,
    target: options.TargetOption = "host",
    checkpoints: Annotated[
        Path | None,
        typer.Option(help="Keep finished stages here. Default: beside the output, until done."),
    ] = None,
    threads: options.ThreadsOption = None,
    json: options.JsonOption = False,
) -> None:
    """Prune an ONNX model, distil it and quantize it to int8."""
    from kilnc import compression
    from kilnc.compression.storage.checkpoints import Checkpoints

    import_plugins(plugin)
    source, density = read_onnx(model), _density(prune)
    weights = weights and weights.lower()
    if explain and plan:
        raise KilnError("--explain cannot be combined with --plan, which has no rules.")
    if output is None:
        if not explain:
            raise KilnError("Name the file to write with -o, or use --explain to print the rules.")
        rows = compression.explain(
            source, config, density, quantize, distill, weights=weights, target=target
        )
        print_json({"explanation": rows}) if json else print_explanation(rows)
        return
    if save_plan is None and plan is None:
        save_plan = output.with_suffix(".plan.json") if output.name else None
    inputs, compiled = [*source.files, data, score_data, config], None
    if output.suffix.lower() == ".kiln":
        compiled, output = output, output.with_suffix(".onnx")
        check_destination(compiled, *inputs, plan, save_plan)
    _check_destinations(output, save_plan, inputs, plan)
    stages = checkpoints or output.with_name(f"{output.name}.stages")

    failure = None
    with progress_bar() as progress:
        try:
            result = compression.compress(
                source,
                data,
                config,
                density,
                quantize,
                distill,
                max_drop,
                weights=weights,
                blocks=blocks,
                target=target,
                processor=load_processor(processor),
                column=column,
                label_column=label_column,
                max_samples=max_samples,
                max_latency=max_latency and max_latency / 1e3,
                max_size=max_size and max_size * 1e6,
                min_speedup=min_speedup,
                checkpoints=stages,
                metric=load_function(metric) if metric else None,
                score_data=score_data,
                plan=plan,
                threads=threads,
                progress=progress,
            )
            result.save(output)
            if save_plan:
                result.save_plan(save_plan)
            if compiled:
                progress("Compiling", 0, 1)
                kilnc.compile(output, target=target, threads=threads).save(compiled)
            if checkpoints is None:
                Checkpoints.at(stages).clear()
        except BudgetError as error:
            result, failure, output, save_plan, compiled = error.result, error, None, None, None
        progress("Timing", 0, 1)
        report = result.report
    if json:
        files = {"output": output and str(output), "plan": save_plan and str(save_plan)}
        files |= {"compiled": str(compiled)} if compiled else {}
        print_json(files | report | ({"explanation": result.explanation} if explain else {}))
    else:
        if explain:
            print_explanation(result.explanation)
        print_report(report)
        if written := [str(path) for path in (output, save_plan, compiled) if path]:
            print_text(f"Wrote {' and '.join(written)}.")
    if failure:
        print_text(f"failed: {failure} Nothing was written.", error=True)
        raise typer.Exit(1)


def _density(given: str | None) -> Any:
    """Anything but a number is passed on as text, for `compress` to accept or reject."""
    try:
        return None if given is None else float(given)
    except ValueError:
        return str(given).lower()


def _check_destinations(
    output: Path, save_plan: Path | None, inputs: list[Path | None], plan: Path | None
) -> None:
    refuse_to_overwrite(output, plan)
    for path in filter(None, (output, save_plan)):
        check_destination(path, *inputs)
    if save_plan and save_plan.resolve() == output.resolve():
        raise KilnError(f"--output and --save-plan both name {output}. Change one.")
