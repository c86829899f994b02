"""This machine's worker processes. They build candidates in parallel, and time one at a time."""

from __future__ import annotations

import getpass
import queue
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import ReadWriteLock, Timeout

from kilnc.base.errors import TuningError
from kilnc.measure.workers import Worker, WorkerFailure
from kilnc.runtime.native.thread_pool import thread_count
from kilnc.tuning.measurement import trial
from kilnc.tuning.measurement.trial import Outcome

Result = TypeVar("Result")

_POLL_SECONDS = 0.02
_MAX_WORKERS = 8
_BUILD_TIMEOUT, SETUP_TIMEOUT, _MIN_TRIAL_TIMEOUT = 15, 120, 5  # Seconds.
_MAX_CALLS = 60  # A trial's timeout grows by the time of this many calls of the untuned kernel.


@contextmanager
def machine_lock(exclusive: bool) -> Iterator[None]:
    """Between a user's tuners on one machine: any number may build, but timing is exclusive."""
    with ExitStack() as stack:
        with suppress(OSError, KeyError, sqlite3.Error):  # Without the lock, only noise grows.
            path = Path(tempfile.gettempdir(), f"kilnc-tuning-{getpass.getuser()}.lock")
            lock = stack.enter_context(closing(ReadWriteLock(path, is_singleton=False)))
            while not _try_to_enter(stack, lock.write_lock if exclusive else lock.read_lock):
                time.sleep(_POLL_SECONDS)  # Not in SQLite, which would mangle a Ctrl-C.
        yield


def _try_to_enter(stack: ExitStack, lock: Callable[..., AbstractContextManager[None]]) -> bool:
    with suppress(Timeout):
        stack.enter_context(lock(blocking=False))
        return True
    return False


class WorkerPool:
    machines = 1

    def __init__(self) -> None:
        # Thousands of candidates would swell the user's own cache.
        self._cache = tempfile.TemporaryDirectory(prefix="kilnc-", ignore_cleanup_errors=True)
        self.size = count = min(thread_count(None), _MAX_WORKERS)
        self._workers = [Worker({"KILNC_CACHE_DIR": self._cache.name}) for _ in range(count)]
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(count, "kilnc-tuning")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.interrupt()
        self._threads.shutdown()
        for worker in self._workers:
            worker.close()
        self._cache.cleanup()

    def map(
        self, timeout: float, function: Callable[..., Result], calls: list[tuple[Any, ...]]
    ) -> list[Result | WorkerFailure]:
        def call(arguments: tuple[Any, ...]) -> Result | WorkerFailure:
            worker = self._idle.get()
            try:
                return worker.call(timeout, function, *arguments)
            except WorkerFailure as failure:
                return failure
            finally:
                self._idle.put(worker)

        with machine_lock(exclusive=False):
            return list(self._threads.map(call, calls))

    def measure(self, pickled: bytes, schedules: Sequence[str]) -> Iterator[tuple[str, Outcome]]:
        """Yields each of a task's schedules with its outcome, as soon as that is known."""
        failures = self.map(_BUILD_TIMEOUT, trial.build, [(pickled, x) for x in schedules])
        for schedule, failure in zip(schedules, failures, strict=True):
            yield schedule, _failed(failure) if failure else self._run_trial(pickled, schedule)

    def _run_trial(self, pickled: bytes, schedule: str) -> Outcome:
        worker = self._workers[0]
        with machine_lock(exclusive=True):
            try:
                untuned_seconds = worker.call(SETUP_TIMEOUT, trial.prepare, pickled)
            except WorkerFailure as failure:
                raise TuningError(f"The untuned kernel cannot be run: {failure.detail}") from None
            try:
                timeout = _MIN_TRIAL_TIMEOUT + _MAX_CALLS * untuned_seconds
                return worker.call(timeout, trial.measure, pickled, schedule)
            except WorkerFailure as failure:
                worker.close()  # The candidate may have corrupted its memory.
                return _failed(failure)


def _failed(failure: WorkerFailure) -> Outcome:
    return Outcome(failure.status, detail=failure.detail)
