"""One object per value, so that comparing and hashing never walk a tree."""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

_instances: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


class Interned(type):
    """A metaclass: constructing from equal positional arguments gives the same object."""

    def __call__(cls, *arguments: Any) -> Any:
        key = (cls, *arguments)
        instance = _instances.get(key)
        if instance is None:
            instance = _instances.setdefault(key, super().__call__(*arguments))
        return instance
