"""Warm starts: whole models in the disk cache. A hit imports neither `onnx` nor the compiler.

An entry has two files. The first is keyed by the ONNX file's content, the options, the tuning
records, the CPU and the compiler, and names the files of external weights, which only parsing can
tell. The second is a `.kiln` file, keyed by all that and by those files' content.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import xxhash

from kilnc.base.dtypes import Array
from kilnc.base.errors import InputError, KilnError, KilnWarning
from kilnc.base.hub import local_path
from kilnc.base.target import find_targets, host_features, host_processor
from kilnc.compiler import cache
from kilnc.runtime.models.loading import read_model
from kilnc.runtime.models.model import Feeds, Model
from kilnc.runtime.native.thread_pool import planned_threads

_SECTION = "models"
# Bad arguments are for the compiler to explain.
_NOT_CACHEABLE = AttributeError, KilnError, OSError, TypeError, ValueError
_DEFAULT_OPTIONS: dict[str, Any] = {"target": "host", "precision": "f32"} | dict.fromkeys(
    (
        "shapes",
        "threads",
        "backends",
        "estimator",
        "records",
        "feeds",
        "values",
        "at",
        "padding",
        "state",
        "last_position",
    )
)


class Facts(TypedDict):
    """What a `.kiln` file does not say about the compile that made it."""

    external_files: list[str]
    may_recompile: bool  # For an optional input, or for shapes that are not as declared.
    warning: str


@dataclass(frozen=True)
class CacheEntry:
    model: Any  # As `compile` takes it, with a path made absolute.
    path: Path | None
    options: Mapping[str, Any]
    key: str

    @staticmethod
    def of(model: Any, options: Mapping[str, Any]) -> CacheEntry | None:
        """None if the result depends on more than a key can hold: on measurements, or on a GPU."""
        options = _DEFAULT_OPTIONS | dict(options)
        is_plain = options["backends"] in (None, ["native"], ("native",), "native")
        if os.environ.get("KILNC_CACHE_MODELS") == "0" or options["estimator"] or not is_plain:
            return None
        if isinstance(model, str | os.PathLike):
            model = local_path(os.fspath(model)).absolute()
        path = model if isinstance(model, Path) else getattr(model, "path", None)
        with contextlib.suppress(*_NOT_CACHEABLE):
            if not any(target.gpu for target in find_targets(options["target"])):
                return CacheEntry(model, path, options, _key(model, options))
        return None

    def load(self, compile_again: Callable[[Any], Model]) -> Model | None:
        """A damaged entry counts as a missing one."""
        if (found := cache.fetch(self.key, _SECTION)) is None:
            return None
        facts: Facts = found[0]
        try:
            full_key = self.full_key(facts["external_files"])
            model = read_model(cache.path_of(full_key, _SECTION), self.options["threads"])
        except _NOT_CACHEABLE:
            return None
        cache.mark_used(full_key, _SECTION)
        if facts["may_recompile"]:
            model._recompiler = _DeferredCompile(self, facts, full_key, compile_again)
        if facts["warning"]:
            warnings.warn(facts["warning"], KilnWarning, stacklevel=3)
        return model

    def full_key(self, external_files: list[str]) -> str:
        paths = (self.path.parent / name for name in external_files) if self.path else ()
        return cache.key_of(self.key, *map(_file_digest, paths))

    def is_current(self, facts: Facts, full_key: str) -> bool:
        """Whether the files are still as they were when `full_key` was taken."""
        with contextlib.suppress(*_NOT_CACHEABLE):
            is_same = _key(self.model, self.options) == self.key
            return is_same and self.full_key(facts["external_files"]) == full_key
        return False

    def store(self, model: Model, facts: Facts, full_key: str) -> None:
        sections = (part for native in model.natives for part in native.artifact.sections)
        if sum(map(len, sections)) > cache.size_limit() // 2:
            return
        with contextlib.suppress(*_NOT_CACHEABLE):
            if self.is_current(facts, full_key):
                path = cache.path_of(full_key, _SECTION)
                path.parent.mkdir(parents=True, exist_ok=True)
                model._write(path, durable=False)
                cache.store(self.key, facts, b"", _SECTION)
                cache.keep_within_limit(full_key, path.stat().st_size)


@dataclass
class _DeferredCompile:
    """Serves the calls that the cached model cannot, by compiling as if there were no cache."""

    entry: CacheEntry
    facts: Facts
    full_key: str
    compile_again: Callable[[Any], Model]
    widest: Model | None = None

    @cached_property
    def _uncached(self) -> Model:
        if self.entry.path and not self.entry.is_current(self.facts, self.full_key):
            raise InputError(
                f"This call needs another compile of {self.entry.path}, but that file or the "
                "tuning records have changed or are gone. Compile the model again."
            )
        return self.compile_again(self.entry.model)

    def compiled(self) -> list[Model]:
        return [self._uncached] if "_uncached" in vars(self) else []

    def run(self, feeds: Feeds, out: Feeds | None = None) -> dict[str, Array]:
        results = self._uncached.run(feeds, out)
        self.widest = self._uncached
        return results


def _key(model: Any, options: Mapping[str, Any]) -> str:
    threads, records = planned_threads(options["threads"]), options["records"]
    records = cache.default_records() if records is None else Path(records).expanduser()
    tuned = _file_digest(records) if options["records"] or records.exists() else None
    machine = host_processor(), sorted(host_features()), find_targets(options["target"], threads)
    given = {name: x for name, x in options.items() if name not in ("threads", "records")}
    given["feeds"] = {name: tuple(x.shape) for name, x in dict(options["feeds"] or {}).items()}
    return cache.key_of(_digest(model), content_key(given), tuned, machine)


def content_key(value: Any) -> str:
    """Of JSON's types, arrays, and the files at any `Path`s."""
    return json.dumps(value, default=_described)


def _described(value: Any) -> Any:
    if isinstance(value, Path):
        return _file_digest(value)
    if isinstance(value, Mapping):
        return dict(value)
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.hasobject:
        raise TypeError(value)
    return str(value.dtype), value.shape, xxhash.xxh3_128_hexdigest(value.tobytes())


def _digest(model: Any) -> str:
    if isinstance(model, Path):
        return _file_digest(model)
    proto = getattr(model, "proto", model)
    content = proto.SerializeToString() if hasattr(proto, "SerializeToString") else model
    return xxhash.xxh3_128_hexdigest(content)


def _file_digest(path: Path) -> str:
    """Of the content, since a file can change and keep its size and time."""
    if not path.is_file():  # A pipe can be read only once.
        raise FileNotFoundError(path)
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
