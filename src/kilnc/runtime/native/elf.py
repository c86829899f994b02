"""Reading the relocatable ELF objects that LLVM writes for x86-64 and AArch64."""

from __future__ import annotations

import struct
from typing import NamedTuple

_HEADER = struct.Struct("<18xH20xQ12xH2x")  # The machine, and the section headers' place and count.
_SECTION = struct.Struct("<4xIQ8xQQIIQ8x")
_SYMBOL = struct.Struct("<IBxHQ8x")
RELOCATION = struct.Struct("<QIIq")  # The offset, the kind, the symbol's number and the addend.

_SYMBOL_TABLE, _RELOCATIONS, _NO_BITS = 2, 4, 8
_WRITE, _ALLOCATE, _EXECUTE = 1, 2, 4
_ARCHITECTURES = {62: "x86_64", 183: "aarch64"}


class Section(NamedTuple):
    contents: bytes  # Empty if it is all zeros.
    size: int
    alignment: int
    is_writable: bool
    is_code: bool
    relocations: bytes


class Symbol(NamedTuple):
    name: str  # Empty for a local one.
    section: int  # Zero for an import.
    offset: int


class ObjectFile:
    def __init__(self, code: bytes) -> None:
        machine, start, count = _HEADER.unpack_from(code)
        self.architecture = _ARCHITECTURES[machine]
        headers = list(_SECTION.iter_unpack(code[start : start + count * _SECTION.size]))
        bodies = [code[at : at + size * (kind != _NO_BITS)] for kind, _, at, size, *_ in headers]
        relocations = {x[5]: bodies[at] for at, x in enumerate(headers) if x[0] == _RELOCATIONS}
        self.sections: dict[int, Section] = {}  # Those that are loaded, by number.
        self.symbols: list[Symbol] = []
        for number, (kind, flags, _, size, link, _, alignment) in enumerate(headers):
            if flags & _ALLOCATE:
                is_writable, is_code = bool(flags & _WRITE), bool(flags & _EXECUTE)
                own = relocations.get(number, b"")
                self.sections[number] = Section(
                    bodies[number], size, alignment, is_writable, is_code, own
                )
            if kind == _SYMBOL_TABLE:
                names = bodies[link]
                for at, info, section, offset in _SYMBOL.iter_unpack(bodies[number]):
                    name = names[at : names.index(0, at)].decode() if info >> 4 else ""
                    self.symbols.append(Symbol(name, section, offset))
