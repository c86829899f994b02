"""Stopping a running call. Each of these would otherwise run for minutes."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kilnc
from tests.runtime.conftest import ENDLESS, counting, steps
from tests.support.processes import python


@pytest.fixture(scope="module")
def session():
    return kilnc.InferenceSession(counting())


def terminated_soon(options):
    threading.Timer(0.1, setattr, [options, "terminate", True]).start()
    return options


@pytest.mark.parametrize("owner", ["kilnc", "onnxruntime"])
def test_terminate_stops_a_call_on_any_thread(session, owner):
    options = terminated_soon(pytest.importorskip(owner).RunOptions())
    with ThreadPoolExecutor(5) as threads:  # Some of them are still in the queue.
        for call in [threads.submit(session.run, None, ENDLESS, options) for _ in range(5)]:
            assert isinstance(call.exception(), kilnc.CancelledError)
    options.terminate = False
    assert session.run(None, steps(3), options)[0].max() == 3


def test_an_installed_session_does_not_repeat_a_cancelled_call():
    onnxruntime = pytest.importorskip("onnxruntime")
    kilnc.install()
    try:
        session = onnxruntime.InferenceSession(counting().SerializeToString())
        session.run(None, steps(1))
        with pytest.raises(Exception, match=r"RunOptions\.terminate"):
            session.run(None, ENDLESS, terminated_soon(kilnc.RunOptions()))
    finally:
        kilnc.uninstall()


def test_ctrl_c_stops_a_call_and_a_quiet_handler_does_not(tmp_path):
    kilnc.compile(counting()).save(path := tmp_path / "m.kiln")
    code = """if True:
        import kilnc, numpy, signal, sys, threading
        model, x, heard = kilnc.load(sys.argv[1]), numpy.zeros((4, 8), "f"), []
        def handle(*_):
            heard.append(model.run({"steps": numpy.array(2), "x": x})["y"].max())
            if len(heard) == 3:
                signal.raise_signal(signal.SIGINT)
            ring_soon()
        ring_soon = lambda: threading.Timer(0.5, signal.raise_signal, [signal.SIGTERM]).start()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, handle)
        ring_soon()
        try:
            model.run({"steps": numpy.array(2**24), "x": numpy.zeros((4096, 8), "f")})
        except KeyboardInterrupt:
            print(*heard, model.run({"steps": numpy.array(5), "x": x})["y"].max())
    """
    assert python(code, path) == "2.0 2.0 2.0 5.0"


def test_a_cancelled_call_leaves_a_stream_as_it_was():
    stream = kilnc.compile(counting(), state={"x": "y"}).stream()
    stream.reset({"x": np.ones((4096, 8), np.float32)})
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    threading.Timer(0.2, signal.raise_signal, [signal.SIGTERM]).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            stream.run({"steps": ENDLESS["steps"]})
    finally:
        signal.signal(signal.SIGTERM, previous)
    stream.run({"steps": np.array(2)})
    assert (stream.state["x"] == 3).all()


def test_ctrl_c_during_the_commands_imports_prints_nothing():
    code = """if True:
        import sys
        from kilnc.tools.cli import main
        class Interrupting:
            def find_spec(self, name, *_):
                if name == "typer":
                    raise KeyboardInterrupt
        sys.meta_path.insert(0, Interrupting())
        try:
            main(["demo"])
        except SystemExit as stop:
            print(stop.code)
    """
    assert python(code) == "130"
