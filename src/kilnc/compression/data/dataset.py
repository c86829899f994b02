"""Samples as they lie on disk, before a processor turns them into feeds."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from kilnc.base.errors import UnsupportedError

Kind = Literal["image", "sound", "text"]


@dataclass(frozen=True)
class Item:
    name: str  # Its file, and any line.
    open: Callable[[], Any]  # Gives a processor's argument.
    label: str = ""


@dataclass(frozen=True)
class Dataset:
    kind: Kind
    items: Callable[[], Iterator[Item]]  # Reads from the start each time.


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UnsupportedError(
            f'This data needs {module.partition(".")[0]}. Run: pip install "kilnc[data]"'
        ) from None
