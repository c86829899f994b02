"""Windows 10 and later, through kernel32."""

from __future__ import annotations

import ctypes
import mmap
import os
import re
import secrets
import signal
import stat
import struct
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from ctypes import byref, c_size_t, c_void_p
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from kilnc.base.dtypes import Array
from kilnc.base.system.interface import C_FUNCTIONS, Access, Processor, System, read_ir

_ctypes: Any = ctypes  # Its names for Windows are declared only there.
_kernel = _ctypes.WinDLL("kernel32", use_last_error=True)
_c_runtime = ctypes.CDLL("ucrtbase")
for _name in "CreateFileW", "OpenProcess", "VirtualAlloc":
    getattr(_kernel, _name).restype = c_void_p

_IMPORTED = "windows."  # Before a function's name, in IR that calls it by Windows' convention.
_RENAMED = {"roundeven": "nearbyint", "roundevenf": "nearbyintf"}

_THIS_PROCESS = c_void_p(-1)
_GROUP = 64  # Processors in a group. kilnc numbers them group after group.
_RELATION_CORE, _RELATION_CACHE, _INSTRUCTION_CACHE = 0, 2, 1
_JOB_CPU_RATE, _HARD_CAP = 15, 0x5
_COMMIT_AND_RESERVE, _RELEASE, _READ_WRITE = 0x3000, 0x8000, 0x04
_PROTECTION = {Access.NONE: 0x01, Access.READ: 0x02, Access.EXECUTE: 0x20}
_READ, _DELETE, _SYNCHRONIZE = 1 << 31, 1 << 16, 1 << 20
_SHARE_ALL, _OPEN_EXISTING, _DELETE_ON_CLOSE = 0x7, 3, 1 << 26
_NEW_GROUP, _NO_WINDOW, _BELOW_NORMAL = 0x200, 1 << 27, 0x4000
_CRASHES = {
    0xC0000005: "Access violation",
    0xC000001D: "Illegal instruction",
    0xC00000FD: "Stack overflow",
    0xC0000409: "Aborted",
}


class Windows(System):
    name = "win32"

    def definitions(self) -> str:
        return "\n".join([read_ir("windows"), *map(_adapter, C_FUNCTIONS)])

    def address_of(self, function: str) -> int | None:
        name = function.removeprefix(_IMPORTED)
        if name == function:  # Its caller would use the wrong convention.
            return None
        found = getattr(_kernel, name, None) or getattr(_c_runtime, name)
        return ctypes.cast(found, c_void_p).value

    def flush_instructions(self, address: int, size: int) -> None:
        _kernel.FlushInstructionCache(_THIS_PROCESS, c_void_p(address), c_size_t(size))

    def processor(self) -> Processor:
        registry = import_module("winreg")
        path = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
        with suppress(OSError), registry.OpenKey(registry.HKEY_LOCAL_MACHINE, path) as key:
            name, _ = registry.QueryValueEx(key, "ProcessorNameString")
            model, _ = registry.QueryValueEx(key, "Identifier")
            return Processor(name.strip(), ".".join(re.findall(r"(?:Family|Model) (\w+)", model)))
        return Processor("", "")

    @cached_property
    def _cores(self) -> list[list[int]]:
        return [_processors_in(record, 32) for record in _topology(_RELATION_CORE)]

    @cached_property
    def _caches(self) -> list[tuple[int, int, list[int]]]:
        """The level, the size and the processors of each data cache."""
        found = []
        for record in _topology(_RELATION_CACHE):
            level, size, kind = struct.unpack_from("<B3xII", record, 8)
            if kind != _INSTRUCTION_CACHE:
                found.append((level, size, _processors_in(record, 40)))
        return found

    def cache_bytes(self) -> Mapping[int, int]:
        return {level: size for level, size, sharers in self._caches if 0 in sharers}

    def allowed_processors(self) -> frozenset[int]:
        """An affinity mask speaks of one group, so it counts only if it leaves some of that out."""
        own, whole = c_size_t(), c_size_t()
        _kernel.GetProcessAffinityMask(_THIS_PROCESS, byref(own), byref(whole))
        if own.value != whole.value:
            group, count = ctypes.c_uint16(), ctypes.c_uint16(1)
            _kernel.GetProcessGroupAffinity(_THIS_PROCESS, byref(count), byref(group))
            return frozenset(_numbered(own.value, group.value))
        return frozenset(processor for core in self._cores for processor in core)

    def cores(self, processors: frozenset[int]) -> list[list[int]]:
        last = {x: sharers[0] for level, _, sharers in self._caches if level == 3 for x in sharers}
        allowed = filter(None, ([x for x in core if x in processors] for core in self._cores))
        return sorted(allowed, key=lambda core: (last.get(core[0], 0), core))

    def cpu_quota(self) -> float:
        """A container's job object caps its share of all processors, in ten-thousandths."""
        flags, rate = control = (ctypes.c_uint32 * 2)()
        if _kernel.QueryInformationJobObject(None, _JOB_CPU_RATE, control, 8, None):
            flags, rate = control
        if flags & _HARD_CAP != _HARD_CAP:
            return super().cpu_quota()
        return max(int(rate) * sum(map(len, self._cores)) // 10_000, 1)

    def available_bytes(self) -> float:
        """What this process can still commit: the fifth word of a `MEMORYSTATUSEX`."""
        status = (ctypes.c_uint64 * 8)(64)
        _check(_kernel.GlobalMemoryStatusEx(status))
        return int(status[4])

    def zero_pages(self, size: int, huge: bool = False) -> Array:
        """Not an `mmap`, whose pages could never be made executable."""
        length = c_size_t(min(size or 1, sys.maxsize))
        if not (address := _kernel.VirtualAlloc(None, length, _COMMIT_AND_RESERVE, _READ_WRITE)):
            raise MemoryError
        owner = ctypes.c_char.from_address(address)
        free = partial(_kernel.VirtualFree, c_void_p(address), c_size_t(0), _RELEASE)
        weakref.finalize(owner, free).atexit = False
        return np.asarray(_Pages(owner, size))

    def protect(self, address: int, size: int, access: Access) -> None:
        pages, old = (c_void_p(address), c_size_t(size)), ctypes.c_uint32()
        _check(_kernel.VirtualProtect(*pages, _PROTECTION[access], byref(old)))

    def release_free_memory(self) -> None:
        _c_runtime._heapmin()

    def map_file(self, path: Path) -> mmap.mmap | None:
        descriptor = import_module("msvcrt").open_osfhandle(_open(path, _READ), os.O_RDONLY)
        try:
            size = os.fstat(descriptor).st_size
            return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) if size else None
        finally:
            os.close(descriptor)

    def evict(self, mapping: mmap.mmap, start: int, end: int) -> None:
        """Unlocking pages that are not locked fails, but takes them out of the working set."""
        address = np.frombuffer(mapping, np.uint8).ctypes.data
        _kernel.VirtualUnlock(c_void_p(address + start), c_size_t(end - start))

    def replace(self, new: Path, path: Path) -> None:
        """A mapped file cannot be replaced, but it can be moved out of the way."""
        try:
            new.replace(path)
        except PermissionError:
            aside = _move_aside(path)
            try:
                new.replace(path)
            except OSError:
                aside.replace(path)
                raise
            _delete_once_closed(aside)

    def remove(self, path: Path) -> None:
        with suppress(FileNotFoundError):
            _delete_once_closed(_move_aside(path))

    def changed_at(self, path: Path) -> float:
        """Here `st_ctime` is when the file was created."""
        return max(max(x.st_ctime, x.st_mtime) for x in (path.stat(), path.lstat()))

    def at_fork(self, **hooks: Callable[[], object]) -> None:
        pass

    def spawn(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        return subprocess.Popen(command, creationflags=_NEW_GROUP | _NO_WINDOW, **options)

    def kill_group(self, leader: int) -> None:
        """Without forks the leader is alone. A virtual environment's launcher ends its child."""
        with suppress(OSError):
            os.kill(leader, signal.SIGTERM)

    def wait_for_parent(self, parent: int) -> None:
        if handle := _kernel.OpenProcess(_SYNCHRONIZE, False, parent):
            _kernel.WaitForSingleObject(c_void_p(handle), -1)

    def lower_priority(self) -> None:
        _kernel.SetPriorityClass(_THIS_PROCESS, _BELOW_NORMAL)

    def become(self, command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
        """`execve` would return to the shell at once. The program gets Ctrl-C from the console."""
        signal.signal(signal.SIGINT, lambda *_: None)
        status = subprocess.call(command, env=environment)
        sys.exit(ctypes.c_int32(status).value)

    def describe_exit(self, status: int) -> str:
        return _CRASHES.get(status, f"Exit status {status}")


class _Pages:
    """Shows NumPy the bytes from `first` on, and keeps them allocated."""

    def __init__(self, first: ctypes.c_char, size: int) -> None:
        self._first, data = first, (ctypes.addressof(first), False)
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": data}


def _adapter(name: str) -> str:
    """IR that defines a C function by calling Windows' own."""
    result, *types = C_FUNCTIONS[name]
    parameters = ", ".join(f"{type_} %p{number}" for number, type_ in enumerate(types))
    imported = f"win64cc {result} @{_IMPORTED}{_RENAMED.get(name, name)}({parameters})"
    body = f"%result = call {imported}\nret {result} %result"
    return f"declare {imported}\ndefine {result} @{name}({parameters}) #0 {{\n{body}\n}}"


def _check(succeeded: object) -> None:
    if not succeeded:
        raise _ctypes.WinError(_ctypes.get_last_error())


def _topology(relation: int) -> Iterator[bytes]:
    """`SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX` records, each of which gives its own length."""
    _kernel.GetLogicalProcessorInformationEx(relation, None, byref(size := ctypes.c_uint32()))
    buffer = ctypes.create_string_buffer(size.value)
    _kernel.GetLogicalProcessorInformationEx(relation, buffer, byref(size))
    records = buffer.raw
    while length := int.from_bytes(records[4:8], "little"):
        yield records[:length]
        records = records[length:]


def _processors_in(record: bytes, offset: int) -> list[int]:
    """Those of the `GROUP_AFFINITY` at `offset`."""
    return _numbered(*struct.unpack_from("<QH", record, offset))


def _numbered(mask: int, group: int) -> list[int]:
    return [group * _GROUP + bit for bit in range(_GROUP) if mask >> bit & 1]


def _open(path: Path, access: int, flags: int = 0) -> int:
    """Unlike `open`, this lets others rename and delete the file meanwhile."""
    if "\0" in str(path):
        raise ValueError("embedded null byte")
    how = ctypes.c_uint32(access), _SHARE_ALL, None, _OPEN_EXISTING, flags, None
    handle: int = _kernel.CreateFileW(str(path), *how)
    _check(handle != c_void_p(-1).value)
    return handle


def _move_aside(path: Path) -> Path:
    return path.rename(path.with_name(f".kilnc-{secrets.token_hex(8)}.part"))


def _delete_once_closed(path: Path) -> None:
    with suppress(OSError):
        path.chmod(stat.S_IWRITE)
        _kernel.CloseHandle(c_void_p(_open(path, _DELETE, _DELETE_ON_CLOSE)))
