"""`Stream`: a model's calls in sequence, with its state kept between them."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np

from kilnc.base.dtypes import Array
from kilnc.base.errors import InputError
from kilnc.runtime.arguments.dimensions import Shape
from kilnc.runtime.arguments.inputs import TensorSpec, as_array, check_names, quoted

Feeds = Mapping[str, Any]  # Arrays by name.
_LENGTH_NAMES = re.compile("past|seq|len|cache|time", re.IGNORECASE)


class Stateful(Protocol):
    """What a stream needs of a model."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    state: Mapping[str, str]

    def run(self, feeds: Feeds) -> dict[str, Array]: ...


class Stream:
    """From `Model.stream`. It serves one call at a time, and a failed call changes nothing."""

    def __init__(self, model: Stateful) -> None:
        self.model = model
        outputs = {spec.name: spec for spec in model.outputs}
        self._pairs = {
            x: outputs[model.state[x.name]] for x in model.inputs if x.name in model.state
        }
        self.inputs = tuple(spec for spec in model.inputs if spec not in self._pairs)
        self.outputs = tuple(spec for spec in model.outputs if spec not in self._pairs.values())
        self._held: dict[str, Array] = {}  # Empty until the first call shows the batch.
        self._lock = threading.Lock()

    def run(self, feeds: Feeds) -> dict[str, Array]:
        """Takes and gives everything but the state."""
        if isinstance(feeds, Mapping) and not self.model.state.keys().isdisjoint(feeds):
            fed = quoted(name for name in feeds if name in self.model.state)
            raise InputError(f"The stream keeps {fed} itself. Leave it out, or pass it to reset().")
        with self._lock:
            results = self._advance(feeds)
        return {spec.name: results[spec.name] for spec in self.outputs}

    def reset(self, state: Feeds | None = None) -> None:
        """Starts again: empty or zero, or from a copy of `state`, which has each state input."""
        if state is not None:
            check_names(state, list(self._pairs))
        given = {x.name: as_array(state[x.name], x) for x in self._pairs} if state else {}
        with self._lock:
            self._load(given)

    @property
    def state(self) -> dict[str, Array]:
        """A copy, by input name. It is empty before the first call."""
        with self._lock:
            return self._copy()

    def truncate(self, length: int) -> None:
        """Forgets all but the first `length` entries of each KV cache."""
        axes = {past.name: growing_axis(past, present) for past, present in self._pairs.items()}
        if fixed := [name for name, axis in axes.items() if axis is None]:
            raise InputError(f"The state {fixed[0]!r} does not grow, so it cannot be cut back.")
        if not isinstance(length, int | np.integer) or length < 0:
            raise InputError(f"A length must be a whole number, 0 or more, not {length!r}.")
        with self._lock:
            self._truncate(int(length), {name: axis or 0 for name, axis in axes.items()})

    def _advance(self, feeds: Feeds) -> dict[str, Array]:
        held = self._held or self._zeros(feeds, self._pairs)
        results = self.model.run({**feeds, **held})
        self._held = {name: results[output] for name, output in self.model.state.items()}
        return results

    def _load(self, state: Mapping[str, Array]) -> None:
        self._held = {name: array.copy() for name, array in state.items()}

    def _copy(self) -> dict[str, Array]:
        return {name: array.copy() for name, array in self._held.items()}

    def _truncate(self, length: int, axes: Mapping[str, int]) -> None:
        self._held = {name: x[along(axes[name], 0, length)] for name, x in self._held.items()}

    def _zeros(self, feeds: Feeds, specs: Iterable[TensorSpec]) -> dict[str, Array]:
        check_names(feeds, self.inputs, feeds if isinstance(feeds, Mapping) else ())
        shapes = [np.shape(feeds[spec.name]) for spec in self.inputs]
        pairs = (zip(x.shape, y, strict=False) for x, y in zip(self.inputs, shapes, strict=True))
        sizes: dict[Any, int] = {name: size for own in pairs for name, size in own}
        batch = next((shape[0] for shape in shapes if len(shape) > 1), 1)
        return {
            x.name: np.zeros(first_shape(x, self._pairs[x], sizes, batch), x.dtype) for x in specs
        }


def along(axis: int, start: int, stop: int | None) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(start, stop))


def growing_axis(past: TensorSpec, present: TensorSpec) -> int | None:
    """By its size in the output, or else by its name: another backend's output has only names."""
    for axis, (old, new) in enumerate(zip(past.shape, present.shape, strict=False)):
        if isinstance(old, str) and isinstance(new, str) and old != new:
            is_named = _LENGTH_NAMES.search(old) and not old.startswith(
                re.sub(r"\W", "_", past.name)
            )
            words = re.findall(r"\w+", new)
            if (old in words and "broadcast" not in words) or is_named:
                return axis
    return None


def first_shape(
    past: TensorSpec, present: TensorSpec, sizes: Mapping[Any, Any], batch: Any
) -> Shape:
    """Before the first call. `sizes` has the dimensions of the other inputs."""
    growing, after = growing_axis(past, present), (*present.shape, *[None] * len(past.shape))

    def extent(axis: int, old: int | str, new: int | str | None) -> Any:
        known = (
            x if isinstance(x, int) else sizes[x]
            for x in (old, new)
            if isinstance(x, int) or x in sizes
        )
        return 0 if axis == growing else next(known, batch)

    return tuple(map(extent, range(len(past.shape)), past.shape, after))
