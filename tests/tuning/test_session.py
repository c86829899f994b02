"""Recording trials, resuming, and sharing a database."""

import os
import subprocess
import sys
import time

from kilnc.compiler.records import Records, Trial
from kilnc.tuning.measurement import trial
from kilnc.tuning.measurement.trial import Outcome
from kilnc.tuning.search import space
from kilnc.tuning.session import Options, open_session
from tests.support.networks import encoder
from tests.tuning.tasks import matmul, task_of


def misbehave(pickled, schedule):
    """Stands in for `trial.measure`, in the worker."""
    fate = space.digest(schedule) % 3
    return os.abort() if fate == 0 else Outcome("wrong") if fate == 1 else Outcome("ok", 1, 2)


def test_failures_go_on_record_and_the_search_goes_on_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(trial, "measure", misbehave)
    task, options = task_of(matmul(64, 256, 128)), Options(60, tmp_path / "db")
    for sessions in (1, 2):
        with open_session(options, task.target) as session:
            session.run_round(search := session.start_search(task), 4)
        trials = Records(tmp_path / "db").read(Trial)
        assert len({row.schedule for row in trials}) == 4 * sessions and search.best == 1
    for row in trials:
        assert row.status == ("crashed", "wrong", "ok")[space.digest(row.schedule) % 3]


def test_two_tuners_share_a_database_and_lose_nothing_when_stopped(tmp_path):
    (tmp_path / "m.onnx").write_bytes(encoder(1).SerializeToString())
    records = Records(tmp_path / "db")
    line = "tune m.onnx --budget 600 --records db --seed"
    # Ctrl-C comes by way of a file, since Windows cannot send it to a single process.
    program = """if True:
        import os, signal, threading
        from kilnc.tools.cli import main
        def interrupt():
            while not os.path.exists("stop"):
                threading.Event().wait(0.05)
            signal.raise_signal(signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt, daemon=True).start()
        main()
    """
    tuners = [
        subprocess.Popen(
            [sys.executable, "-c", program, *line.split(), seed],
            cwd=tmp_path,
            stderr=subprocess.PIPE,
        )
        for seed in "12"
    ]
    try:
        while not records.path.exists() or len(seen := records.read(Trial)) < 8:
            assert all(tuner.poll() is None for tuner in tuners)
            time.sleep(0.1)
        tuners[1].kill()
        (tmp_path / "stop").touch()
        assert tuners[0].communicate(timeout=60)[1].strip().endswith(b"Run again to resume.")
    finally:
        for tuner in tuners:
            tuner.kill()
            tuner.communicate()
    assert records.read(Trial)[: len(seen)] == seen
