"""On a real Dask cluster, which these tests start on the loopback interface."""

import os
import socket
import threading
from contextlib import closing

import distributed
import psutil
import pytest

import kilnc
from kilnc.tuning import tune_kernel
from kilnc.tuning.measurement import cluster
from tests.support.systems import IS_WINE
from tests.tuning.tasks import matmul, random_candidates, task_of

pytestmark = pytest.mark.skipif(IS_WINE, reason="Dask waits for ever on Wine's clock")


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        distributed.LocalCluster(n_workers=2, **options) as local,
        distributed.Client(local, set_as_default=False) as client,  # A user's process has none.
    ):
        yield client


def test_workers_with_another_cpu_are_not_used(client, monkeypatch):
    monkeypatch.setattr(cluster, "processor_for", lambda target: "an abacus")
    target = task_of(matmul()).target
    with (
        pytest.warns(kilnc.KilnWarning, match="is not used: its CPU is"),
        pytest.raises(kilnc.TuningError, match="no worker with this CPU"),
    ):
        cluster.Cluster(client.scheduler.address, target)


def test_the_share_of_a_worker_that_is_killed_is_measured_by_another(client):
    task = task_of(matmul(64, 256, 128))
    schedules = [one.schedule for one in random_candidates(task, 6)]
    victim = next(iter(client.run(os.getpid).values()))
    with closing(cluster.Cluster(client.scheduler.address, task.target)) as measurer:
        assert measurer.machines == 2
        (killer := threading.Timer(0.3, psutil.Process(victim).kill)).start()
        results = list(measurer.measure(task.pickled, schedules))
        assert killer.finished.is_set()
    assert sorted(schedule for schedule, _ in results) == sorted(schedules)
    assert {outcome.status for _, outcome in results} == {"ok"}


def test_an_unreachable_cluster_is_an_error_that_leaves_no_database(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 0.3)
    with socket.socket() as silent, pytest.raises(kilnc.TuningError, match="Cannot reach"):
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        tune_kernel(matmul(), records=tmp_path / "db", cluster=address)
    assert not list(tmp_path.iterdir())


def test_tls_without_a_certificate_says_what_to_set(tmp_path):
    with pytest.raises(kilnc.TuningError, match="needs a certificate"):
        tune_kernel(matmul(), records=tmp_path / "db", cluster="tls://127.0.0.1:1")
