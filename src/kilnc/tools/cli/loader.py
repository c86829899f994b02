"""Loads or compiles the model that the command line names."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kilnc.base.dtypes import Array
from kilnc.base.errors import KilnError
from kilnc.base.progress import progress_bar
from kilnc.measure.feeds import made_up_feeds
from kilnc.runtime import Model, load
from kilnc.runtime.models.loading import is_compiled, read_model
from kilnc.tools.cli.inputs import InputFlags, signature_of
from kilnc.tools.cli.options import (
    parse_points,
    parse_shapes,
    parse_state,
    parse_values,
    split_list,
)

if TYPE_CHECKING:
    from kilnc.compiler.job import Job
    from kilnc.compiler.onnx import SourceModel
    from kilnc.compiler.onnx.inputs import Shapes


@dataclass
class ModelLoader:
    location: str  # A path or an hf:// address.
    shape: list[str] | None
    target: str
    precision: str
    threads: int | None
    backends: str | None
    records: Path | None
    inputs: InputFlags = field(default_factory=InputFlags)  # Backends are measured on them too.
    value: list[str] | None = None
    at: list[str] | None = None
    padding: str | None = None
    state: list[str] | None = None
    last_position: str | None = None
    will_run: bool = True  # If not, a .kiln file may be for another machine.
    onnx_path: Path | None = None  # Set once an ONNX file is compiled.

    def __post_init__(self) -> None:
        self.shapes, self.is_compiled = parse_shapes(self.shape), is_compiled(self.location)
        self.values, self.points = parse_values(self.value), parse_points(self.at)

    @property
    def timed_shapes(self) -> Shapes:
        """To make up inputs with."""
        return {**next(iter(self.points), {}), **self.shapes}

    @cached_property
    def samples(self) -> list[dict[str, Array]]:
        return self.inputs.read(
            lambda: signature_of(
                self.model if self.is_compiled else read_onnx(self.location), self.values
            )
        )

    def feeds(self, model: Model) -> dict[str, Array]:
        return self.samples[0] if self.samples else made_up_feeds(model, self.timed_shapes)

    def job(self, examples: Shapes | None = None) -> Job:
        from kilnc.compiler.job import Job  # A .kiln file runs without the compiler.

        options = self.shapes, self.target, self.precision.lower(), self.threads, self.records
        named: dict[str, Any] = {"values": self.values, "at": self.points, "padding": self.padding}
        named |= {"state": parse_state(self.state), "last_position": self.last_position}
        return Job.of(self.location, *options, **named, examples=examples)

    @cached_property
    def model(self) -> Model:
        if self.is_compiled:
            options = self.target, self.precision, self.backends, self.padding, self.last_position
            if options != ("host", "f32", None, None, None) or self.values or self.state:
                flags = "--target, --precision, --backends, --value, --padding and --state"
                raise KilnError(f"{self.location} is already compiled. Leave out {flags}.")
            return (load if self.will_run else read_model)(self.location, self.threads)
        from kilnc.partition.fallback import compile_job
        from kilnc.partition.redeclaration import shapes_of
        from kilnc.partition.selection import BackendSelection

        feeds = next(iter(self.samples), None)
        job = self.job(shapes_of(feeds))
        selection = BackendSelection.of(split_list(self.backends) or None, feeds=feeds)
        self.onnx_path = job.source.path
        with progress_bar() as progress:
            return compile_job(job, selection, progress)


def read_onnx(model: str) -> SourceModel:
    from kilnc.compiler.onnx import read_source

    if is_compiled(model):
        raise KilnError(f"{model} is already compiled. This command needs the ONNX model.")
    return read_source(model)
