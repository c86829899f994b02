"""Callers taking turns, and memory going back to the system."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kilnc
from kilnc.runtime import workspaces
from kilnc.runtime.native import thread_pool
from kilnc.runtime.workspaces import Workspaces
from tests.runtime.conftest import ENDLESS, counting, steps
from tests.support.models import Builder
from tests.support.processes import python

LARGE = 1 << 20  # Rows, which take 32 MB.


def held(model):
    return [workspace.largest_bytes() for workspace in model.natives[0]._workspaces.idle]


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_callers_beyond_the_limit_are_served_in_order(monkeypatch):
    monkeypatch.setattr(workspaces, "_MAX_WAITS", 10**9)
    make, own, served = kilnc.compile(counting())._new_workspace, Workspaces(1), []

    def call(number):
        served.append((number, workspace := own.take(make)))
        own.give_back(workspace)

    first = own.take(make)
    with ThreadPoolExecutor(4) as threads:
        for number in range(4):
            threads.submit(call, number)
            wait_until(lambda number=number: len(own._queue) > number)
        own.give_back(first)
    assert served == [(number, first) for number in range(4)]


def test_long_calls_do_not_shut_out_a_short_one():
    session, options = kilnc.InferenceSession(counting()), kilnc.RunOptions()
    count = thread_pool.available_processors()
    with ThreadPoolExecutor(count) as threads:
        for _ in range(count):
            threads.submit(session.run, None, ENDLESS, options)
        wait_until(lambda: len(session.model._workspaces._alive) == count)
        try:
            assert session.run(None, steps(3))[0].max() == 3
        finally:
            options.terminate = True


def test_trim_gives_the_memory_back_and_the_model_still_works(tmp_path):
    b = Builder()
    x = b.input("x", ("n", 1))
    square = b.MatMul(x, b.Transpose(x))
    model = kilnc.compile(b.model(b.ReduceSum(b.Softmax(b.Transpose(square), axis=0), keepdims=0)))
    model.save(path := tmp_path / "m.kiln")
    code = """if True:
        import kilnc, numpy, psutil, sys
        model = kilnc.load(sys.argv[1])
        resident = lambda: psutil.Process().memory_info().rss / 1e6
        run = lambda n: round(float(*model.run({"x": numpy.ones((n, 1), "f")}).values()))
        run(8)
        before = resident()
        run(2500), run(6000)
        grown = resident() - before
        model.trim()
        print(grown > 100, resident() - before < 10, run(8))
    """
    assert python(code, path) == "True True 8"


def test_trim_reaches_every_compile_behind_a_model():
    b = Builder()
    model = kilnc.compile(b.model(b.Relu(b.input("x", ("n", 3))), b.Relu(b.input("z", ("n", 3)))))
    for rows in 2, 5:  # The second contradicts the declaration, and is compiled anew.
        model.run({"x": np.ones((2, 3), np.float32), "z": np.ones((rows, 3), np.float32)})
    parts = [model, *model._recompiler.compiled()]
    assert len(parts) == 2 and all(map(held, parts))
    model.trim()
    assert not any(map(held, parts))


@pytest.mark.parametrize(("rows", "is_kept"), [(LARGE, True), (4, False), (0, False)])
def test_a_sweep_frees_what_recent_calls_have_not_needed(rows, is_kept):
    model = kilnc.compile(counting())
    model.run(steps(2, LARGE))
    model._workspaces._sweep()
    if rows:
        assert model.run(steps(2, rows))["y"].max() == 2
    model._workspaces._sweep()
    assert bool(held(model)) == is_kept


def test_sweeps_start_with_a_large_call_and_end_with_its_memory(monkeypatch):
    monkeypatch.setattr(workspaces, "SWEEP_SECONDS", 0.05)
    model, before = kilnc.compile(counting()), set(threading.enumerate())
    model.run(steps(2))
    assert set(threading.enumerate()) <= before
    model.run(steps(2, LARGE))
    wait_until(lambda: not held(model) and set(threading.enumerate()) <= before)
