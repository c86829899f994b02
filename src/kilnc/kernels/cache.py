"""Object code and measured costs on disk, by what they came from. Any of it may be deleted."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs

from kilnc.codegen.machine import LLVM_VERSION
from kilnc.runtime.files import replacing

_DIGEST_BYTES = 32


def cache_folder() -> Path:
    chosen = os.environ.get("KILNC_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("kilnc")


@cache
def _compiler_fingerprint() -> str:
    """Of the source itself: a version number would not notice an edited checkout."""
    package = Path(__file__).parent.parent
    digest = hashlib.sha256(LLVM_VERSION.encode())
    for path in sorted(package.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def key_of(*parts: object) -> str:
    return hashlib.sha256(
        json.dumps([_compiler_fingerprint(), *map(str, parts)]).encode()
    ).hexdigest()


def _path(key: str, shelf: str) -> Path:
    return cache_folder() / shelf / key[:2] / key[2:]


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def fetch(key: str, shelf: str = "kernels") -> tuple[Any, bytes] | None:
    """What was stored under `key`. A damaged entry counts as a missing one."""
    try:
        stored = _path(key, shelf).read_bytes()
    except OSError:
        return None
    content = stored[_DIGEST_BYTES:]
    if stored[:_DIGEST_BYTES] != _digest(key, content):
        return None
    facts, _, code = content.partition(b"\n")
    return json.loads(facts), code


def store(key: str, facts: Any, code: bytes, shelf: str = "kernels") -> None:
    """A cache that cannot be written only makes the next compile slower."""
    content = json.dumps(facts).encode() + b"\n" + code
    with contextlib.suppress(OSError):
        _path(key, shelf).parent.mkdir(parents=True, exist_ok=True)
        with replacing(_path(key, shelf), durable=False) as file:
            file.write(_digest(key, content) + content)
