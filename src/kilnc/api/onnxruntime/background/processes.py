"""Worker processes that end with the program, however it ends.

A worker leads a process group, which the compiler's forks join. The program kills the group when
it exits. If it is killed and cannot, the worker notices that its parent is gone.
"""

from __future__ import annotations

import atexit
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import IO, Any

from kilnc.base.errors import KilnError, brief
from kilnc.base.locks import fork_safe
from kilnc.base.system import host
from kilnc.base.system.interpreters import has_interpreter, start_interpreter

_lock = fork_safe(threading.Lock())
_running: set[subprocess.Popen[bytes]] = set()
_is_exiting = False
host.at_fork(after_in_child=_running.clear)


class ProgramExiting(Exception):
    """The program is exiting, so there is nobody to take a result."""


@contextmanager
def delaying_exit() -> Iterator[None]:
    """For a daemon thread's steps that an exit or a fork must not cut short."""
    with _lock:
        if _is_exiting:
            raise ProgramExiting
        yield


def call_worker(function: str, *arguments: Any) -> Any:
    """Calls a function of `worker.py` in a new process.

    Unnamed files carry the messages: the program's forks would keep a pipe from ever closing.
    """
    if not has_interpreter():
        raise KilnError("There is no Python interpreter to compile in. Use background=False.")
    with tempfile.TemporaryFile() as request, tempfile.TemporaryFile() as reply:
        request.write(pickle.dumps((function, arguments)))
        request.seek(0)
        with delaying_exit():
            streams = {"stdin": request, "stdout": reply, "stderr": subprocess.DEVNULL}
            worker = start_interpreter(serve, os.getpid(), **streams)
            _running.add(worker)
        status = worker.wait()
        with delaying_exit():
            host.kill_group(worker.pid)
            _running.discard(worker)
        reply.seek(0)
        try:
            result, failure = pickle.load(reply)
        except (EOFError, pickle.UnpicklingError):
            raise KilnError(f"kilnc's background process ended with status {status}.") from None
    if failure:
        raise KilnError(failure)
    return result


@atexit.register
def _stop_workers() -> None:
    global _is_exiting
    with _lock:
        _is_exiting = True
        for worker in _running:
            host.kill_group(worker.pid)
            worker.wait()


def serve(reply: IO[bytes], parent: int) -> None:
    """The worker's side of `call_worker`."""

    def watch_parent() -> None:
        host.wait_for_parent(parent)
        host.kill_group(os.getpid())

    threading.Thread(target=watch_parent, daemon=True).start()
    with reply:
        try:
            name, arguments = pickle.load(sys.stdin.buffer)
            outcome = getattr(import_module(f"{__package__}.worker"), name)(*arguments), ""
        except Exception as error:
            outcome = None, brief(error)
        pickle.dump(outcome, reply)
    os._exit(0)
