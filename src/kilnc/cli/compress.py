"""`kilnc compress`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from kilnc.cli import options
from kilnc.cli.options import check_destination, read_onnx, refuse_to_overwrite
from kilnc.cli.output import milliseconds, print_json, print_table, printable, progress_bar
from kilnc.cli.plugins import import_plugins, load_function
from kilnc.errors import BudgetError, KilnError


def compress(
    model: options.OnnxArgument,
    data: Annotated[
        Path | None, typer.Option(help="An .npz with samples for each input, and perhaps labels.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The .onnx file to write.")
    ] = None,
    config: options.ConfigOption = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Print the rule that governs each tensor.")
    ] = False,
    max_drop: Annotated[
        float | None, typer.Option(metavar="POINTS", help="The most accuracy to lose.")
    ] = None,
    score_data: Annotated[
        Path | None, typer.Option(help="What to score on. Default: every second sample of --data.")
    ] = None,
    metric: Annotated[
        str | None, typer.Option(metavar="FILE:FUNCTION", help="Scores the outputs and labels.")
    ] = None,
    plan: Annotated[
        Path | None, typer.Option(help="A plan to apply instead of calibrating.")
    ] = None,
    save_plan: Annotated[
        Path | None, typer.Option(help="Where the plan goes. Default: beside the output.")
    ] = None,
    plugin: options.PluginOption = None,
    prune: Annotated[float | None, typer.Option(metavar="DENSITY", hidden=True)] = None,
    distill: Annotated[bool, typer.Option("--distill", hidden=True)] = False,
    quantize: Annotated[bool, typer.Option(hidden=True)] = True,
    threads: options.ThreadsOption = None,
    json: options.JsonOption = False,
) -> None:
    """Quantize an ONNX model to int8."""
    from kilnc import compression  # Not before it is needed: it imports the whole compiler.

    import_plugins(plugin)
    source = read_onnx(model)
    if explain and plan:
        raise KilnError("A plan has no rules to explain. Give --explain a --config, or nothing.")
    if output is None:
        if not explain:
            raise KilnError("Name the file to write with -o, or only --explain the rules.")
        rows = compression.explain(source, config)
        print_json({"explanation": rows}) if json else _print_explanation(rows)
        return
    if save_plan is None and plan is None:
        save_plan = output.with_suffix(".plan.json") if output.name else None
    _check_destinations(output, save_plan, [*source.files, data, score_data, config], plan)

    failure = None
    with progress_bar() as progress:
        try:
            result = compression.compress(
                source,
                data,
                config,
                prune,
                quantize,
                distill,
                max_drop,
                metric=load_function(metric) if metric else None,
                score_data=score_data,
                plan=plan,
                threads=threads,
                progress=progress,
            )
            result.save(output)
            if save_plan:
                result.save_plan(save_plan)
        except BudgetError as error:
            result, failure, output, save_plan = error.result, error, None, None
        progress("Timing", 0, 1)
        report = result.report
    if json:
        files = {"output": output and str(output), "plan": save_plan and str(save_plan)}
        print_json(files | report | ({"explanation": result.explanation} if explain else {}))
    else:
        if explain:
            _print_explanation(result.explanation)
        _print_report(report)
        if output:
            print(printable(f"Wrote {output}" + (f" and {save_plan}." if save_plan else ".")))
    if failure:
        print(printable(f"failed: {failure} Nothing was written."), file=sys.stderr)
        raise typer.Exit(1)


def _check_destinations(
    output: Path, save_plan: Path | None, inputs: list[Path | None], plan: Path | None
) -> None:
    refuse_to_overwrite(output, plan)
    for path in filter(None, (output, save_plan)):
        check_destination(path, *inputs)
    if save_plan and save_plan.resolve() == output.resolve():
        raise KilnError(f"The model and the plan cannot both go to {output}.")


def _print_explanation(rows: list[dict[str, str]]) -> None:
    columns = ["Tensor", "Consumer", "Type", "Stage", "Method", "Rule"]
    print_table(columns, ([row[title.lower()] for title in columns] for row in rows))
    print()


def _print_report(report: dict[str, Any]) -> None:
    sides = ("before", "after")
    rows = [["Size, MB", *(f"{report['bytes'][side] / 1e6:.2f}" for side in sides)]]
    if "seconds" in report:
        rows.append(["Latency, ms", *(milliseconds(report["seconds"][side]) for side in sides)])
    if accuracy := report.get("accuracy"):
        rows.append(["Accuracy, points", *(f"{accuracy[side]:.2f}" for side in sides)])
    print_table(["", ">Before", ">After"], rows)
    print(f"\n{report['quantized_nodes']} nodes are quantized.")
    if kept := report.get("kept_in_float"):
        print(printable(f"Kept in float: {', '.join(kept)}."))
    if accuracy:
        measure, count = accuracy["measure"], accuracy["samples"]
        print(printable(f"Accuracy is {measure}, on {count} samples that did not calibrate."))
    if "output_error" in report:
        print(f"The outputs' relative error is {report['output_error']:.1e}.")
