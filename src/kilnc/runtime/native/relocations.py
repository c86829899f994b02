"""The relocations in position-independent code, as each architecture's ELF supplement has them.

An import may lie too far away for an instruction to reach. So each global symbol has a *stub* of 16
bytes: a jump through the address in its second half, which is also the symbol's entry in the
global offset table.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import NamedTuple

STUB_BYTES = 16
JUMPS = {
    "x86_64": bytes.fromhex("ff25 02000000 cccc"),  # jmp *2(%rip)
    "aarch64": struct.pack("<II", 0x58000050, 0xD61F0200),  # ldr x16, .+8; br x16
}

_WORD, _OFFSET, _INSTRUCTION = map(struct.Struct, ("<Q", "<i", "<I"))


class Relocation(NamedTuple):
    field: struct.Struct
    value: Callable[[int, int, int], int]  # From the target, the field's address and its contents.
    is_indirect: bool = False  # The target is the symbol's entry in the global offset table.


def _absolute(target: int, place: int, old: int) -> int:
    return target


def _relative(target: int, place: int, old: int) -> int:
    return target - place


def _branch(target: int, place: int, old: int) -> int:
    if not -1 << 27 <= target - place < 1 << 27:
        raise OverflowError("a branch is out of range")
    return old | (target - place) >> 2 & 0x3FFFFFF


def _page(target: int, place: int, old: int) -> int:
    """`adrp` counts in 4 KB, whatever the system's pages are."""
    pages = (target >> 12) - (place >> 12)
    return old | (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5


def _within_page(unit: int, is_indirect: bool = False) -> Relocation:
    return Relocation(_INSTRUCTION, lambda x, _, old: old | (x & 0xFFF) // unit << 10, is_indirect)


RELOCATIONS = {
    "x86_64": {
        1: Relocation(_WORD, _absolute),  # 64
        2: Relocation(_OFFSET, _relative),  # PC32
        4: Relocation(_OFFSET, _relative),  # PLT32
        **dict.fromkeys([9, 41, 42], Relocation(_OFFSET, _relative, True)),  # GOTPCREL
    },
    "aarch64": {
        257: Relocation(_WORD, _absolute),  # ABS64
        261: Relocation(_OFFSET, _relative),  # PREL32
        275: Relocation(_INSTRUCTION, _page),  # ADR_PREL_PG_HI21
        277: _within_page(1),  # ADD_ABS_LO12_NC
        # LDST_ABS_LO12_NC, by the bytes that are loaded or stored.
        **{kind: _within_page(1 << at) for at, kind in enumerate([278, 284, 285, 286, 299])},
        **dict.fromkeys([282, 283], Relocation(_INSTRUCTION, _branch)),  # JUMP26, CALL26
        311: Relocation(_INSTRUCTION, _page, True),  # ADR_GOT_PAGE
        312: _within_page(8, True),  # LD64_GOT_LO12_NC
    },
}
