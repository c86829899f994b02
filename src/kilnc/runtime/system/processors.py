"""The processors that this process may use, and which of them share a core."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

_TOPOLOGY = Path("/sys/devices/system/cpu")


def allowed_processors() -> frozenset[int]:
    has_affinity = hasattr(os, "sched_getaffinity")
    return frozenset(os.sched_getaffinity(0) if has_affinity else range(os.cpu_count() or 1))


@cache
def by_core(processors: frozenset[int], topology: Path = _TOPOLOGY) -> list[list[int]]:
    """Grouped by physical core. Cores that share a last-level cache come together."""

    def first_listed(processor: int, name: str) -> int:
        with suppress(OSError, ValueError):
            listed = (topology / f"cpu{processor}" / name).read_text()
            return int(listed.replace("-", ",").split(",")[0])
        return processor

    cores: dict[tuple[int, ...], list[int]] = {}
    for processor in sorted(processors):
        core = first_listed(processor, "topology/thread_siblings_list")
        place = first_listed(core, "cache/index3/shared_cpu_list"), core
        cores.setdefault(place, []).append(processor)
    return [cores[place] for place in sorted(cores)]


def pinning_order(cores: list[list[int]]) -> list[int]:
    """One processor of every core, before any core's second."""
    return [core[at] for at in range(max(map(len, cores))) for core in cores if at < len(core)]
