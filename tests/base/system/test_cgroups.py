"""Reading CPU and memory limits from control groups."""

import numpy as np
import pytest

from kilnc.base.system import cgroups


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/a/b", {"a/cpu.max": "350000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        (
            "3:cpu,cpuacct:/x",
            {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"},
            2,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, np.inf),
    ],
)
def test_cpu_quota(tmp_path, groups, files, expected):
    write_files(tmp_path, {"proc/self/cgroup": groups})
    write_files(tmp_path / "sys/fs/cgroup", files)
    assert cgroups.cpu_quota(tmp_path) == expected


def test_available_bytes_is_the_least_of_the_machine_and_each_group(tmp_path):
    write_files(tmp_path, {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable:    8000 kB"})
    assert cgroups.available_bytes(tmp_path) == 8000 * 1024
    files = {
        "proc/self/cgroup": "0::/job/step",
        "sys/fs/cgroup/job/step/memory.max": "max",
        "sys/fs/cgroup/job/memory.max": "5000",
        "sys/fs/cgroup/job/memory.stat": "anon 1000\nfile 3000",
    }
    write_files(tmp_path, files)
    assert cgroups.available_bytes(tmp_path) == 4000
