"""Stopping a call that is running, for Ctrl-C or `RunOptions.terminate`.

Python runs signal handlers only between its own instructions. So a long native call comes back to
Python now and then, through `abi.Call.POLL`, and stops if that raises.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Protocol

from kilnc.base.errors import CancelledError
from kilnc.base.system import host


class Terminable(Protocol):
    terminate: bool


_run_options: ContextVar[Terminable | None] = ContextVar("run_options", default=None)
_main_thread = threading.main_thread().ident  # Looking it up would be a twentieth of a short call.


def _become_main_thread() -> None:
    global _main_thread
    _main_thread = threading.get_ident()


host.at_fork(after_in_child=_become_main_thread)


@contextmanager
def watching(options: Terminable) -> Iterator[None]:
    """This thread's calls in the block stop once `options.terminate` is set."""
    token = _run_options.set(options)
    try:
        check_terminate()
        yield
    finally:
        _run_options.reset(token)


def may_be_cancelled() -> bool:
    """Signal handlers run on the main thread. Any other need not wait for the GIL to ask."""
    return threading.get_ident() == _main_thread or _run_options.get() is not None


def check_terminate() -> None:
    if (options := _run_options.get()) is not None and options.terminate:
        raise CancelledError("The call was not run to its end: RunOptions.terminate is set.")


class Poll:
    """The callback of one call at a time. It is spent once it has stopped a call."""

    def __init__(self) -> None:
        self.raised: list[BaseException] = []
        next(answers := _answers(self.raised))
        self._function = ctypes.CFUNCTYPE(ctypes.c_int64)(partial(next, answers, 1))
        self.address = ctypes.cast(self._function, ctypes.c_void_p).value or 0


def _answers(raised: list[BaseException]) -> Iterator[int]:
    """A generator resumes inside its `try`. In a function, a handler could raise before that."""
    try:
        while True:
            yield 0
            check_terminate()
    except BaseException as error:  # ctypes would print it, and go on.
        raised.append(error)
