import multiprocessing
import os
import signal
import time

import pytest

from kilnc.base.system.forks import shared_among_forks
from tests.support.systems import needs_fork

pytestmark = needs_fork


def share(folder, work=None):
    """Each item's file is named for the process that took it. The parent waits for a fork's."""

    def note(item):
        (folder / f"{item}-{os.getpid()}").touch()
        return work and work()

    with shared_among_forks(range(20), note, forks=2) as own:
        while not any(folder.iterdir()):
            time.sleep(0.001)
        taken = [item for _, item in own]
    with pytest.raises(ChildProcessError):
        os.waitpid(int(next(folder.iterdir()).name.partition("-")[2]), os.WNOHANG)
    return taken


def fail():
    raise RuntimeError


@pytest.mark.parametrize(
    "work", [fail, lambda: os.kill(os.getpid(), signal.SIGKILL), lambda: time.sleep(1000)]
)
def test_a_fork_that_fails_or_hangs_costs_one_item_and_is_not_left_behind(work, tmp_path, capfd):
    assert len(share(tmp_path, work)) in (18, 19)
    assert capfd.readouterr() == ("", "")


def test_a_daemonic_process_may_share_its_work(tmp_path):
    process = multiprocessing.get_context("fork").Process(
        target=share, args=[tmp_path], daemon=True
    )
    process.start()
    process.join()
    assert process.exitcode == 0


def test_without_a_process_to_spare_the_caller_does_everything(monkeypatch):
    def refuse():
        raise BlockingIOError

    monkeypatch.setattr(os, "fork", refuse)
    with shared_among_forks("abc", print, forks=3) as own:
        assert list(own) == [(0, "a"), (1, "b"), (2, "c")]
