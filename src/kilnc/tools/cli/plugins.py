"""Imports the user's Python code, named on the command line as a file or a module."""

from __future__ import annotations

import importlib
import re
import runpy
from collections.abc import Callable
from typing import Any

from kilnc.base.errors import KilnError, unknown


def _import(module: str) -> dict[str, Any]:
    try:
        if module.lower().endswith(".py"):
            return runpy.run_path(module)
        return vars(importlib.import_module(module))
    except KilnError:
        raise
    except Exception as error:  # The user's code may raise anything.
        raise KilnError(f"Cannot load {module}: {type(error).__name__}: {error}") from None


def import_plugins(modules: list[str] | None) -> None:
    for module in modules or ():
        _import(module)


def load_processor(given: str | None) -> Callable[..., Any] | str | None:
    """A repository's or a folder's name is passed on as it is."""
    return load_function(given) if given and re.search(r"\.py$|.:\w+$", given.lower()) else given


def load_function(given: str) -> Callable[..., Any]:
    module, _, name = given.rpartition(":")
    if not module or not name:
        raise KilnError(f"Expected FILE:FUNCTION, such as scores.py:accuracy, not {given!r}.")
    functions: dict[str, Callable[..., Any]] = {
        key: value for key, value in _import(module).items() if callable(value)
    }
    if name not in functions:
        raise KilnError(f"{module}: {unknown('function', name, functions)}")
    return functions[name]
