"""`kilnc.install(background=True)`. No test depends on which runtime is really faster."""

import os
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import filelock
import numpy as np
import onnxruntime
import psutil
import pytest

import kilnc
from kilnc.api.onnxruntime.background import takeover, worker
from kilnc.base.system import host
from kilnc.measure.timer import Timings
from tests.support.processes import python
from tests.support.sessions import FOREIGN, SCALED, X, saved, saved_with_external_weights
from tests.support.systems import KILLED, WINE_NOISE

Y = X * [1, 2, 3]
START = """import os, sys, threading, kilnc
kilnc.install(background=True)
import onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
def call():
    assert session.run(None, {"x": [[1, 1, 1]]})[0].tolist() == [[1, 2, 3]]
def wait():
    for thread in threading.enumerate():
        if thread.name == "kilnc-background":
            thread.join()
call()
"""


@pytest.fixture(autouse=True)
def cached(tmp_path, monkeypatch):
    monkeypatch.setenv("KILNC_CACHE_MODELS", "1")
    monkeypatch.setenv("KILNC_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def path(tmp_path):
    return saved(SCALED, tmp_path / "m.onnx")


class Workers:
    """Runs the workers' functions in this process, with made-up timings."""

    def __init__(self):
        self.calls, self.seconds, self.may_start = [], 0.5, threading.Event()

    def call(self, name, *arguments):
        self.may_start.wait()
        self.calls.append(name)
        setting = os.environ["KILNC_CACHE_MODELS"]
        try:
            return getattr(worker, name)(*arguments)
        finally:
            os.environ["KILNC_CACHE_MODELS"] = setting

    def benchmark(self, calls, effort):
        return Timings({"kilnc": [self.seconds], "onnxruntime": [1.0]})

    def finish(self):
        self.may_start.set()
        for thread in threading.enumerate():
            if thread.name == "kilnc-background":
                thread.join()

    def settled(self, path, feeds=None):
        """A session that has had one call and its verdict, and its warnings."""
        with warnings.catch_warnings(record=True, action="always") as heard:
            session = onnxruntime.InferenceSession(path)
            session.run(None, feeds or {"x": X})
            self.finish()
            session.run(None, feeds or {"x": X})
        return session, [str(x.message) for x in heard if x.category is kilnc.KilnWarning]


@pytest.fixture
def workers(monkeypatch):
    workers = Workers()
    monkeypatch.setattr(takeover, "call_worker", workers.call)
    monkeypatch.setattr(worker, "benchmark", workers.benchmark)
    monkeypatch.setattr(host, "lower_priority", int)
    monkeypatch.setattr(takeover, "_SAMPLE_SECONDS", 3600)
    kilnc.install(background=True)
    yield workers
    workers.finish()
    kilnc.uninstall()


def test_callers_go_on_during_the_compile_and_the_takeover(path, workers):
    session = onnxruntime.InferenceSession(path)

    def call(rows):
        x, y = np.tile(X, (rows, 1)), np.zeros((2 * rows, 3), np.float32)
        session.run(None, {"x": x}, out={"y": y})
        return np.array_equal(y, x * [1, 2, 3])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(call, range(1, 20))) and session.model is None
        during = pool.map(call, range(1, 500))
        workers.finish()
        assert all(during) and all(pool.map(call, range(1, 20)))
    assert session.model and workers.calls == ["compile_model", "judge"]


@pytest.mark.parametrize("seconds", [0.5, 2.0])
def test_the_verdict_is_cached(seconds, path, workers):
    workers.seconds = seconds
    for _ in range(2):
        session, heard = workers.settled(path)
        assert (session.model is not None, heard, len(workers.calls)) == (seconds < 1, [], 2)


@pytest.mark.parametrize("is_steady", [True, False])
def test_steady_shapes_get_a_second_compile_if_the_first_loses(
    is_steady, path, workers, monkeypatch
):
    seconds = iter([2.0, 0.5])
    monkeypatch.setattr(takeover, "_SAMPLE_SECONDS", 0)
    monkeypatch.setattr(
        worker,
        "benchmark",
        lambda *_, **__: Timings({"kilnc": [next(seconds)], "onnxruntime": [1]}),
    )
    first = onnxruntime.InferenceSession(path)
    for x in X, X if is_steady else X[:1]:
        first.run(None, {"x": x})
    workers.finish()
    for session in first, onnxruntime.InferenceSession(path):
        assert (session.model and session.model.inputs[0].shape) == ((2, 3) if is_steady else None)
        with warnings.catch_warnings(record=True, action="always") as heard:
            np.testing.assert_array_equal(session.run(None, {"x": X[:1]}), [Y[:1]])
        assert len(heard) == is_steady


def test_changed_weights_get_a_new_verdict(tmp_path, workers):
    workers.settled(path := saved_with_external_weights(tmp_path / "m.onnx"))
    session, _ = workers.settled(saved_with_external_weights(path, (4, 5, 6)))
    np.testing.assert_array_equal(session.model.run({"x": X})["y"], X * [4, 5, 6])


def test_a_file_that_changes_before_the_compile_is_not_used(path, workers):
    session = onnxruntime.InferenceSession(path)
    session.run(None, {"x": X * 0})
    time.sleep(0.02)  # The clock that stamps files is coarse.
    saved(SCALED.replace("Mul", "Div"), path)
    with pytest.warns(kilnc.KilnWarning, match="has changed"):
        workers.finish()
    np.testing.assert_array_equal(session.run(None, {"x": X}), [Y])


@pytest.mark.parametrize("fault", ["off", "unwritable"])
def test_kilnc_takes_over_without_a_cache(fault, path, workers, monkeypatch):
    setting = ("KILNC_CACHE_MODELS", "0") if fault == "off" else ("KILNC_CACHE_DIR", f"{path}/x")
    monkeypatch.setenv(*setting)
    session, heard = workers.settled(path)
    assert session.model and not heard
    assert not list(Path(os.environ["TMPDIR"]).glob(".kilnc-*.kiln"))


def test_a_failed_compile_costs_one_warning_and_is_not_repeated(tmp_path, workers):
    path = saved(FOREIGN, tmp_path / "m.onnx")
    for _ in range(2):
        session, (warning,) = workers.settled(path)
        assert session.model is None and "Binarizer" in warning and len(workers.calls) == 1


def test_a_wrong_answer_never_takes_over(path, workers, monkeypatch):
    wrong = kilnc.compile(saved(SCALED.replace("3}", "3.01}"), path.with_name("wrong.onnx")))
    monkeypatch.setattr(worker, "compile", lambda *_, **__: wrong)
    session, (warning,) = workers.settled(path)
    assert session.model is None and "differs" in warning


@pytest.mark.parametrize(
    ("draw", "problem"),
    [
        ("RandomNormalLike", None),
        ("RandomUniformLike", None),
        ("RandomNormalLike<seed = 1.0>", "seeded"),
        ("Bernoulli", "cannot be checked"),
    ],
)
def test_random_operators(draw, problem, tmp_path, workers):
    graph = f"(float[n] x) => (float[n] y) {{ noise = {draw}(x)  y = Add(x, noise) }}"
    feeds = {"x": np.full(200, 0.5, np.float32)}
    session, heard = workers.settled(saved(graph, tmp_path / "m.onnx"), feeds)
    assert [problem in warning for warning in heard] == [True] * bool(problem)
    assert (session.model is None) == bool(problem)
    assert session.run(None, feeds)[0].std() > 0.1


def test_real_workers_reach_a_verdict_and_no_start_imports_the_compiler(path):
    report = """
print(session.model is not None, session._takeover is not None)
assert not {"onnx", "kilnc.compiler.pipeline", "kilnc.te"} & set(sys.modules)"""
    fork = """
if not (child := os.fork()):
    call(), wait(), call()
    # ONNX Runtime itself hangs in the exit handlers of a fork.
    os._exit(session._takeover is not None and session.model is None)
assert os.waitpid(child, 0)[1] == 0""" * hasattr(os, "fork")
    strict = "import warnings, kilnc; warnings.simplefilter('error', kilnc.KilnWarning)\n"
    has_taken_over = python(strict + START + fork + "\nwait(), call()" + report, path).split()[0]
    assert python(strict + START + report, path) == f"{has_taken_over} False"


def members_of(group):
    group_of = getattr(os, "getpgid", int)  # Without forks, a leader is alone.
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if group_of(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE:
                yield process


@pytest.mark.parametrize("is_killed", [False, True])
def test_no_process_outlives_the_program(is_killed, path, tmp_path):
    code = """
import time
from kilnc.api.onnxruntime.background.processes import _running
while not _running:
    time.sleep(0.01)
print(next(iter(_running)).pid, flush=True)
input()"""
    command, pipe = [sys.executable, "-c", START + code, path], subprocess.PIPE
    # While this lock is held, the worker cannot finish by itself.
    with (
        filelock.FileLock(tmp_path / "cache" / "background.lock"),
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as program,
    ):
        group = int(program.stdout.readline())
        assert any(members_of(group))
        if is_killed:
            program.kill()
        _, errors = program.communicate(b"\n", timeout=60)
        errors = errors.replace(WINE_NOISE.encode(), b"")
        assert (program.returncode, errors) == (KILLED * is_killed, b"")
        deadline = time.monotonic() + 60 * is_killed
        while any(members_of(group)):
            assert time.monotonic() < deadline
            time.sleep(0.02)
