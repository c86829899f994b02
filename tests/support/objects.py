"""Looking into object code."""

from kilnc.runtime.native.elf import ObjectFile


def imports_of(code):
    return {name for name, section, _ in ObjectFile(code).symbols if name and not section}
