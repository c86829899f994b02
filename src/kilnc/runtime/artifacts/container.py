"""The file that holds a model or an operator library. `docs/formats.md` specifies it."""

from __future__ import annotations

import json
import mmap
import os
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import xxhash

from kilnc.base.errors import ArtifactError
from kilnc.base.files import replacing
from kilnc.base.system import host
from kilnc.runtime.artifacts.manifest import LibraryManifest, Manifest

_HEADER = struct.Struct("<8sQQQ")  # Magic, version, and the index's length and checksum.
_PAGE = 1 << 16  # The largest page size in use.
_CHECKSUM_CHUNK = 1 << 22

Contents = TypeVar("Contents", Manifest, LibraryManifest)


@dataclass(frozen=True)
class Format(Generic[Contents]):
    magic: bytes  # Detects a transfer that strips high bits or changes line endings.
    version: int
    noun: str
    loader: str
    hint: str = ""  # For a file of no known format.


MODEL: Format[Manifest] = Format(
    b"\x89KILN\r\n\x1a", 5, "a .kiln file", "load", " For an ONNX model, use kilnc.compile."
)
LIBRARY: Format[LibraryManifest] = Format(
    b"\x89KOPS\r\n\x1a", 1, "an operator library", "load_library"
)


@dataclass(frozen=True)
class Artifact(Generic[Contents]):
    manifest: Contents
    sections: Sequence[memoryview]  # Of bytes.
    loops: Sequence[Callable[[], str]] = ()  # Print each kernel's loop nest. Not stored.


def as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArtifactError(f"Expected the path of a file, not {type(path).__name__}.")
    return Path(path)


def _aligned(position: int, length: int) -> int:
    unit = _PAGE if length >= _PAGE else 64
    return -(-position // unit) * unit


def write_artifact(
    artifact: Artifact[Contents], path: Path, kind: Format[Contents], durable: bool = True
) -> None:
    sections = [
        {"bytes": len(section), "xxh3": xxhash.xxh3_64_hexdigest(section)}
        for section in artifact.sections
    ]
    index = json.dumps({"sections": sections, "manifest": artifact.manifest}).encode()
    header = _HEADER.pack(kind.magic, kind.version, len(index), xxhash.xxh3_64_intdigest(index))
    try:
        with replacing(path, durable) as file:
            position = file.write(header + index)
            for section in artifact.sections:
                position += file.write(bytes(_aligned(position, len(section)) - position))
                position += file.write(section)
    except OSError as error:
        raise ArtifactError(f"Cannot write {path}: {error.strerror}.") from None


def read_artifact(path: Path, kind: Format[Contents]) -> Artifact[Contents]:
    """Verifies every checksum. The sections are views of the mapped file."""
    try:
        mapping = host.map_file(path)
    except OSError as error:
        raise ArtifactError(f"Cannot read {path}: {error.strerror}.") from None

    def damaged(how: str) -> ArtifactError:
        return ArtifactError(f"{path} is {how}. Copy it again, or recompile it.")

    if mapping is None:
        raise damaged("empty")
    if not kind.magic.startswith(magic := mapping[: len(kind.magic)]):
        for other in (MODEL, LIBRARY):
            if magic == other.magic:
                raise ArtifactError(f"{path} is {other.noun}. Open it with kilnc.{other.loader}.")
        raise ArtifactError(f"{path} is not {kind.noun}.{kind.hint}")
    if len(mapping) < _HEADER.size:
        raise damaged("truncated")
    _, version, length, checksum = _HEADER.unpack_from(mapping)
    if not 1 <= version <= kind.version:
        raise ArtifactError(
            f"{path} has format version {version}, but this kilnc reads versions 1 to "
            f"{kind.version}. Upgrade kilnc, or recompile the file with this release."
        )
    position = _HEADER.size + length
    if position > len(mapping):
        raise damaged("truncated")
    if _checksum(mapping, _HEADER.size, position) != f"{checksum:016x}":
        raise damaged("damaged: its manifest does not match its checksum")
    index = json.loads(mapping[_HEADER.size : position])
    sections = []
    for number, entry in enumerate(index["sections"]):
        start = _aligned(position, entry["bytes"])
        padding, position = mapping[position:start], start + entry["bytes"]
        if position > len(mapping):
            raise damaged("truncated")
        if padding.strip(b"\0") or _checksum(mapping, start, position) != entry["xxh3"]:
            raise damaged(f"damaged: section {number} does not match its checksum")
        sections.append(memoryview(mapping)[start:position])
    if position != len(mapping):
        raise damaged(f"damaged: {len(mapping) - position} bytes follow its last section")
    return Artifact(index["manifest"], sections)


def _checksum(mapping: mmap.mmap, start: int, end: int) -> str:
    """Evicts each page after hashing it, so weights that no call touches are never resident."""
    digest = xxhash.xxh3_64()
    for first in range(start, end, _CHECKSUM_CHUNK):
        last = min(first + _CHECKSUM_CHUNK, end)
        digest.update(memoryview(mapping)[first:last])
        host.evict(mapping, first, last)
    return digest.hexdigest()
