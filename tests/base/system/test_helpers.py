import multiprocessing
import os
import signal
import time
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest

from kilnc.base.system.helpers import with_forks, with_interpreters
from kilnc.compiler import cache
from kilnc.compiler.job import Job
from tests.support.models import Builder
from tests.support.systems import needs_fork


def share(folder, work=None):
    """Each item's file is named for the process that took it. The parent waits for a fork's."""

    def note(item):
        (folder / f"{item}-{os.getpid()}").touch()
        return work and work()

    with with_forks(range(20), note, count=2) as own:
        while not any(folder.iterdir()):
            time.sleep(0.001)
        taken = [item for _, item in own]
    with pytest.raises(ChildProcessError):
        os.waitpid(int(next(folder.iterdir()).name.partition("-")[2]), os.WNOHANG)
    return taken


def fail():
    raise RuntimeError


@needs_fork
@pytest.mark.parametrize(
    "work", [fail, lambda: os.kill(os.getpid(), signal.SIGKILL), lambda: time.sleep(1000)]
)
def test_a_fork_that_fails_or_hangs_costs_one_item_and_is_not_left_behind(work, tmp_path, capfd):
    assert len(share(tmp_path, work)) in (18, 19)
    assert capfd.readouterr() == ("", "")


@needs_fork
def test_a_daemonic_process_may_share_its_work(tmp_path):
    process = multiprocessing.get_context("fork").Process(
        target=share, args=[tmp_path], daemon=True
    )
    process.start()
    process.join()
    assert process.exitcode == 0


@needs_fork
def test_without_a_process_to_spare_the_caller_does_everything(monkeypatch):
    def refuse():
        raise BlockingIOError

    monkeypatch.setattr(os, "fork", refuse)
    with with_forks("abc", print, count=3) as own:
        assert list(own) == [(0, "a"), (1, "b"), (2, "c")]


def test_new_interpreters_take_their_share(tmp_path):
    paths = [tmp_path / str(number) for number in range(20)]
    with with_interpreters([lambda: "cannot be pickled", *paths], Path.touch, count=2) as own:
        deadline = time.monotonic() + 100
        while len(list(tmp_path.iterdir())) < 20:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert not list(own)


def test_an_interpreter_compiles_kernels_into_the_cache():
    b = Builder()
    proto = b.model(b.Softmax(b.MatMul(b.input("x", ("n", 21)), np.ones((21, 19), np.float32))))
    made = Job.of(proto).run().program.kernels.values()
    kernels = [replace(x, target=replace(x.target, level1_bytes=12345)) for x in made]
    assert not any(cache.has(kernel.key) for kernel in kernels)
    deadline = time.monotonic() + 100
    with with_interpreters(kernels, attrgetter("code"), count=1):
        while not all(cache.has(kernel.key) for kernel in kernels):
            assert time.monotonic() < deadline
            time.sleep(0.05)
