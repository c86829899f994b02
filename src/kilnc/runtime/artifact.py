"""The `.kiln` file. `docs/formats.md` specifies it."""

from __future__ import annotations

import json
import mmap
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import xxhash

from kilnc.errors import ArtifactError
from kilnc.runtime.files import replacing
from kilnc.runtime.manifest import Manifest

MAGIC = b"\x89KILN\r\n\x1a"  # A transfer that strips high bits or changes line ends breaks it.
FORMAT_VERSION = 1
_HEADER = struct.Struct("<8sQQQ")  # Magic, version, and the index's length and checksum.
_PAGE = 1 << 16  # The largest page size in use.
_CHUNK = 1 << 22


@dataclass(frozen=True)
class Artifact:
    manifest: Manifest
    sections: Sequence[memoryview]  # Of bytes.


def _aligned(position: int, length: int) -> int:
    unit = _PAGE if length >= _PAGE else 64
    return -(-position // unit) * unit


def write_artifact(artifact: Artifact, path: Path) -> None:
    sections = [
        {"bytes": len(section), "xxh3": xxhash.xxh3_64_hexdigest(section)}
        for section in artifact.sections
    ]
    index = json.dumps({"sections": sections, "manifest": artifact.manifest}).encode()
    header = _HEADER.pack(MAGIC, FORMAT_VERSION, len(index), xxhash.xxh3_64_intdigest(index))
    try:
        with replacing(path) as file:
            position = file.write(header + index)
            for section in artifact.sections:
                position += file.write(bytes(_aligned(position, len(section)) - position))
                position += file.write(section)
    except OSError as error:
        raise ArtifactError(f"Cannot write {path}: {error.strerror}.") from None


def read_artifact(path: Path) -> Artifact:
    """The sections are views on a mapping of the file."""
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size == 0:
                raise ArtifactError(f"{path} is empty.")
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise ArtifactError(f"Cannot read {path}: {error.strerror}.") from None

    def damaged(how: str) -> ArtifactError:
        return ArtifactError(f"{path} is {how}. Copy or compile it again.")

    if mapping[: len(MAGIC)] != MAGIC[: len(mapping)]:
        raise ArtifactError(f"{path} is not a .kiln file. For an ONNX model, use kilnc.compile.")
    if len(mapping) < _HEADER.size:
        raise damaged("truncated")
    _, version, length, checksum = _HEADER.unpack_from(mapping)
    if not 1 <= version <= FORMAT_VERSION:
        raise ArtifactError(
            f"{path} has format version {version}, and this kilnc reads up to {FORMAT_VERSION}. "
            "Upgrade kilnc, or compile the model again."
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
        raise damaged("damaged: it is longer than its manifest says")
    return Artifact(index["manifest"], sections)


def _checksum(mapping: mmap.mmap, start: int, end: int) -> str:
    """Pages are let go once summed, so weights that no call touches never count as resident."""
    digest = xxhash.xxh3_64()
    for first in range(start, end, _CHUNK):
        last = min(first + _CHUNK, end)
        digest.update(memoryview(mapping)[first:last])
        if first % mmap.PAGESIZE == 0:
            mapping.madvise(mmap.MADV_DONTNEED, first, last - first)
    return digest.hexdigest()
