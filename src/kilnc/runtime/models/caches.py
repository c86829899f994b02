"""Models whose KV caches grow in place, in buffers that a stream owns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from kilnc.base import dims, dtypes
from kilnc.base.dtypes import Array
from kilnc.base.errors import InputError
from kilnc.runtime.abi import address_of
from kilnc.runtime.arguments.dimensions import Shape, bind_dimensions
from kilnc.runtime.arguments.inputs import TensorSpec, as_array, check_feeds, no_memory
from kilnc.runtime.arguments.outputs import OutputBuffers
from kilnc.runtime.artifacts.container import Artifact
from kilnc.runtime.artifacts.manifest import (
    CACHE_PANEL,
    CACHE_SLACK,
    CAPACITY,
    CacheEntry,
    Manifest,
)
from kilnc.runtime.models.model import Feeds, NativeModel
from kilnc.runtime.models.streams import Stream, along
from kilnc.runtime.native.memory import zero_pages

Result = TypeVar("Result")


class _Cache:
    """One cache's types and layout."""

    def __init__(self, entry: CacheEntry) -> None:
        self.past, self.present = map(TensorSpec.from_entry, (entry["input"], entry["output"]))
        self.axis, self.in_panels = entry["axis"], entry["in_panels"]
        self.dtype = dtypes.as_dtype(entry["dtype"]).numpy
        self.kind = self.past.shape, tuple(map(dims.decode, entry["output"]["shape"]))

    def allocate(self, shape: Shape, panels: int) -> Array:
        """The buffer, as `[..., panel, entry, ...]` in whichever order it is stored."""
        before, after = shape[: self.axis], shape[self.axis + 1 :]
        inner = (*after, CACHE_PANEL) if self.in_panels else (CACHE_PANEL, *after)
        try:
            stored = zero_pages((*before, panels, *inner), self.dtype)
        except (MemoryError, OSError, OverflowError):
            raise no_memory(f"the state {self.past.name!r}", shape) from None
        return np.moveaxis(stored, -1, self.axis + 1) if self.in_panels else stored

    def entries(self, start: int, stop: int) -> tuple[slice | Array, ...]:
        """An index into the buffer."""
        return (*[slice(None)] * self.axis, *np.divmod(np.arange(start, stop), CACHE_PANEL))


@dataclass
class _Buffers:
    """Beyond a cache's length, its buffer is zero."""

    caches: list[_Cache]
    shapes: dict[object, Shape]  # Of each kind of cache. A model's layers are mostly all alike.
    panels: int = 0
    arrays: list[Array] = field(default_factory=list)
    addresses: list[Any] = field(default_factory=list)

    def reserve(self, shapes: Mapping[object, Shape], length: int) -> None:
        """The capacity doubles, so that copying takes a constant time per token on average."""
        if (needed := -(-(length + CACHE_SLACK) // CACHE_PANEL)) <= self.panels:
            return
        panels = 2 * needed
        grown = [cache.allocate(shapes[cache.kind], panels) for cache in self.caches]
        for cache, array in zip(self.caches, grown if self.arrays else (), strict=False):
            used = along(cache.axis, 0, -(-self.shapes[cache.kind][cache.axis] // CACHE_PANEL))
            array[used] = self.arrays.pop(0)[used]
        self.panels, self.arrays, self.addresses = panels, grown, list(map(address_of, grown))

    def clear_up_to(self, shapes: Mapping[object, Shape]) -> None:
        for cache, array in zip(self.caches, self.arrays, strict=False):
            array[cache.entries(*(x[cache.kind][cache.axis] for x in (self.shapes, shapes)))] = 0


class CachingModel(NativeModel):
    """Its driver takes no state that grows. `run` copies such state into buffers, and back."""

    def __init__(self, artifact: Artifact[Manifest], threads: int | None = None) -> None:
        super().__init__(artifact, threads)
        self._caches = list(map(_Cache, artifact.manifest["caches"]))
        self._kinds = list({cache.kind: cache for cache in self._caches}.values())
        self.inputs += tuple(cache.past for cache in self._caches)
        self.outputs += tuple(cache.present for cache in self._caches)

    def stream(self) -> Stream:
        return _CachingStream(self)

    def run(self, feeds: Feeds, out: Feeds | None = None) -> dict[str, Array]:
        wanted = None if out is None else OutputBuffers(out, self.outputs)
        buffers, rest = self._split(feeds)
        results = self._step(rest, buffers, self._call)
        results |= {x.present.name: y for x, y in self._read(buffers).items()}
        return wanted.deliver(results) if wanted else results

    def time_steps(self, feeds: Feeds) -> tuple[list[float], dict[str, int]]:
        buffers, rest = self._split(feeds)
        return self._step(rest, buffers, self._timed_call)

    def _split(self, feeds: Feeds) -> tuple[_Buffers, Feeds]:
        check_feeds(feeds, self.inputs, self.artifact.manifest["folded_inputs"], self.pinned)
        rest = dict(feeds)
        return self._filled(
            {x: as_array(rest.pop(x.past.name), x.past) for x in self._caches}
        ), rest

    def _filled(self, given: Mapping[_Cache, Array]) -> _Buffers:
        bind_dimensions([x.past for x in given], [array.shape for array in given.values()])
        buffers = _Buffers(self._caches, {x.kind: array.shape for x, array in given.items()})
        if length := max(array.shape[x.axis] for x, array in given.items()):
            buffers.reserve(buffers.shapes, length)
        for (cache, array), stored in zip(given.items(), buffers.arrays, strict=False):
            stored[cache.entries(0, array.shape[cache.axis])] = array
        return buffers

    def _read(self, buffers: _Buffers) -> dict[_Cache, Array]:
        copies = {x: np.empty(buffers.shapes[x.kind], x.present.dtype) for x in self._caches}
        for (cache, copy), stored in zip(copies.items(), buffers.arrays, strict=False):
            copy[...] = stored[cache.entries(0, copy.shape[cache.axis])]
        return copies

    def _step(self, feeds: Feeds, buffers: _Buffers, call: Callable[..., Result]) -> Result:
        arrays = self._arrays(feeds)
        specs = [*self._fed, *(cache.past for cache in self._kinds)]
        shapes = [*(x.shape for x in arrays), *(buffers.shapes[x.kind] for x in self._kinds)]
        sizes = bind_dimensions(specs, shapes, self._scalars_or_vectors)
        grown: dict[object, Shape] = {
            x.kind: tuple(dims.evaluate(size, sizes) for size in x.kind[1]) for x in self._kinds
        }
        for cache in self._kinds if buffers.arrays else ():
            _check_growth(cache, buffers.shapes[cache.kind], grown[cache.kind])
        is_empty = not buffers.arrays
        buffers.reserve(grown, max(grown[x.kind][x.axis] for x in self._kinds))
        signature = self._signature_of(sizes | {CAPACITY: buffers.panels})
        workspace = self._workspaces.take(self._new_workspace)
        workspace.tensors[len(self._fed) + len(self._returned) :] = buffers.addresses
        try:
            result = call(arrays, workspace, signature=signature)
        except BaseException:
            buffers.clear_up_to(grown)
            if is_empty:
                buffers.panels, buffers.arrays = 0, []
            raise
        finally:
            self._workspaces.give_back(workspace)
        buffers.shapes = grown
        return result


def _check_growth(cache: _Cache, old: Shape, new: Shape) -> None:
    if any(a != b for axis, (a, b) in enumerate(zip(old, new, strict=True)) if axis != cache.axis):
        raise InputError(
            f"The state {cache.past.name!r} has shape {old}, and cannot grow to {new}. "
            "For another batch, reset the stream."
        )


class _CachingStream(Stream):
    model: CachingModel

    def __init__(self, model: CachingModel) -> None:
        super().__init__(model)
        self._buffers: _Buffers | None = None
        self._fed_back = {x.name: y.name for x, y in self._pairs.items() if x in model._fed}

    def _advance(self, feeds: Feeds) -> dict[str, Array]:
        model, buffers, held = self.model, self._buffers, self._held
        if buffers is None:
            buffers, held = self._divided(self._zeros(feeds, self._pairs))
        results = model._step({**feeds, **held} if held else feeds, buffers, model._call)
        self._buffers, self._held = buffers, {x: results[y] for x, y in self._fed_back.items()}
        return results

    def _divided(self, state: Mapping[str, Array]) -> tuple[_Buffers, dict[str, Array]]:
        buffers = self.model._filled({x: state[x.past.name] for x in self.model._caches})
        return buffers, {name: state[name].copy() for name in self._fed_back}

    def _load(self, state: Mapping[str, Array]) -> None:
        self._buffers, self._held = self._divided(state) if state else (None, {})

    def _copy(self) -> dict[str, Array]:
        caches = self.model._read(self._buffers) if self._buffers else {}
        return super()._copy() | {cache.past.name: array for cache, array in caches.items()}

    def _truncate(self, length: int, axes: Mapping[str, int]) -> None:
        super()._truncate(length, axes)
        if buffers := self._buffers:
            old, buffers.shapes = buffers.shapes, dict(buffers.shapes)
            for cache in self.model._kinds:
                shape = list(old[cache.kind])
                shape[cache.axis] = min(shape[cache.axis], length)
                buffers.shapes[cache.kind] = tuple(shape)
            buffers.clear_up_to(old)
