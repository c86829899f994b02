"""Callbacks from an object's parts to the object."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def weakly(method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A bound method that makes no cycle, which would keep its object until a full collection."""
    assert isinstance(method, MethodType)
    return partial(method.__func__, weakref.proxy(method.__self__))
