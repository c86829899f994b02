"""Running trials on the workers of a Dask cluster that have this machine's CPU."""

from __future__ import annotations

import atexit
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import cache, partial
from typing import Any

from kilnc.base.errors import KilnWarning, TuningError
from kilnc.base.target import Target, find_target
from kilnc.compiler.cache import key_of
from kilnc.compiler.records import processor_for
from kilnc.runtime.native.thread_pool import thread_count
from kilnc.tuning.extras import require
from kilnc.tuning.measurement.trial import Outcome
from kilnc.tuning.measurement.worker_pool import WorkerPool

_CONNECT_SECONDS = 5
_RECONNECT_SECONDS = 20  # How long to wait for a worker to come back, once there is none.
_POLL_SECONDS = 0.5

_trial_lock = threading.Lock()  # A Dask worker runs its tasks in threads.


def _fingerprint(target: str) -> tuple[str, str, int]:
    """This machine's processor, build of kilnc, and number of threads."""
    return processor_for(find_target(target)), key_of(), thread_count(None)


@cache
def _pool() -> WorkerPool:
    atexit.register((pool := WorkerPool()).close)
    return pool


def _measure(pickled: bytes, schedules: list[str]) -> list[tuple[str, Outcome]]:
    """Runs on a Dask worker, in subprocesses, so that a candidate cannot crash that worker."""
    with _trial_lock:
        return list(_pool().measure(pickled, schedules))


class Cluster:
    def __init__(self, address: str, target: Target) -> None:
        self._dask, self._address = require("distributed", "cluster"), str(address)
        self._target, self._is_usable = target, dict[str, bool]()
        if self._address.startswith("tls://") and not self._dask.Security().tls_client_cert:
            raise TuningError(
                f"The cluster at {address} needs a certificate. Set DASK_DISTRIBUTED__COMM__TLS__"
                "CA_FILE, and likewise CLIENT__CERT and CLIENT__KEY."
            )
        try:
            client = self._dask.Client(str(address), timeout=_CONNECT_SECONDS, set_as_default=False)
        except Exception as error:  # Each of Dask's transports fails in its own way.
            raise TuningError(f"Cannot reach the cluster at {address}: {error}") from None
        self._client = client
        try:
            self.machines = len(self._usable_workers(timeout=0))
        except TuningError:
            self.close()
            raise

    def close(self) -> None:
        self._client.close()

    def measure(self, pickled: bytes, schedules: Sequence[str]) -> Iterator[tuple[str, Outcome]]:
        """As `WorkerPool.measure`. A lost worker's schedules are redistributed."""
        left, submit = list(schedules), partial(self._client.submit, _measure, pickled, pure=False)
        while left:
            self.machines = count = len(workers := self._usable_workers(_RECONNECT_SECONDS))
            shares = enumerate(workers[: len(left)])
            futures = {x: self._call(submit, left[at::count], workers=[x]) for at, x in shares}
            for schedule, outcome in self._as_completed(futures):
                left.remove(schedule)
                yield schedule, outcome

    def _call(self, function: Any, *arguments: Any, **options: Any) -> Any:
        """Reports whatever Dask raises as a `TuningError`."""
        try:
            return function(*arguments, **options)
        except TuningError:
            raise
        except Exception as error:
            raise TuningError(f"The cluster at {self._address} failed: {error}") from None

    def _usable_workers(self, timeout: float) -> list[str]:
        """Workers come and go. Timings from another CPU or another compiler would mislead."""
        deadline, target = time.monotonic() + timeout, self._target
        identify = partial(self._client.run, _fingerprint, target.name, on_error="return")
        while True:
            present = self._call(self._client.nthreads)
            if new := [address for address in present if address not in self._is_usable]:
                for address, fingerprint in self._call(identify, workers=new).items():
                    self._is_usable[address] = self._check_worker(address, fingerprint)
            if usable := [address for address in present if self._is_usable.get(address)]:
                return usable
            if time.monotonic() >= deadline:
                raise TuningError(
                    f"The cluster at {self._address} has no worker with this CPU "
                    f"({processor_for(target)}), {target.threads} threads and this kilnc version."
                )
            time.sleep(_POLL_SECONDS)

    def _check_worker(self, address: str, fingerprint: Any) -> bool:
        processor, compiler, _ = _fingerprint(self._target.name)
        if isinstance(fingerprint, BaseException):
            reason = f"it cannot run kilnc: {fingerprint}"
        elif fingerprint[0] != processor:
            reason = f"its CPU is {fingerprint[0]}"
        elif fingerprint[1] != compiler:
            reason = "it has another version of kilnc"
        elif fingerprint[2] < self._target.threads:
            reason = f"it has only {fingerprint[2]} threads"
        else:
            return True
        warnings.warn(f"The worker {address} is not used: {reason}.", KilnWarning, stacklevel=2)
        return False

    def _as_completed(self, futures: dict[str, Any]) -> Iterator[tuple[str, Outcome]]:
        finished = threading.Semaphore(0)  # Dask's own `wait` works only with the default client.
        for future in futures.values():
            future.add_done_callback(lambda _: finished.release())
        while futures:
            finished.acquire(timeout=_POLL_SECONDS)
            present = self._call(self._client.nthreads)
            for address, future in list(futures.items()):
                if future.done() or address not in present:
                    del futures[address]
                    yield from self._call(self._result, future) if future.done() else ()
                    future.release()

    def _result(self, future: Any) -> Any:
        with suppress(TimeoutError, CancelledError, self._dask.KilledWorker):
            return future.result(_RECONNECT_SECONDS)
        return []
