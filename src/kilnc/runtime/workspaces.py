"""A model's workspaces: lending them to calls in turn, and freeing those that are too large.

More calls at once than there are processors would finish no sooner, and each would take an arena
and evict the others' data. So further callers queue, first come first served. If no call ends for
a while, the first in the queue starts anyway, so that short calls are not held up by long ones.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from kilnc.base.system import host
from kilnc.runtime import abi
from kilnc.runtime.arena import Workspace
from kilnc.runtime.cancellation import check_terminate

_WAIT_SECONDS = 0.1  # Between a waiting caller's checks.
_MAX_WAITS = 3  # In which no call has ended.
_BRIEF_BYTES = 128 << 10  # A call with a smaller arena ends before a waiting thread would wake.
_KEPT_BYTES = 16 << 20  # A smaller arena is not worth watching.
SWEEP_SECONDS = 30.0
_DEMAND = int(abi.Call.DEMAND)

_all = weakref.WeakSet["Workspaces"]()


class Workspaces:
    """It takes no lock, since each step on its containers is atomic."""

    def __init__(self, limit: int) -> None:
        self.idle: list[Workspace] = []
        self._limit, self._ended, self._are_brief = limit, 0, False
        self._forget_threads()
        _all.add(self)

    def _forget_threads(self) -> None:
        self._alive = weakref.WeakSet(self.idle)
        self._queue = deque[SimpleQueue[Workspace | None]]()
        self._sweeper: threading.Timer | None = None

    def take(self, make: Callable[[], Workspace]) -> Workspace:
        try:
            return self.idle.pop()
        except IndexError:
            must_wait = len(self._alive) >= self._limit and not self._are_brief
        workspace = self._wait() if must_wait else None
        self._alive.add(workspace := workspace or make())
        return workspace

    def _wait(self) -> Workspace | None:
        self._queue.append(turn := SimpleQueue[Workspace | None]())
        try:
            waits = 0
            while waits < _MAX_WAITS or self._queue[0] is not turn:
                ended = self._ended
                self._serve_queue()  # A call may have ended just before this joined the queue.
                with suppress(Empty):
                    return turn.get(timeout=_WAIT_SECONDS)
                check_terminate()
                waits = waits + 1 if ended == self._ended else 0
        except IndexError:  # It has been served, and the queue is empty.
            return turn.get()
        finally:
            with suppress(ValueError):
                self._queue.remove(turn)
        return None

    def give_back(self, workspace: Workspace) -> None:
        self.idle.append(workspace)
        if self._queue:
            self._ended += 1
            self._serve_queue()
        self._are_brief = (demand := workspace.call[_DEMAND]) <= _BRIEF_BYTES
        if demand > _KEPT_BYTES and not self._sweeper:
            self._sweep_later()

    def _serve_queue(self) -> None:
        while self._queue and self.idle:
            try:
                workspace = self.idle.pop()
            except IndexError:
                return
            try:
                self._queue.popleft().put(workspace)
            except IndexError:
                self.idle.append(workspace)

    def drop_idle(self) -> None:
        for workspace in self.idle.copy():
            self._drop(workspace)

    def _drop(self, workspace: Workspace) -> None:
        with suppress(ValueError):  # A call has taken it meanwhile.
            self.idle.remove(workspace)
            self._alive.discard(workspace)
            workspace.release()

    def _sweep_later(self) -> None:
        """The timer does not keep the workspaces alive."""
        sweep = weakref.WeakMethod(self._sweep)
        self._sweeper = timer = threading.Timer(SWEEP_SECONDS, lambda: (x := sweep()) and x())
        timer.name, timer.daemon = "kilnc-sweep", True
        with suppress(RuntimeError):  # No thread may start, as when the interpreter exits.
            timer.start()

    def _sweep(self) -> None:
        """Frees each arena of which no call since the last sweep has needed half."""
        for workspace in self.idle.copy():
            demand, workspace.call[_DEMAND] = workspace.call[_DEMAND], 0
            if workspace.largest_bytes() > max(2 * demand, _KEPT_BYTES):
                self._drop(workspace)
                host.release_free_memory()
        self._sweeper = None
        if any(x.largest_bytes() > _KEPT_BYTES for x in list(self._alive)):
            self._sweep_later()


def _after_fork() -> None:
    for workspaces in _all:
        workspaces._forget_threads()


host.at_fork(after_in_child=_after_fork)
