"""The disk cache of models, object code and measured costs: content-addressed, LRU, safe to delete.

It imports nothing of the compiler, so that a warm start need not either.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import platformdirs
import xxhash

from kilnc.base.errors import KilnError
from kilnc.base.files import replacing
from kilnc.base.system import host

SECTIONS = ("models", "kernels", "costs")

_DIGEST_BYTES = 32
_DEFAULT_LIMIT = "10GB"
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_TRIMMED_TO = 0.8  # Of the limit.
_SIZE_CHECKS = 64  # How often the size is checked, while a whole limit's worth is written.
# The folder may be one that holds the user's own files too, and those are never touched.
_ENTRY_NAME = re.compile(r"[0-9a-f]{62}|\.kilnc-[0-9a-f]+\.part")


def cache_folder() -> Path:
    chosen = os.environ.get("KILNC_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("kilnc")


def default_records() -> Path:
    return cache_folder() / "records.sqlite"


@cache
def _compiler_fingerprint() -> str:
    """A hash of the source: a version number would not notice an edited checkout."""
    package = Path(__file__).parent.parent
    digest = xxhash.xxh3_128(llvmlite.__version__.encode())
    for path in sorted(package.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def key_of(*parts: object) -> str:
    return hashlib.sha256(
        json.dumps([_compiler_fingerprint(), *map(str, parts)]).encode()
    ).hexdigest()


def path_of(key: str, section: str) -> Path:
    return cache_folder() / section / key[:2] / key[2:]


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def has(key: str, section: str = "kernels") -> bool:
    return os.path.exists(path_of(key, section))  # noqa: PTH110 (Path.exists raises for some errors)


def fetch(key: str, section: str = "kernels") -> tuple[Any, bytes] | None:
    """What was stored under `key`. A damaged entry counts as a missing one."""
    try:
        stored = path_of(key, section).read_bytes()
    except OSError:
        return None
    content = stored[_DIGEST_BYTES:]
    if stored[:_DIGEST_BYTES] != _digest(key, content):
        return None
    mark_used(key, section)
    metadata, _, code = content.partition(b"\n")
    return json.loads(metadata), code


def store(key: str, metadata: Any, code: bytes, section: str = "kernels") -> None:
    """A cache that cannot be written only makes the next compile slower."""
    content = json.dumps(metadata).encode() + b"\n" + code
    with contextlib.suppress(OSError):
        path_of(key, section).parent.mkdir(parents=True, exist_ok=True)
        with replacing(path_of(key, section), durable=False) as file:
            file.write(_digest(key, content) + content)
    keep_within_limit(key, len(content))


def mark_used(key: str, section: str) -> None:
    with contextlib.suppress(OSError):
        os.utime(path_of(key, section))  # Eviction goes by this time.


def keep_within_limit(key: str, added_bytes: int) -> None:
    """Listing a large cache is slow. So a random sample of writes does it, weighted by size."""
    if int(key[-8:], 16) / (1 << 32) * (limit := size_limit()) <= added_bytes * _SIZE_CHECKS:
        _trim(limit)


def size_limit() -> int:
    setting = os.environ.get("KILNC_CACHE_LIMIT", "").strip() or _DEFAULT_LIMIT
    if not (parts := re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt]?)(i?)b?", setting.lower())):
        raise KilnError(f"KILNC_CACHE_LIMIT must be a size such as 500MB or 2GB, not {setting!r}.")
    unit = 1024 ** list(_UNITS).index(parts[2]) if parts[3] else _UNITS[parts[2]]
    return int(float(parts[1]) * unit)


class Entry(NamedTuple):
    used: float
    bytes: int
    path: Path


def entries(sections: Sequence[str] = SECTIONS) -> Iterator[Entry]:
    """Every entry, including those that killed processes left half written."""
    for section in sections:
        for path in (cache_folder() / section).glob("[0-9a-f][0-9a-f]/*"):
            with contextlib.suppress(OSError):  # Another process may have just removed it.
                if _ENTRY_NAME.fullmatch(path.name) and path.is_file():
                    yield Entry((metadata := path.stat()).st_mtime, metadata.st_size, path)


def _trim(limit: int) -> None:
    with contextlib.suppress(OSError):
        held = sorted(entries(), reverse=True)
        total = sum(entry.bytes for entry in held)
        while total > limit * _TRIMMED_TO:
            host.remove((oldest := held.pop()).path)
            total -= oldest.bytes


def clear() -> int:
    """Returns the bytes freed."""
    try:
        for entry in (held := list(entries())):
            host.remove(entry.path)
    except OSError as error:
        raise KilnError(f"Cannot clear {cache_folder()}: {error.strerror}.") from None
    return sum(entry.bytes for entry in held)
