"""Locks that a forked child can go on using."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, TypeVar

from kilnc.base.system import host

Lock = TypeVar("Lock", bound=AbstractContextManager[Any])


def fork_safe(lock: Lock) -> Lock:
    """Makes `fork` acquire `lock`, which a thread missing from the child could hold for ever.

    Locks are acquired in reverse order of registration, so register an outer lock last.
    """

    def release() -> None:
        lock.__exit__(None, None, None)

    host.at_fork(before=lock.__enter__, after_in_parent=release, after_in_child=release)
    return lock
