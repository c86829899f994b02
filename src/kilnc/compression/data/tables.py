"""Text files with a sample in each line, and CSV, TSV and JSON Lines files with one in each row."""

from __future__ import annotations

import csv
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from kilnc.base.errors import InputError, unknown
from kilnc.compression.data.dataset import Dataset, Item
from kilnc.runtime.arguments.inputs import quoted

SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl")
_TEXT_COLUMNS, _LABEL_COLUMNS = ("text", "sentence"), ("label", "labels")
_NO_SEPARATOR = "\x1f"

Rows: TypeAlias = Iterator[tuple[int, Mapping[str, Any]]]  # Each with the number of its line.


def open_table(path: Path, columns: Sequence[str], label_column: str | None) -> Dataset:
    """An item is the text of one column, or a tuple if `columns` names several."""
    rows = _reader(path)
    if not (header := list(next(rows(), (0, {}))[1])):
        raise InputError(f"{path} has no samples.")
    label = _column(path, header, label_column) if label_column else _usual(header, _LABEL_COLUMNS)
    names = [_column(path, header, name) for name in columns] or [_text_column(path, header, label)]

    def items() -> Iterator[Item]:
        for line, row in rows():
            if missing := [name for name in names if name not in row]:
                raise InputError(f"{path}, line {line}, has no {missing[0]!r}.")
            texts = tuple(_text(row[name]) for name in names)
            if any(texts):
                content = partial(lambda x: x, texts if texts[1:] else texts[0])
                yield Item(f"{path}, line {line}", content, _text(row.get(label or "")))

    return Dataset("text", items)


def _text(cell: object) -> str:
    return "" if cell is None else str(cell).strip()


def _usual(header: Sequence[str], names: Sequence[str]) -> str | None:
    return next((column for column in header if column.strip().casefold() in names), None)


def _column(path: Path, header: Sequence[str], name: str) -> str:
    if found := name if name in header else _usual(header, [str(name).strip().casefold()]):
        return found
    raise InputError(f"{path}: {unknown('column', name, header)}")


def _text_column(path: Path, header: Sequence[str], label: str | None) -> str:
    others = [column for column in header if column and column != label]
    # A lone cell in the first line may as well be a title, or the first sample.
    is_header = label or path.suffix.lower() == ".jsonl"
    if found := others[0] if is_header and len(others) == 1 else _usual(others, _TEXT_COLUMNS):
        return found
    raise InputError(
        f"The first line of {path} names the columns {quoted(header)}. Set `column` to the text's."
    )


def _reader(path: Path) -> Callable[[], Rows]:
    suffix = path.suffix.lower()
    if suffix == ".txt":
        return lambda: ((number, {"text": line}) for number, line in enumerate(_lines(path), 1))
    if suffix == ".jsonl":
        return partial(_objects, path)
    # Spreadsheets separate by semicolons where the decimal mark is a comma.
    header = next(filter(str.strip, _lines(path)), "")
    separator = max((_NO_SEPARATOR, "\t", ",", ";"), key=header.count)
    rows = partial(_records, path, separator)
    try:
        sum(1 for _ in rows(quotes=True))
    except InputError:
        if separator != "\t" and suffix != ".tsv":
            raise
        # Spreadsheets quote a TSV's cells, but in published datasets a quotation mark is text.
        return partial(rows, quotes=False)
    return partial(rows, quotes=True)


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from file
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"{path} is not in UTF-8. Save it with that encoding.") from None


def _records(path: Path, separator: str, quotes: bool) -> Rows:
    quoting: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    reader = csv.reader(_lines(path), delimiter=separator, quoting=quoting, strict=True)
    try:
        filled = (cells for cells in reader if any(map(str.strip, cells)))
        header = next(filled, [])
        for cells in filled:
            if any(cells[len(header) :]):
                raise csv.Error(f"It has {len(cells)} cells, but the first has {len(header)}")
            yield reader.line_num, dict(zip(header, cells + [""] * len(header), strict=False))
    except csv.Error as error:
        raise InputError(f"Cannot read {path}, line {reader.line_num}. {error}.") from None


def _objects(path: Path) -> Rows:
    for number, line in enumerate(_lines(path), 1):
        try:
            if isinstance(row := json.loads(line) if line.strip() else None, dict):
                yield number, row
            elif row is not None:
                yield number, {"text": row}
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", error)
            raise InputError(f"{path}, line {number}, is not a JSON value. {problem}.") from None
