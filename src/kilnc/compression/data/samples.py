"""Data as a stream of batches that can be read many times, with one batch in memory at a time."""

from __future__ import annotations

import math
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import xxhash

from kilnc.base.dtypes import Array
from kilnc.base.errors import KilnError
from kilnc.base.progress import Progress

Arrays: TypeAlias = dict[str, Array]

LABELS = "labels"


def random_subset(count: int, limit: int) -> set[int]:
    """Seeded. A stride would see only one kind of sample in data that alternates between two."""
    return set(np.random.default_rng(0).choice(count, min(limit, count), replace=False).tolist())


@dataclass(frozen=True)
class Batch:
    feeds: Arrays
    labels: Array | None
    size: int  # In samples.
    names: Sequence[str] = ()  # Of the samples, for messages.

    @property
    def place(self) -> str:
        return " to ".join(dict.fromkeys([*self.names[:1], *self.names[-1:]])) or "the data"


@dataclass(frozen=True)
class Samples:
    read: Callable[[], Iterator[Batch]]
    batches: int
    shapes: dict[str, tuple[int, ...]]  # Of the inputs whose shape never changes.

    def __iter__(self) -> Iterator[Batch]:
        return self.read()

    def __len__(self) -> int:
        return self.batches

    def at_most(self, batches: int, samples: int | None = None) -> Samples:
        """A random subset of the batches, and of fewer if those would hold more than `samples`."""
        if samples is not None:
            batches = min(batches, math.ceil(samples * self.batches / max(self.count, 1)))
        return self._only(random_subset(self.batches, batches))

    def halves(self) -> tuple[Samples, Samples]:
        """The second half has a random one of every two batches."""
        picks = np.random.default_rng(0).integers(2, size=self.batches // 2)
        second = {2 * pair + int(pick) for pair, pick in enumerate(picks)}
        return self._only(set(range(self.batches)) - second), self._only(second)

    def _only(self, numbers: Collection[int]) -> Samples:
        def read() -> Iterator[Batch]:
            return (batch for number, batch in enumerate(self) if number in numbers)

        return Samples(read, len(numbers), self.shapes)

    def with_progress(self, progress: Progress, activity: str) -> Iterator[Batch]:
        for done, batch in enumerate(self):
            progress(activity, done, self.batches)
            yield batch

    @property
    def first(self) -> Batch:
        return next(self.read())

    @property
    def count(self) -> int:
        return sum(batch.size for batch in self)

    def digest(self) -> str:
        digest = xxhash.xxh3_128()
        for array in (array for batch in self for array in batch.feeds.values()):
            digest.update(repr(array.shape).encode() + array.tobytes())
        return digest.hexdigest()


class Spool:
    """A sequence of dictionaries of arrays, spilled to a temporary file."""

    def __init__(self, items: Iterable[Arrays]) -> None:
        self._items: list[tuple[int, tuple[str, ...]]] = []  # Each item's offset and keys.
        try:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            names: tuple[str, ...] = ()
            for arrays in items:
                names = names if names == tuple(arrays) else tuple(arrays)  # Saves memory.
                self._items.append((self._file.tell(), names))
                for array in arrays.values():
                    np.lib.format.write_array(self._file, array, allow_pickle=False)
        except OSError as error:
            raise KilnError(
                f"Cannot spool data to {tempfile.gettempdir()}: {error.strerror or error}. "
                "Set TMPDIR to a folder with free space."
            ) from None

    def __getitem__(self, number: int) -> Arrays:
        position, names = self._items[number]
        self._file.seek(position)
        return {name: np.lib.format.read_array(self._file) for name in names}

    def __iter__(self) -> Iterator[Arrays]:
        return map(self.__getitem__, range(len(self._items)))
