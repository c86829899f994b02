"""The options that several commands share, and their validation."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from kilnc.base.errors import KilnError
from kilnc.base.target import GPUS, LEVELS

ModelArgument = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="An .onnx or .kiln file, or hf://owner/repo/file.onnx."),
]
OnnxArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="An .onnx file, or hf://owner/repo/file.onnx.")
]
ShapeOption = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=AxB", help="An input's shape, such as input_ids=1x128."),
]
ValueOption = Annotated[
    list[str] | None,
    typer.Option("--value", metavar="NAME=VALUE", help="Pin an input, such as sr=16000 or to=3,4."),
]
AtOption = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=AxB", help="Optimize for a shape that stays dynamic. Repeatable."),
]
PaddingOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Skip the tokens where this input is 0.")
]
StateOption = Annotated[
    list[str] | None,
    typer.Option(metavar="INPUT=OUTPUT", help="Feed an output back to an input, or auto."),
]
LastPositionOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Compute only this output's last position.")
]
TargetOption = Annotated[
    str,
    typer.Option(
        help=f"host, {', '.join(level.name for level in (*reversed(LEVELS), *GPUS))}. "
        "List several CPU levels with commas, or use x86-64 for all of its levels."
    ),
]
PrecisionOption = Annotated[str, typer.Option(help="f32, or bf16 or tf32 for GEMM operands.")]
ThreadsOption = Annotated[int | None, typer.Option(help="Default: all available CPUs.")]
BackendsOption = Annotated[
    str | None,
    typer.Option(help="native, onnxruntime, openvino, torch. Several partition the model."),
]
InputsOption = Annotated[
    Path | None,
    typer.Option("--inputs", help="An .npz with an array for each input. Default: generated."),
]
DataOption = Annotated[
    Path | None,
    typer.Option(
        "--data", help="Samples: a folder of images or sounds, or .npz, .txt, .csv, .tsv or .jsonl."
    ),
]
ProcessorOption = Annotated[
    str | None,
    typer.Option(
        help="Makes feeds of them: a Hugging Face repository or folder, or FILE.py:FUNCTION."
    ),
]
ColumnOption = Annotated[
    list[str] | None, typer.Option(help="A table's column of text. Repeat it for a pair.")
]
MaxSamplesOption = Annotated[
    int, typer.Option(min=1, help="Of a larger folder or table, a random subset is read.")
]
RecordsOption = Annotated[
    Path | None, typer.Option(metavar="DB", help="The tuning database. Default: your own.")
]
ConfigOption = Annotated[Path | None, typer.Option(help="Compression strategies, in YAML or JSON.")]
PluginOption = Annotated[
    list[str] | None,
    typer.Option(help="A Python file or module that registers compression methods."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]


def split_list(text: str | None) -> list[str]:
    return [item.strip().lower() for item in (text or "").split(",") if item.strip()]


def parse_shapes(given: list[str] | None, flag: str = "--shape") -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for text in given or ():
        name, _, sizes = (part.strip() for part in text.rpartition("="))
        if not name or not re.fullmatch(r"(\d{1,18}(\s*[xX\u00d7,]\s*\d{1,18})*)?", sizes):
            raise KilnError(f"{flag} {text!r} should look like input_ids=1x128.")
        shape = tuple(map(int, re.findall(r"\d+", sizes)))
        if shapes.setdefault(name, shape) != shape:
            raise KilnError(f"{flag} gives {name!r} two different shapes.")
    return shapes


def parse_points(given: list[str] | None) -> list[dict[str, tuple[int, ...]]]:
    """Each `--at` is one call's shapes, joined by `+`."""
    return [parse_shapes(point.split("+"), "--at") for point in given or ()]


def parse_values(given: list[str] | None) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for text in given or ():
        name, _, literal = (part.strip() for part in text.partition("="))
        if not name or not literal:
            raise KilnError(f"--value {text!r} should look like sr=16000.")
        if name in values:
            raise KilnError(f"--value gives {name!r} twice.")
        values[name] = _parse_value(literal)
    return values


def _parse_value(literal: str) -> Any:
    """JSON, in which a list needs no outer brackets. Anything else is text."""
    for text in (literal, literal.lower(), f"[{literal}]"):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return literal


def refuse_to_overwrite(output: Path, *sources: str | Path | None) -> None:
    for source in sources:
        if source and output.exists() and Path(source).exists() and output.samefile(source):
            raise KilnError(f"The output would overwrite {source}. Choose another name.")


def check_destination(path: Path, *sources: str | Path | None) -> None:
    """Called before the work starts, so that a mistyped folder does not waste minutes of it."""
    refuse_to_overwrite(path, *sources)
    if path.is_dir() or not path.expanduser().absolute().parent.is_dir():
        reason = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
        raise KilnError(f"Cannot write {path}: {reason}.")


def parse_state(given: list[str] | None) -> dict[str, str] | str | None:
    if not given or given == ["auto"]:
        return "auto" if given else None
    if wrong := [pair for pair in given if "=" not in pair]:
        raise KilnError(f"--state takes auto, or INPUT=OUTPUT, not {wrong[0]!r}.")
    return {past: present for past, _, present in (pair.partition("=") for pair in given)}
