"""Atomic file replacement."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from kilnc.base.system import host


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete, and has its mode.

    On failure `path` is untouched.
    """
    path = path.resolve() if path.is_symlink() else path
    if path.exists() and not path.is_file():  # A device or a pipe must be written to, not replaced.
        with path.open("wb") as file:
            yield file
        return
    temporary = path.with_name(f".kilnc-{secrets.token_hex(8)}.part")
    try:
        with temporary.open("xb") as file:
            with suppress(OSError):  # There is no old file, or the file system has no modes.
                shutil.copymode(path, temporary)
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        host.replace(temporary, path)
    except BaseException:
        host.remove(temporary)
        raise
