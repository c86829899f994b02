"""The program's side of a background compile. A caller pays only for an occasional copy."""

from __future__ import annotations

import atexit
import os
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kilnc.api.onnxruntime.background.processes import ProgramExiting, call_worker, delaying_exit
from kilnc.api.onnxruntime.background.verdicts import Shapes, Subject, Verdict
from kilnc.api.onnxruntime.io_binding import unwrap
from kilnc.api.onnxruntime.reference import dtype_of
from kilnc.base.errors import brief
from kilnc.base.system import host
from kilnc.runtime import Model, load
from kilnc.runtime.models.model import Feeds

Conclusion = Callable[[Model | None, str], None]  # Takes the model that won, or else any problem.

_SAMPLE_SECONDS = 0.5
# One worker at a time. By process, since a fork may inherit its parent's lock while it is held.
_queues: dict[int, threading.Lock] = {}


class Takeover:
    """Compiles for the first call, and judges on a recent one too: a first is often a warm-up.

    Dynamic dimensions stay dynamic. Only if that model fails or loses, and every sampled call has
    had the same shapes, is there a second compile for exactly those.
    """

    def __init__(self, subject: Subject, inputs: Sequence[Any]) -> None:
        self._subject = subject
        self._types = {x.name: x.type for x in inputs}
        dynamic = (x for x in inputs if not all(isinstance(size, int) for size in x.shape))
        pinned = subject.options.get("values") or {}
        self._dynamic = [x.name for x in dynamic if x.name not in pinned]
        self._is_steady = bool(self._dynamic) and not subject.options.get("shapes")
        self._samples = 0
        self._next_sample = 0.0
        self._recent: Feeds | None = None
        self._threads: dict[int, threading.Thread] = {}  # By process: a fork needs its own.

    def sample(self, feeds: Feeds) -> Feeds | None:
        """A copy of `feeds`, if one is due."""
        if time.monotonic() < self._next_sample and os.getpid() in self._threads:
            return None
        with suppress(Exception):  # ONNX Runtime will say what is wrong with the call.
            return {name: self._copy(name, unwrap(value)) for name, value in feeds.items()}
        return None

    def _copy(self, name: str, value: Any) -> Any:
        with suppress(KeyError, TypeError):  # Not a tensor, or an input with a default.
            return np.array(value, dtype_of(self._types[name]))
        return np.array(value) if isinstance(value, np.ndarray) else value

    def offer(self, sample: Feeds, conclude: Conclusion) -> None:
        """Takes the `sample` of a call that has succeeded."""
        if (previous := self._recent) and self._shapes_of(previous) != self._shapes_of(sample):
            self._is_steady = False
        self._samples += 1
        self._next_sample, self._recent = time.monotonic() + _SAMPLE_SECONDS, sample
        thread = threading.Thread(
            target=self._work, args=(sample, conclude), name="kilnc-background", daemon=True
        )
        if self._threads.setdefault(os.getpid(), thread) is thread:
            with suppress(RuntimeError):  # The interpreter is exiting, or has no thread to spare.
                thread.start()

    def _work(self, first: Feeds, conclude: Conclusion) -> None:
        try:
            with _queues.setdefault(os.getpid(), threading.Lock()):
                model, problem = self._decide(first)
        except ProgramExiting:
            return
        except Exception as error:
            model, problem = None, brief(error)
        self._recent = None
        conclude(model, problem)

    def _decide(self, first: Feeds) -> tuple[Model | None, str]:
        subject = self._subject
        if verdict := subject.cached_verdict():  # Another session has been quicker.
            with delaying_exit():
                model = subject.cached_model(verdict) if verdict["takes_over"] else None
            if model or not verdict["takes_over"]:
                return model, verdict["problem"]
        # The model goes here only if the cache cannot hold it.
        spare = Path(tempfile.gettempdir(), f".kilnc-{os.urandom(8).hex()}.kiln")
        atexit.register(remove := partial(_remove, spare, os.getpid()))
        try:
            verdict, path = self._attempt(first, {}, spare)
            if not verdict["takes_over"] and self._is_steady and self._samples > 1:
                verdict, path = self._attempt(first, self._shapes_of(first), spare)
            subject.store(verdict)
            with delaying_exit():
                model = load(path, subject.options["threads"]) if verdict["takes_over"] else None
        finally:
            remove()
            atexit.unregister(remove)
        return model, verdict["problem"]

    def _attempt(self, first: Feeds, shapes: Shapes, spare: Path) -> tuple[Verdict, Path]:
        verdict, path = call_worker("compile_model", self._subject, first, shapes, spare)
        if path:
            samples = [first] if self._recent is first else [first, self._recent]
            verdict = call_worker("judge", self._subject, samples, verdict, path)
        return verdict, path

    def _shapes_of(self, sample: Feeds) -> Shapes:
        """Of the inputs that have dynamic dimensions."""
        arrays = {name: sample.get(name) for name in self._dynamic}
        return {name: list(x.shape) for name, x in arrays.items() if isinstance(x, np.ndarray)}


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # A fork inherits the exit hook.
        host.remove(path)
