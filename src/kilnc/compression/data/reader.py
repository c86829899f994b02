"""Reading the user's data, in any accepted form, and checking it against the model's inputs."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from kilnc.base import dtypes, npz
from kilnc.base.dtypes import Array
from kilnc.base.errors import InputError, KilnWarning, nearest
from kilnc.base.progress import Progress
from kilnc.compression.data.files import (
    FileOptions,
    check_whole_batches,
    needs_processor,
    read_feeds,
)
from kilnc.compression.data.samples import LABELS, Arrays, Batch, Samples, Spool
from kilnc.compression.data.signature import Signature
from kilnc.runtime import TensorSpec
from kilnc.runtime.arguments.dimensions import bind_dimensions
from kilnc.runtime.arguments.inputs import quoted, untyped_view

Data: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Mapping[str, Any]]

_OTHER_TABLES = (".json", ".ods", ".parquet", ".xls", ".xlsx")


def read_samples(
    data: Data,
    signature: Signature,
    options: FileOptions | None = None,
    progress: Progress = lambda *_: None,
) -> Samples:
    reader = _Reader(signature)
    source = reader.open(data, options or FileOptions(), progress)

    def read() -> Iterator[Batch]:
        start = 0
        for arrays in source():
            yield (batch := reader.batch(arrays, start))
            start += batch.size

    count, labelled = 0, set()
    shapes: dict[str, tuple[int, ...]] = {}
    for count, batch in enumerate(read(), 1):
        current = {name: array.shape for name, array in batch.feeds.items()}
        shapes = current if count == 1 else {k: v for k, v in shapes.items() if v == current[k]}
        labelled.add(batch.labels is not None)
        for name, array in batch.feeds.items():
            if dtypes.as_dtype(array.dtype).is_float and np.isnan(array).any():
                raise InputError(f"The data for {name!r} has NaN in {batch.place}.")
    if not count:
        raise InputError(f"{reader.subject} has no samples.")
    if len(labelled) > 1:
        raise InputError(f"Only some of the feeds have {LABELS!r}. Give them to all or to none.")
    return Samples(read, count, shapes)


class _Reader:
    def __init__(self, signature: Signature) -> None:
        self.signature, self.types, self.shapes = signature, signature.types, signature.shapes
        self.step = 0  # Samples per batch, or 0 if the data comes as feeds.
        self.names: list[str] = []  # Of the samples, if they come from a folder or a table.
        self.subject = "The data"

    def open(
        self, data: Data, options: FileOptions, progress: Progress
    ) -> Callable[[], Iterator[Arrays]]:
        if not (isinstance(options.max_samples, int) and options.max_samples > 0):
            raise InputError(f"`max_samples` must be a count, not {options.max_samples!r}.")
        path = Path(data).expanduser() if isinstance(data, str | os.PathLike) else None
        if path and needs_processor(path):
            return Spool(self.processed(path, options, progress)).__iter__
        if path and path.is_file() and path.suffix.lower() in _OTHER_TABLES:
            raise InputError(f"Cannot read {path}. Save it as .csv, .tsv or .jsonl.")
        if path:
            shapes = npz.read_shapes(path)
            return self.split(shapes, lambda name: npz.read_slices(path, name, self.step))
        if isinstance(data, Mapping):
            whole = self.arrays(data)
            shapes = {name: array.shape for name, array in whole.items()}
            return self.split(shapes, lambda name: _slices(whole[name], self.step))
        if not isinstance(data, Iterable) or isinstance(data, np.ndarray | bytes):
            raise InputError(
                "The data must be a file, a folder, a dictionary of arrays, or feeds to iterate "
                f"over, not {type(data).__name__}. The model's inputs are {quoted(self.types)}."
            )
        if isinstance(data, Sequence):
            return lambda: map(self.arrays, data)
        return Spool(map(self.arrays, data)).__iter__  # An iterator can be read only once.

    def processed(self, path: Path, options: FileOptions, progress: Progress) -> Iterator[Arrays]:
        self.step = self.signature.extent(next(iter(self.types), ""), 0) or 1
        self.subject = str(path)
        for feeds, names in read_feeds(path, options, self.signature, self.step, progress):
            self.names += names
            try:
                arrays = self.arrays(feeds)
            except InputError as error:
                raise InputError(f"The processor does not suit {names[0]}. {error}") from None
            self.batch(arrays, len(self.names) - len(names))  # A mistake shows at once.
            yield arrays

    def arrays(self, feeds: object) -> Arrays:
        if not isinstance(feeds, Mapping):
            raise InputError(
                f"Each feed must be a dictionary of arrays named {quoted(self.types)}, "
                f"not {type(feeds).__name__}."
            )
        return {name: _as_array(feeds[name], name) for name in self.used_names(feeds)}

    def used_names(self, names: Iterable[str]) -> list[str]:
        others = [name for name in names if name not in (*self.types, LABELS)]
        for name in self.types:
            if name not in names:
                close = nearest(name, others)
                hint = f"Rename {close!r}?" if close else f"Its arrays are {quoted(names)}."
                raise InputError(f"The data has no array for the input {name!r}. {hint}")
        if others:
            message = f"Ignoring the data's {quoted(others)}: neither an input nor {LABELS!r}."
            warnings.warn(message, KilnWarning, stacklevel=2)
        return [name for name in names if name not in others]

    def split(
        self, shapes: Mapping[str, tuple[int, ...]], slices: Callable[[str], Iterator[Array]]
    ) -> Callable[[], Iterator[Arrays]]:
        """Splits whole arrays into batches of the model's fixed batch size, or else of 1."""
        names = self.used_names(shapes)
        counts = {name: shapes[name][0] if shapes[name] else None for name in names}
        count = next(iter(counts.values()), 0)
        if count is None or len(set(counts.values())) > 1:
            listed = ", ".join(f"{name!r} has shape {shapes[name]}" for name in names)
            raise InputError(f"The first axis of each array must count the samples, but {listed}.")
        # An input with one axis fewer than its data has no batch axis, and takes a bare sample.
        bare = {n for n, s in self.shapes.items() if s is not None and len(s) == len(shapes[n]) - 1}
        sizes = (shape[0] for name, shape in self.shapes.items() if shape and name not in bare)
        self.step = step = max([1, *(size for size in sizes if isinstance(size, int))])
        check_whole_batches(count, step)

        def read() -> Iterator[Arrays]:
            for parts in islice(zip(*map(slices, names), strict=True), count // step):
                pairs = zip(names, parts, strict=True)
                yield {name: part[0, ...] if name in bare else part for name, part in pairs}

        return read

    def batch(self, arrays: Arrays, start: int) -> Batch:
        """`start` is the number of its first sample."""
        size = self.step or next((len(arrays[x]) for x in self.types if arrays[x].ndim), 1)
        numbers = range(start, start + max(size, 1))
        names = self.names[start : start + size] or [f"sample {number}" for number in numbers]
        batch = Batch({}, arrays.get(LABELS), size, names)
        try:
            feeds = {name: _converted(arrays[name], self.types[name], name) for name in self.types}
            specs = [
                TensorSpec(name, feeds[name].dtype, tuple(shape))
                for name, shape in self.shapes.items()
                if shape is not None
            ]
            bind_dimensions(specs, [feeds[spec.name].shape for spec in specs])
        except InputError as error:
            raise InputError(
                f"The data does not fit the model, in {batch.place}. {error}"
            ) from None
        return replace(batch, feeds=feeds)


def _slices(array: Array, step: int) -> Iterator[Array]:
    return (array[start : start + step] for start in range(0, len(array), step))


def _as_array(given: Any, name: str) -> Array:
    if not isinstance(given, list | tuple | int | float):
        array = untyped_view(given, f"The data for {name!r}")
    else:
        try:
            array = np.asarray(given)
        except ValueError:
            raise InputError(f"The rows of {name!r} differ in length. Pad them.") from None
    if array.dtype.hasobject:
        raise InputError(f"The data for {name!r} holds Python objects, not numbers.")
    return array


def _converted(array: Array, dtype: dtypes.DType, name: str) -> Array:
    """Accepts float64, which is NumPy's default, but not integers for floats: likely raw pixels."""
    wanted = dtype.numpy
    if array.dtype == wanted:
        return array
    if array.dtype.kind in ("f" if dtype.is_float else "iub"):
        with np.errstate(over="ignore"):
            converted = array.astype(wanted)
        if dtype.is_float or np.array_equal(converted, array):
            return converted
    raise InputError(f"Input {name!r} must be {wanted}, not {array.dtype}.")
