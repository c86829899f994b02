"""`kilnc inspect --html`: gathers the report's contents, and writes the page."""

from __future__ import annotations

import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

from kilnc.base.errors import KilnError, KilnWarning, RecordsError
from kilnc.base.files import replacing
from kilnc.base.progress import progress_bar
from kilnc.base.target import find_target
from kilnc.compiler.records import Records, Trial, cpu_key
from kilnc.measure.feeds import describe
from kilnc.runtime import Model
from kilnc.runtime.models.model import Feeds
from kilnc.tools.cli.loader import ModelLoader, read_onnx
from kilnc.tools.html_report import Contents, format_page
from kilnc.tools.overview import overview


def write_page(loader: ModelLoader, model: Model, path: Path, original: str | None) -> None:
    can_run = not any(native.obstacle for native in model.natives)
    feeds = loader.feeds(model) if can_run else None
    contents = Contents(
        Path(loader.location).name,
        model,
        overview(model, feeds),
        loader.inputs.origin + (f": {describe(feeds)}" if feeds else ""),
        dict(enumerate(show() for native in model.natives for show in native.artifact.loops)),
        _trials(model, loader.records),
        _errors(loader, original, feeds) if original and feeds else (),
    )
    try:
        with replacing(path) as file:
            file.write(format_page(contents).encode())
    except OSError as error:
        raise KilnError(f"Cannot write {path}: {error.strerror}.") from None


def _trials(model: Model, path: Path | None) -> dict[int, list[float]]:
    """The relative times of this machine's tuning trials, in order, by kernel number."""
    records, by_key = Records(path), defaultdict[str, list[float]](list)
    if not model.natives or (path is None and not records.path.exists()):
        return {}
    cpu = cpu_key(find_target(model.natives[0].variant["target"]))
    try:
        for trial in records.read(Trial, cpu=cpu, threads=model.threads, status="ok"):
            by_key[trial.kernel].append(trial.relative)
    except RecordsError as error:
        warnings.warn(f"{error} The page has no tuning curves.", KilnWarning, stacklevel=2)
    kernels = (kernel for native in model.natives for kernel in native.variant["kernels"])
    return {number: by_key[kernel.get("key", "")] for number, kernel in enumerate(kernels)}


def _errors(loader: ModelLoader, original: str, feeds: Feeds) -> list[dict[str, Any]]:
    from kilnc.compression import track

    models = read_onnx(original), read_onnx(loader.location)
    with progress_bar() as progress:
        return track(*models, loader.samples or [feeds], threads=loader.threads, progress=progress)
