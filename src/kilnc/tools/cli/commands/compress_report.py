"""What `kilnc compress` prints."""

from __future__ import annotations

from typing import Any

from kilnc.tools.cli.output import milliseconds, print_table, print_text


def print_explanation(rows: list[dict[str, str]]) -> None:
    columns = ["Tensor", "Consumer", "Type", "Stage", "Method", "Rule"]
    print_table(columns, ([row[title.lower()] for title in columns] for row in rows))
    print()


def print_report(report: dict[str, Any]) -> None:
    if trials := report.get("trials"):
        _print_trials(trials)
    if len(report["stages"]) > 1:
        _print_stages(report["stages"])
    sides = ("before", "after")
    rows = [["Size, MB", *(f"{report['bytes'][side] / 1e6:.2f}" for side in sides)]]
    if "seconds" in report:
        rows.append(["Latency, ms", *(milliseconds(report["seconds"][side]) for side in sides)])
    if accuracy := report.get("accuracy"):
        rows.append(["Accuracy, points", *(f"{accuracy[side]:.2f}" for side in sides)])
    print_table(["", ">Before", ">After"], rows)
    print(f"\n{_are(report['quantized_nodes'], 'node')} quantized.")
    if groups := report.get("pruned_groups"):
        left, units = map(sum, zip(*groups.values(), strict=True))
        print(f"{_are(len(groups), 'group')} pruned, to {left} of {units} channels and heads.")
    if blocks := report.get("dropped_blocks"):
        print(f"{_are(len(blocks), 'residual block')} dropped.")
    if gainless := report.get("no_faster_in_int8"):
        print(f"{_are(len(gainless), 'layer')} left in float, since int8 would be no faster.")
    if kept := report.get("kept_in_float"):
        print_text(f"Kept in float for accuracy: {', '.join(kept)}.")
    if accuracy:
        measure, count = accuracy["measure"], accuracy["samples"]
        print_text(f"Accuracy is {measure}, on {count} held-out samples.")
    if "output_error" in report:
        _print_comparison(report)


def _are(count: int, noun: str) -> str:
    return f"1 {noun} is" if count == 1 else f"{count} {noun}s are"


def _print_comparison(report: dict[str, Any]) -> None:
    count, available, worst = report["samples"], report["available_samples"], report["worst_sample"]
    subset = f"all {count}" if count == available else f"a random {count} of the {available}"
    use = "also calibrated" if report["samples_calibrated"] else "were held out"
    print(f"On {subset} samples, which {use}:")
    print(f"  The outputs' relative error is {report['output_error']:.1e}.")
    print_text(f"  Agreement is {report['agreement']:.1%} ({report['agreement_measure']}).")
    print_text(f"  The worst is {worst['name']}, with an error of {worst['error']:.1e}.")


def _print_trials(trials: list[dict[str, Any]]) -> None:
    rows = (
        [
            f"{row['density']:.2f}",
            row["dropped_blocks"],
            row["quantized_layers"],
            f"{row['bytes'] / 1e6:.2f}",
            milliseconds(row["seconds"]),
            f"{row['accuracy']:.2f}",
            "chosen" * row["chosen"],
        ]
        for row in trials
    )
    print_table(
        [">Mean density", ">Blocks dropped", ">Layers in int8", ">MB", ">ms", ">Accuracy", ""], rows
    )
    print()


def _print_stages(stages: list[dict[str, Any]]) -> None:
    rows = (
        [
            row["stage"] + " (resumed)" * bool(row.get("resumed")),
            f"{row['bytes'] / 1e6:.2f}",
            milliseconds(row["seconds"]) if "seconds" in row else "",
            f"{row['output_error']:.1e}" if "output_error" in row else "",
            f"{row['drop']:.2f}" if "drop" in row else "",
        ]
        for row in stages
    )
    print_table(["After", ">MB", ">ms", ">Error", ">Points lost"], rows)
    print()
