"""Reading a folder or a table into feeds, a batch at a time."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from kilnc.base.errors import InputError, KilnWarning
from kilnc.base.progress import Progress
from kilnc.compression.data import tables
from kilnc.compression.data.dataset import Dataset, Item
from kilnc.compression.data.folders import UnreadableFile, open_folder
from kilnc.compression.data.labels import number_labels
from kilnc.compression.data.processors import ProcessorSource, open_processor
from kilnc.compression.data.samples import LABELS, random_subset
from kilnc.compression.data.signature import Signature
from kilnc.runtime.arguments.inputs import quoted

MAX_SAMPLES = 4096  # Their feeds are spooled to disk, where a photo takes 0.6 MB.


@dataclass(frozen=True)
class FileOptions:
    processor: ProcessorSource | None = None
    column: str | Sequence[str] | None = None
    label_column: str | None = None
    max_samples: int = MAX_SAMPLES


def needs_processor(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in tables.SUFFIXES


def read_feeds(
    path: Path, options: FileOptions, signature: Signature, size: int, progress: Progress
) -> Iterator[tuple[Mapping[str, Any], list[str]]]:
    """The feeds of `size` samples at a time, with their names."""
    dataset = _open(path, options)
    processor = open_processor(options.processor, dataset.kind, signature)
    dataset, count, names = processor.arranged(dataset), 0, set[str]()
    for item in dataset.items():
        count += 1
        names.add(item.label)
    labels = number_labels(names, signature.classes, processor.class_names, not path.is_dir())
    if labels is None and options.label_column:
        raise InputError(
            f"{path}: the labels {quoted(sorted(names)[:5])} are neither numbers nor the names of "
            "the model's classes. Write each class's index."
        )
    if count > options.max_samples == MAX_SAMPLES:
        message = f"Using a random {options.max_samples} of the {count} samples in {path}."
        warnings.warn(f"{message} Set `max_samples` for more.", KilnWarning, stacklevel=2)
    chosen = random_subset(count, max(options.max_samples, size))
    opened = _opened(item for number, item in enumerate(dataset.items()) if number in chosen)
    for done in range(0, len(chosen) + 1, size):
        progress("Reading", done, len(chosen))
        if len(batch := list(islice(opened, size))) < size:
            check_whole_batches(done + len(batch), size)
            return
        items, contents = zip(*batch, strict=True)
        feeds = processor.feeds(contents, items[0].name)
        classes = {LABELS: [labels[item.label] for item in items]} if labels else {}
        yield {**feeds, **classes}, [item.name for item in items]


def check_whole_batches(count: int, size: int) -> None:
    if 0 < count < size:
        raise InputError(f"The model's batch size is {size}, but there are {count} samples.")
    if count % size:
        message = f"Ignoring the last {count % size} samples: the model's batch size is {size}."
        warnings.warn(message, KilnWarning, stacklevel=2)


def _open(path: Path, options: FileOptions) -> Dataset:
    columns = [options.column] if isinstance(options.column, str) else options.column or []
    if not path.is_dir():
        return tables.open_table(path, columns, options.label_column)
    if columns or options.label_column:
        raise InputError(f"{path} is a folder, and has no columns. Its subfolders are its labels.")
    return open_folder(path)


def _opened(items: Iterator[Item]) -> Iterator[tuple[Item, Any]]:
    """Skips damaged files, unless all are."""
    failures, is_empty = list[UnreadableFile](), True
    for item in items:
        try:
            yield item, item.open()
            is_empty = False
        except UnreadableFile as error:
            failures.append(error)
    if failures and is_empty:
        raise InputError(str(failures[0]))
    for failure in failures:
        warnings.warn(f"{str(failure).rstrip('.')}. It is left out.", KilnWarning, stacklevel=2)
