"""Linux, which describes the machine in `/proc` and `/sys`."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from kilnc.base.system import cgroups
from kilnc.base.system.interface import Processor, read_ir
from kilnc.base.system.posix import Posix

# Where each feature is reported: an entry of the auxiliary vector, and a bit of it.
ARM_FEATURES = {"dotprod": (16, 20), "i8mm": (26, 13), "bf16": (26, 14)}
TILE_PERMISSION = 158, 0x1023, 18  # The system call: arch_prctl, to request, AMX's data.


class Linux(Posix):
    name = "linux"

    def __init__(self, root: Path = Path("/")) -> None:
        self._root, self._processors = root, root / "sys/devices/system/cpu"

    def definitions(self) -> str:
        return read_ir("posix", "linux")

    def flush_instructions(self, address: int, size: int) -> None:
        """The kernel does that when a page first becomes executable."""

    def processor(self) -> Processor:
        lines = cgroups.read(self._root / "proc/cpuinfo").partition("\n\n")[0].splitlines()
        facts = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
        numbers = (facts[key] for key in ("cpu family", "model", "CPU part") if key in facts)
        return Processor(facts.get("model name", ""), ".".join(numbers))

    def features(self, architecture: str) -> frozenset[str] | None:
        if architecture != "aarch64":
            return None
        read = self.libc.getauxval
        return frozenset(name for name, (at, bit) in ARM_FEATURES.items() if read(at) >> bit & 1)

    def may_use_tiles(self) -> bool:
        """Linux kills a process that touches AMX's registers without having asked for them."""
        return not self.libc.syscall(*map(ctypes.c_long, TILE_PERMISSION))

    def cache_bytes(self) -> Mapping[int, int]:
        sizes = {}
        for folder in (self._processors / "cpu0/cache").glob("index*"):
            level, kind, size = (
                cgroups.read(folder / x).strip() for x in ("level", "type", "size")
            )
            with suppress(ValueError):
                if kind != "Instruction":
                    sizes[int(level)] = int(size.removesuffix("K")) << 10
        return sizes

    def allowed_processors(self) -> frozenset[int]:
        return frozenset(os.sched_getaffinity(0))

    def cores(self, processors: frozenset[int]) -> list[list[int]]:
        return _cores(processors, self._processors)

    def cpu_quota(self) -> float:
        return cgroups.cpu_quota(self._root)

    def available_bytes(self) -> float:
        return cgroups.available_bytes(self._root)

    def _advise_huge_pages(self, mapping: mmap.mmap) -> None:
        with suppress(OSError):  # The kernel may be built without them.
            mapping.madvise(mmap.MADV_HUGEPAGE)

    def release_free_memory(self) -> None:
        if trim := getattr(self.libc, "malloc_trim", None):  # Only glibc has it.
            trim(ctypes.c_size_t(0))


@cache
def _cores(processors: frozenset[int], topology: Path) -> list[list[int]]:
    def first_listed(processor: int, name: str) -> int:
        first = cgroups.read(topology / f"cpu{processor}" / name).replace("-", ",").split(",")[0]
        return int(first) if first.strip().isdecimal() else processor

    cores: dict[tuple[int, ...], list[int]] = {}
    for processor in sorted(processors):
        core = first_listed(processor, "topology/thread_siblings_list")
        place = first_listed(core, "cache/index3/shared_cpu_list"), core
        cores.setdefault(place, []).append(processor)
    return [cores[place] for place in sorted(cores)]
