"""macOS on Apple silicon, which describes the machine through `sysctlbyname`."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping

from kilnc.base.system.interface import Processor, read_ir
from kilnc.base.system.posix import Posix

# Keys under `hw.optional.arm`, since macOS 12.
_FEATURES = {"dotprod": "FEAT_DotProd", "i8mm": "FEAT_I8MM", "bf16": "FEAT_BF16"}
_FASTEST = "hw.perflevel0"  # The performance cores.


class MacOS(Posix):
    name = "darwin"

    def _sysctl(self, key: str) -> bytes:
        """Empty if this release has no such key."""
        value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
        nothing = None, ctypes.c_size_t(0)
        failed = self.libc.sysctlbyname(key.encode(), value, ctypes.pointer(size), *nothing)
        return b"" if failed else value.raw[: size.value]

    def _number(self, key: str) -> int:
        return int.from_bytes(self._sysctl(key), "little")

    def definitions(self) -> str:
        return read_ir("posix", "macos")

    def flush_instructions(self, address: int, size: int) -> None:
        self.libc.sys_icache_invalidate(ctypes.c_void_p(address), ctypes.c_size_t(size))

    def processor(self) -> Processor:
        return Processor(self._sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode(), "")

    def features(self, architecture: str) -> frozenset[str] | None:
        if architecture != "aarch64":
            return None
        return frozenset(
            x for x, key in _FEATURES.items() if self._number(f"hw.optional.arm.{key}")
        )

    def may_use_tiles(self) -> bool:
        return False

    def cache_bytes(self) -> Mapping[int, int]:
        """A cluster of cores shares the second level, which is the last that is reported."""
        first, second, sharers = (
            self._number(f"{_FASTEST}.{key}")
            for key in ("l1dcachesize", "l2cachesize", "cpusperl2")
        )
        return {1: first, 2: second // max(sharers, 1), 3: second}

    def allowed_processors(self) -> frozenset[int]:
        return frozenset(range(os.cpu_count() or 1))

    def cores(self, processors: frozenset[int]) -> list[list[int]]:
        """Only as many as there are performance cores. No thread can be pinned to one."""
        count = self._number(f"{_FASTEST}.physicalcpu") or len(processors)
        return [[processor] for processor in sorted(processors)[:count]]

    def available_bytes(self) -> float:
        """All of it: macOS keeps little free, and compresses or swaps pages as needed."""
        return self._number("hw.memsize") or float("inf")

    def release_free_memory(self) -> None:
        self.libc.malloc_zone_pressure_relief(None, ctypes.c_size_t(0))
