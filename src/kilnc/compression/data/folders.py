"""Folders of images or sounds. A file's label is the name of its subfolder."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from kilnc.base.dtypes import Array
from kilnc.base.errors import InputError, KilnWarning, brief
from kilnc.compression.data.dataset import Dataset, Item, Kind, require

_IMAGES = "avif bmp gif jfif jpeg jpg pbm pgm png ppm tif tiff webp"
_SOUNDS = "aif aiff au flac mp3 oga ogg opus wav"
_KINDS: dict[str, Kind] = {
    **{f".{suffix}": "image" for suffix in _IMAGES.split()},
    **{f".{suffix}": "sound" for suffix in _SOUNDS.split()},
}


class Sound(NamedTuple):
    samples: Array  # One channel of float32, from -1 to 1.
    rate: int


class UnreadableFile(InputError):
    """A folder's other files are still of use."""


def open_folder(root: Path) -> Dataset:
    """The folder is of the kind that most of its files are."""
    kinds = {path: _KINDS.get(path.suffix.lower()) for path in _files(root)}
    if not (counts := Counter(filter(None, kinds.values()))):
        found = f", only files such as {next(iter(kinds))}" if kinds else ""
        raise InputError(f"{root} has no images or sounds of a known format{found}.")
    ((kind, _),) = counts.most_common(1)
    if strays := [path for path in kinds if kinds[path] != kind]:
        named = f"{strays[0]}" + (f" and {len(strays) - 1} more files" if strays[1:] else "")
        warnings.warn(f"Ignoring {named}: no known {kind} format.", KilnWarning, stacklevel=2)
    read = _read_image if kind == "image" else _read_sound
    items = [
        Item(str(path), partial(read, path), path.parent.name * (path.parent != root))
        for path in kinds
        if kinds[path] == kind
    ]
    return Dataset(kind, items.__iter__)


def _files(root: Path) -> Iterator[Path]:
    """In a fixed order, through links, and without the hidden files that desktops leave."""

    def fail(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.")

    seen = set()
    for folder, folders, files in os.walk(root, onerror=fail, followlinks=True):
        is_new = (real := os.path.realpath(folder)) not in seen
        seen.add(real)
        folders[:] = sorted(name for name in folders if is_new and not name.startswith("."))
        yield from (Path(folder, x) for x in sorted(files) if is_new and not x.startswith("."))


def _read_image(path: Path) -> Any:
    """Upright and in RGB, as a viewer shows it: what is transparent is white."""
    images, operations = require("PIL.Image"), require("PIL.ImageOps")
    try:
        with images.open(path) as file:
            image = operations.exif_transpose(file)
        if image.mode.startswith("I"):  # Converting would clip 16 bits to 8, not scale them.
            image = image.convert("I").point(lambda value: value / 257).convert("L")
        if image.has_transparency_data:
            white = images.new("RGBA", image.size, "white")
            image = images.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, images.DecompressionBombError) as error:
        raise UnreadableFile(f"Cannot read {path}: {brief(error)}") from None


def _read_sound(path: Path) -> Sound:
    sounds = require("soundfile")
    try:
        channels, rate = sounds.read(path, dtype="float32", always_2d=True)
    except (OSError, sounds.SoundFileError) as error:
        raise UnreadableFile(f"Cannot read {path}: {brief(error)}") from None
    if not len(channels):
        raise UnreadableFile(f"Cannot read {path}: it is empty.")
    return Sound(channels.mean(1), rate)
