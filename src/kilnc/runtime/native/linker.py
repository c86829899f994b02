"""Linking ELF objects into this process, in the same way on every system.

LLVM has two linkers for this. llvmlite offers JITLink only where objects are native, and
RuntimeDyld maps sections one by one, and aborts if they fall 2 GB apart. Here a library is one
mapping: code and stubs, then constants, then writable data, each starting on a page.
"""

from __future__ import annotations

import mmap
import struct
from collections.abc import Callable, Iterable, Sequence

from kilnc.base.errors import ArtifactError
from kilnc.base.system import host
from kilnc.base.system.interface import Access
from kilnc.base.target import CACHE_LINE
from kilnc.runtime.native.elf import RELOCATION, ObjectFile, Section
from kilnc.runtime.native.relocations import JUMPS, RELOCATIONS, STUB_BYTES

Resolver = Callable[[str], int | None]
_Offsets = list[dict[int, int]]  # Of each object's sections.


class Image:
    """Objects linked with one another. Dropping this unloads their code."""

    def __init__(self, objects: Iterable[bytes], resolve: Resolver) -> None:
        self.symbols: dict[str, int] = {}  # The addresses of the global ones that it defines.
        try:
            self._link(list(map(ObjectFile, objects)), resolve)
        except (LookupError, OSError, OverflowError, ValueError, struct.error) as error:
            raise ArtifactError(f"The compiled code cannot be linked: {error}.") from None

    def _link(self, files: Sequence[ObjectFile], resolve: Resolver) -> None:
        names = dict.fromkeys(symbol.name for file in files for symbol in file.symbols)
        self._stubs = {name: at * STUB_BYTES for at, name in enumerate(filter(None, names))}
        offsets, (constants, data, end) = _lay_out(files, len(self._stubs) * STUB_BYTES)
        pages = host.zero_pages(end)
        self._memory, self._base = pages.data, pages.ctypes.data
        for file, own in zip(files, offsets, strict=True):
            for name, section, offset in file.symbols:
                if name and section:
                    self.symbols[name] = self._base + own[section] + offset
        for name, at in self._stubs.items():
            if not (address := self.symbols.get(name) or resolve(name)):
                raise LookupError(f"there is no function {name}")
            stub = JUMPS[files[0].architecture] + address.to_bytes(8, "little")
            self._memory[at : at + STUB_BYTES] = stub
        for file, own in zip(files, offsets, strict=True):
            self._load(file, own)
        host.protect(self._base, constants, Access.EXECUTE)
        if constants < data:
            host.protect(self._base + constants, data - constants, Access.READ)
        host.flush_instructions(self._base, constants)

    def _load(self, file: ObjectFile, offsets: dict[int, int]) -> None:
        memory, base, kinds = self._memory, self._base, RELOCATIONS[file.architecture]
        for number, section in file.sections.items():
            start = offsets[number]
            memory[start : start + len(section.contents)] = section.contents
            for offset, kind, symbol, addend in RELOCATION.iter_unpack(section.relocations):
                if kind not in kinds:
                    raise LookupError(f"it has a relocation of the unknown kind {kind}")
                (field, value, is_indirect), (name, home, within) = (
                    kinds[kind],
                    file.symbols[symbol],
                )
                if is_indirect:
                    target = base + self._stubs[name] + STUB_BYTES // 2
                elif home:
                    target = base + offsets[home] + within
                else:
                    target = self.symbols.get(name) or base + self._stubs[name]
                at = start + offset
                (old,) = field.unpack_from(memory, at)
                field.pack_into(memory, at, value(target + addend, base + at, old))


def _segment(section: Section) -> int:
    return 0 if section.is_code else 1 + section.is_writable


def _lay_out(files: Sequence[ObjectFile], start: int) -> tuple[_Offsets, list[int]]:
    """Also returns where each of the three segments ends."""
    offsets: _Offsets = [{} for _ in files]
    ends = []
    for segment in range(3):
        for file, own in zip(files, offsets, strict=True):
            for number, section in file.sections.items():
                if _segment(section) == segment:
                    # A loop's speed depends on its place in a cache line, but not on other kernels.
                    own[number] = start + -start % max(section.alignment, CACHE_LINE)
                    start = own[number] + section.size
        ends.append(start := start + -start % mmap.PAGESIZE)
    return offsets, ends
