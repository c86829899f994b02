"""Worker processes, in which a crash or an endless loop does no harm."""

from __future__ import annotations

import faulthandler
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import IO, Any, TypeVar

from kilnc.base.system import host
from kilnc.base.system.interpreters import start_interpreter

Result = TypeVar("Result")

_TIMED_OUT = "Timeout ("  # How the watchdog's report begins.


class WorkerFailure(Exception):
    def __init__(self, status: str, detail: str) -> None:
        super().__init__(status, detail)
        self.status, self.detail = status, detail


class Worker:
    """A process that starts when first called, and again after it has died."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", **environment}
        self._process: subprocess.Popen[bytes] | None = None

    def _start(self) -> subprocess.Popen[bytes]:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        return start_interpreter(serve, env=self._environment, **pipes)

    def call(self, seconds: float, function: Callable[..., Result], *arguments: Any) -> Result:
        """Raises a `WorkerFailure` if the function raises, dies or takes longer than `seconds`."""
        process = self._process = self._process or self._start()
        assert process.stdin and process.stdout
        try:
            _send((seconds, function, arguments), process.stdin)
            result: Result | WorkerFailure = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            result = self._cause_of_death(process.wait(), seconds)
            self.close()
        if isinstance(result, WorkerFailure):
            raise result
        return result

    def _cause_of_death(self, status: int, seconds: float) -> WorkerFailure:
        self._errors.seek(0)
        if _TIMED_OUT in (errors := self._errors.read().decode(errors="replace")):
            return WorkerFailure("timeout", f"It took more than {seconds:.3g} s.")
        last_line = errors.strip().rpartition("\n")[2]
        return WorkerFailure("crashed", f"{host.describe_exit(status)}. {last_line[-300:]}".strip())

    def interrupt(self) -> None:
        """Safe from any thread. A call that is under way fails."""
        if process := self._process:
            process.kill()

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(OSError), self._errors, process:  # A request may be left in its pipe.
                process.kill()


def _send(message: object, pipe: IO[bytes]) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def serve(replies: IO[bytes]) -> None:
    """The watchdog needs no GIL, so it ends native code too, also once the parent is gone."""
    while True:
        seconds, function, arguments = pickle.load(sys.stdin.buffer)
        faulthandler.dump_traceback_later(seconds, exit=True)
        try:
            result = function(*arguments)
        except Exception as error:
            result = WorkerFailure("failed", f"{type(error).__name__}: {error}"[:300])
        faulthandler.cancel_dump_traceback_later()
        _send(result, replies)
