"""Sharing work with helper processes, whose results come back some other way.

A fork starts at once and has the parent's objects. It runs no `__main__`, and a daemonic process
may have one. Where there are no forks, a new interpreter must first import the compiler, and so
pays only for more work.

Nobody waits for a helper: its work may be unfinished when the block ends and kills it. So one that
fails, or that inherits a lock from another thread and hangs, costs only time.
"""

from __future__ import annotations

import gc
import mmap
import os
import pickle
import signal
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import IO, NoReturn, TypeVar

from kilnc.base.system.interpreters import has_interpreter, start_interpreter

Item = TypeVar("Item")
_Share = Iterator[tuple[int, Item]]

# Each process needs this many kernels for a helper's start to pay. The second is timed under Wine.
_ITEMS_PER_FORK, _ITEMS_PER_INTERPRETER = 3, 24


def shared_with_helpers(
    items: Sequence[Item], work: Callable[[Item], object], processors: int
) -> AbstractContextManager[_Share[Item]]:
    """Helpers do `work` on some of `items`, and the block gets the others, with their positions."""
    if hasattr(os, "fork"):
        return with_forks(items, work, min(processors, len(items) // _ITEMS_PER_FORK) - 1)
    count = min(processors, len(items) // _ITEMS_PER_INTERPRETER) - 1
    return with_interpreters(items, work, count if has_interpreter() else 0)


def _untaken(items: Sequence[Item], taken: mmap.mmap) -> _Share[Item]:
    for position, item in enumerate(items):
        if not taken[position]:  # Two processes may both pass here, and then both do the work.
            taken[position] = 1
            yield position, item


@contextmanager
def with_forks(
    items: Sequence[Item], work: Callable[[Item], object], count: int
) -> Iterator[_Share[Item]]:
    taken, parent, children = mmap.mmap(-1, len(items) + 1), os.getpid(), list[int]()
    try:
        # Python warns of the locks of other threads, and the system may refuse a process.
        with warnings.catch_warnings(action="ignore"), suppress(OSError):
            for _ in range(count):
                children.append(os.fork() or _serve_fork(_untaken(items, taken), work, parent))
        yield _untaken(items, taken)
    finally:
        for child in children:
            with suppress(OSError):  # The program may be reaping its children itself.
                if os.waitpid(child, os.WNOHANG)[0] == 0:
                    os.kill(child, signal.SIGKILL)
                    os.waitpid(child, 0)


def _serve_fork(items: _Share[Item], work: Callable[[Item], object], parent: int) -> NoReturn:
    """None of the program's own code may run here: no signal handler, finalizer or exit hook."""
    try:
        gc.disable()
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        for _, item in items:
            if os.getppid() == parent:
                work(item)
    finally:
        os._exit(0)


@contextmanager
def with_interpreters(
    items: Sequence[Item], work: Callable[[Item], object], count: int
) -> Iterator[_Share[Item]]:
    """Their standard input is a file with a flag for each item, and then the work as pickles."""
    with ExitStack() as stack:
        share: _Share[Item] = enumerate(items)
        with suppress(OSError):
            if count > 0:
                file = stack.enter_context(tempfile.TemporaryFile())
                file.write(bytes(len(items)) + pickle.dumps((work, list(map(_pickled, items)))))
                file.flush()
                share = _untaken(items, stack.enter_context(mmap.mmap(file.fileno(), 0)))
            for _ in range(count):
                quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
                helper = start_interpreter(_serve_spawned, len(items), stdin=file, **quiet)
                stack.callback(stack.enter_context(helper).kill)
        yield share


def _pickled(item: object) -> bytes:
    """Empty if it has a closure, or is too deep."""
    with suppress(AttributeError, RecursionError, TypeError, pickle.PicklingError):
        return pickle.dumps(item)
    return b""


def _serve_spawned(_replies: IO[bytes], count: int) -> None:
    gc.disable()
    taken = mmap.mmap(os.dup(0), 0)  # On Windows, `mmap` takes descriptor 0 for no file.
    work, items = pickle.loads(taken[count:])
    for _, item in _untaken(items, taken):
        if item:
            work(pickle.loads(item))
