"""What runs outside the program: the compile, and the comparison with ONNX Runtime.

An exception here is a mishap that another start may not have. A verdict is cached.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import filelock

from kilnc.api.model import compile
from kilnc.api.onnxruntime.agreement import disagreement
from kilnc.api.onnxruntime.background import noise
from kilnc.api.onnxruntime.background.verdicts import SECTION, Shapes, Subject, Verdict
from kilnc.api.onnxruntime.options import SessionOptions
from kilnc.api.onnxruntime.overrides import WEIGHTS_FOLDER, overridden
from kilnc.api.onnxruntime.reference import Reference
from kilnc.api.onnxruntime.session import InferenceSession
from kilnc.base.errors import InputError, InternalError, KilnError, brief
from kilnc.base.system import host
from kilnc.compiler import cache
from kilnc.compiler.onnx import SourceModel, read_source
from kilnc.compiler.onnx.source import external_files
from kilnc.measure.timer import benchmark
from kilnc.runtime import Model, load
from kilnc.runtime.models.model import Feeds

_TIMING_EFFORT = 0.4
_SEEDED = "It has a seeded random operator, whose series kilnc would change."


def compile_model(
    subject: Subject, feeds: Feeds, shapes: Shapes, spare: Path
) -> tuple[Verdict, Path | None]:
    """Returns the compiled model's file and a verdict to complete, or None and the final one."""
    host.lower_priority()
    with _exclusively():
        source = _source(subject)
        files = list(map(str, external_files(source.proto)))
        key = subject.model_key(files, shapes)
        verdict = Verdict(takes_over=False, problem="", files=files, key=key, shapes=shapes)
        path = cache.path_of(verdict["key"], SECTION)
        if subject.key and subject.cached_model(verdict):
            _check_unchanged(subject, source)
            return verdict, path
        try:
            if noise.is_seeded(source.proto):
                raise KilnError(_SEEDED)
            model = _compile(subject, source, feeds, shapes)._storable()
        except InternalError:  # Perhaps memory ran out.
            raise
        except KilnError as error:
            _check_unchanged(subject, source)
            verdict["problem"] = brief(error)
            return verdict, None
        _check_unchanged(subject, source)
        sections = (part for native in model.natives for part in native.artifact.sections)
        if subject.key and sum(map(len, sections)) <= cache.size_limit() // 2:
            with suppress(KilnError, OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                model._write(path, durable=False)
                cache.keep_within_limit(verdict["key"], path.stat().st_size)
                return verdict, path
        model._write(spare, durable=False)
        return verdict, spare


def judge(subject: Subject, samples: Sequence[Feeds], verdict: Verdict, path: Path) -> Verdict:
    """Compares the answers on each of `samples` that the model accepts, and speed on the last."""
    with _exclusively():
        if (cached := subject.cached_verdict()) and cached["key"] == verdict["key"]:
            return cached
        source = _source(subject)
        ours = InferenceSession(load(path, subject.options["threads"]))
        theirs = _reference(subject, source)
        accepted, refusal = [], None
        for feeds in samples:
            try:
                answer = ours.run(None, feeds)
            except InputError as error:
                refusal = error
                continue
            accepted.append(feeds)
            problem = disagreement(ours.model, answer, theirs.run((), feeds))
            if problem and noise.random_nodes(source.proto):
                problem = _disagreement_without_noise(subject, source, feeds, verdict["shapes"])
            verdict["problem"] = verdict["problem"] or problem
        if refusal and not accepted:
            raise refusal
        if not verdict["problem"]:
            calls = {
                "kilnc": partial(ours.run, None, accepted[-1]),
                "onnxruntime": partial(theirs.run, (), accepted[-1]),
            }
            timings = benchmark(calls, effort=_TIMING_EFFORT)
            verdict["takes_over"] = timings.speedup("kilnc", "onnxruntime") > 1
        _check_unchanged(subject, source)
        if verdict["takes_over"]:  # Before the next worker, which may wait for the same verdict.
            subject.store(verdict)
        return verdict


@contextmanager
def _exclusively() -> Iterator[None]:
    """Workers take turns: one would disturb another's timing, or repeat its compile."""
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(filelock.FileLock(cache.cache_folder() / "background.lock"))
        yield


def _source(subject: Subject) -> SourceModel:
    return read_source(overridden(subject.model, subject.overrides, subject.folder))


def _check_unchanged(subject: Subject, source: SourceModel) -> None:
    """The program runs the model as it was when the session was created."""
    for path in source.files[isinstance(subject.model, bytes) :]:
        if host.changed_at(path) > subject.created:
            raise KilnError(f"{path} has changed since the session was created.")


def _compile(subject: Subject, source: SourceModel, feeds: Feeds, shapes: Shapes) -> Model:
    os.environ["KILNC_CACHE_MODELS"] = "0"  # The verdict has its own copy.
    pinned = subject.options.get("values") or {}
    fed = {name: value for name, value in feeds.items() if name not in pinned}
    return compile(
        source, **{**subject.options, "feeds": fed, **({"shapes": shapes} if shapes else {})}
    )


def _reference(subject: Subject, source: SourceModel) -> Reference:
    options = SessionOptions(subject.reference_threads, log_severity_level=4)
    pinned = subject.options.get("values") or {}
    if source.stamp and source.path:  # The file is unaltered.
        return Reference(source.path, options, pinned=pinned)
    if source.path:
        options.add_session_config_entry(WEIGHTS_FOLDER, str(source.path.parent))
    return Reference(source.proto.SerializeToString(), options, pinned=pinned)


def _disagreement_without_noise(
    subject: Subject, source: SourceModel, feeds: Feeds, shapes: Shapes
) -> str:
    quiet = replace(source, proto=noise.without_noise(source.proto))
    ours = InferenceSession(_compile(subject, quiet, feeds, shapes))
    theirs = _reference(subject, quiet)
    problem = disagreement(ours.model, ours.run(None, feeds), theirs.run((), feeds))
    return problem and f"It has random operators, and cannot be checked. {problem}"
