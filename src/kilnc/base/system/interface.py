"""What kilnc needs of an operating system.

Generated code is ELF, with the System V calling convention. It may import `C_FUNCTIONS`, and the
functions below, which a system defines in LLVM IR. Their names begin with `system.`:

    i64  now(), coarse_now()       Nanoseconds. The second is cheap, and may lag by 20 ms.
    void nap()                     Lets another thread have this core for a moment.
    i1   start_thread(ptr start)   A new thread calls the function in `start[0]` with `start`.
    void pin(i64 processor)        Keeps the calling thread there, if the system can.
    void init_monitor(ptr)         A mutex and a condition variable, in `MONITOR_WORDS` words.
    void lock(ptr), unlock(ptr), wait(ptr), notify(ptr)
    ptr  allocate(i64 bytes, i64 alignment)     Null if there is no memory.
    void free(ptr)
    void advise_huge_pages(ptr, i64 bytes)
    i64  call_back(ptr function)   Calls a function of the system's own convention.

A system with another convention also defines `call`, which calls generated code in that one.
"""

from __future__ import annotations

import mmap
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from kilnc.base.dtypes import Array

MONITOR_WORDS = 32
HUGE_PAGE = 2 << 20

_UNARY = "acos asin atan ceil cos erf erfc exp floor log roundeven sin tan tanh trunc"
_MATHS = dict.fromkeys(_UNARY.split(), 1) | {"fmod": 2, "pow": 2}
# The LLVM types of each function's result and parameters.
C_FUNCTIONS: dict[str, tuple[str, ...]] = {
    "memcpy": ("ptr", "ptr", "ptr", "i64"),
    "memmove": ("ptr", "ptr", "ptr", "i64"),
    "memset": ("ptr", "ptr", "i32", "i64"),
    **{name: ("double",) * (1 + count) for name, count in _MATHS.items()},
    **{f"{name}f": ("float",) * (1 + count) for name, count in _MATHS.items()},
}


class Access(Enum):
    NONE, READ, EXECUTE = range(3)


class Processor(NamedTuple):
    name: str
    model: str  # The maker's numbers, such as family and model, with dots between them.


def read_ir(*names: str) -> str:
    return "\n".join(Path(__file__).with_name(f"{name}.ll").read_text("ascii") for name in names)


class System(ABC):
    name: str  # As `sys.platform` has it.

    # Generated code.

    @abstractmethod
    def definitions(self) -> str:
        """The `system.` functions, as LLVM IR."""

    @abstractmethod
    def address_of(self, function: str) -> int | None:
        """Of a function in the system's libraries that generated code or `definitions` imports."""

    @abstractmethod
    def flush_instructions(self, address: int, size: int) -> None:
        """Makes the instruction caches see code that has just been written."""

    # Processors.

    @abstractmethod
    def processor(self) -> Processor: ...

    def features(self, architecture: str) -> frozenset[str] | None:
        """The CPU's features by LLVM's names, or None where LLVM detects them itself."""
        return None

    def may_use_tiles(self) -> bool:
        """Whether this process may use AMX, on a CPU that has it."""
        return True

    @abstractmethod
    def cache_bytes(self) -> Mapping[int, int]:
        """The sizes of a core's data caches by level, as far as they are known."""

    @abstractmethod
    def allowed_processors(self) -> frozenset[int]: ...

    @abstractmethod
    def cores(self, processors: frozenset[int]) -> list[list[int]]:
        """`processors` grouped by core. Cores that share a last-level cache come together."""

    def cpu_quota(self) -> float:
        """How many whole processors this process may keep busy; infinite if unlimited."""
        return float("inf")

    # Memory.

    @abstractmethod
    def available_bytes(self) -> float: ...

    @abstractmethod
    def zero_pages(self, size: int, huge: bool = False) -> Array:
        """Zero bytes that start on a page, and take memory only where they are written.

        Raises `MemoryError`.
        """

    @abstractmethod
    def protect(self, address: int, size: int, access: Access) -> None:
        """For whole pages from `zero_pages`. They can no longer be written."""

    @abstractmethod
    def release_free_memory(self) -> None:
        """Takes back the freed blocks that the C library keeps for later allocations."""

    # Files.

    @abstractmethod
    def map_file(self, path: Path) -> mmap.mmap | None:
        """A read-only mapping, or None for an empty file. `replace` and `remove` still work."""

    @abstractmethod
    def evict(self, mapping: mmap.mmap, start: int, end: int) -> None:
        """Drops a mapped file's pages from resident memory. They are read again on demand."""

    @abstractmethod
    def replace(self, new: Path, path: Path) -> None:
        """Renames `new`. Whoever has mapped the old file keeps its contents."""

    @abstractmethod
    def remove(self, path: Path) -> None:
        """The file may be missing, or mapped."""

    @abstractmethod
    def changed_at(self, path: Path) -> float:
        """When `path` was last written, or made to name another file."""

    # Processes.

    @abstractmethod
    def at_fork(self, **hooks: Callable[[], object]) -> None:
        """As `os.register_at_fork`."""

    @abstractmethod
    def spawn(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        """A process that leads a group of its own, and so does not get the terminal's Ctrl-C."""

    @abstractmethod
    def kill_group(self, leader: int) -> None: ...

    @abstractmethod
    def wait_for_parent(self, parent: int) -> None:
        """Returns once the process that spawned this one has ended."""

    @abstractmethod
    def lower_priority(self) -> None: ...

    @abstractmethod
    def become(self, command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
        """Runs another program in this one's place."""

    @abstractmethod
    def describe_exit(self, status: int) -> str:
        """Why a process ended, from `Popen.returncode`."""
