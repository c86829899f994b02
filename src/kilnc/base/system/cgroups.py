"""Limits on CPU time and memory from Linux's control groups."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path


@cache
def cpu_quota(root: Path) -> float:
    """How many whole processors this process may keep busy; infinite if unlimited."""
    quotas = [math.inf]
    for folder, is_v2 in _groups("cpu", root):
        files = ("cpu.max",) if is_v2 else ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        numbers = " ".join(read(folder / name) for name in files).split()
        if len(numbers) == 2 and all(number.isdecimal() for number in numbers):
            quotas.append(max(int(numbers[0]) // int(numbers[1]), 1))
    return min(quotas)


def available_bytes(root: Path) -> float:
    """The least free memory among the machine and this process's control groups."""
    machine = re.search(r"MemAvailable: *(\d+) kB", read(root / "proc/meminfo"))
    free = [int(machine[1]) * 1024 if machine else math.inf]
    for folder, is_v2 in _groups("memory", root):
        limit = read(folder / ("memory.max" if is_v2 else "memory.limit_in_bytes"))
        # Only anonymous memory counts as used, since the page cache can be reclaimed.
        used = re.search(r"^(?:anon|total_rss) (\d+)", read(folder / "memory.stat"), re.M)
        if limit.strip().isdecimal():
            free.append(int(limit) - (int(used[1]) if used else 0))
    return min(free)


def _groups(controller: str, root: Path) -> Iterator[tuple[Path, bool]]:
    """The folders of this process's groups and their ancestors, and whether each is cgroup v2."""
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if (is_v2 := not controllers) or controller in controllers.split(","):
            top = root / "sys/fs/cgroup" / ("" if is_v2 else controller)
            group = Path(path.lstrip("/"))
            yield from ((top / parent, is_v2) for parent in (group, *group.parents))


def read(path: Path) -> str:
    """Empty if this kernel has no such file."""
    try:
        return path.read_text("utf-8", "replace")
    except OSError:
        return ""
