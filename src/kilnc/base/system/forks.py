"""Sharing work among forks of this process.

A fork starts at once and has the parent's objects, where a spawned process would take longer to
import the compiler than to use it. It runs no `__main__`, and a daemonic process may have one.
"""

from __future__ import annotations

import contextlib
import gc
import mmap
import os
import signal
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn, TypeVar

Item = TypeVar("Item")


@contextlib.contextmanager
def shared_among_forks(
    items: Sequence[Item], work: Callable[[Item], object], forks: int
) -> Iterator[Iterator[tuple[int, Item]]]:
    """Forks do `work` on some of `items`, and the block gets the others, with their positions.

    Nobody waits for a fork: its work may be unfinished when the block ends and kills it. So a fork
    that fails, or that inherits a lock from another thread and hangs, costs only time.
    """
    taken = mmap.mmap(-1, len(items) + 1)

    def untaken() -> Iterator[tuple[int, Item]]:
        for position, item in enumerate(items):
            if not taken[position]:  # Two processes may both pass here, and then both do the work.
                taken[position] = 1
                yield position, item

    parent, children = os.getpid(), list[int]()
    try:
        # Python warns of the locks of other threads, and the system may refuse a process.
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(OSError):
            for _ in range(forks if hasattr(os, "fork") else 0):
                children.append(os.fork() or _serve((x for _, x in untaken()), work, parent))
        yield untaken()
    finally:
        for child in children:
            with contextlib.suppress(OSError):  # The program may be reaping its children itself.
                if os.waitpid(child, os.WNOHANG)[0] == 0:
                    os.kill(child, signal.SIGKILL)
                    os.waitpid(child, 0)


def _serve(items: Iterator[Item], work: Callable[[Item], object], parent: int) -> NoReturn:
    """None of the program's own code may run here: no signal handler, finalizer or exit hook."""
    try:
        gc.disable()
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        for item in items:
            if os.getppid() == parent:
                work(item)
    finally:
        os._exit(0)
