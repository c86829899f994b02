"""A handle's state, as LLVM IR. It mirrors `Stream`.

State that is fed back has a block of memory, which changes places with the output's after a call.
A cache has a buffer and a capacity. The handle also has the value of each of their dimensions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from kilnc.api.c_export.calls import Evaluator, runtime_function, size_evaluator
from kilnc.api.c_export.interface import Interface, Status
from kilnc.base import dtypes
from kilnc.compiler.codegen.builder import Builder, Value
from kilnc.runtime import TensorSpec, abi
from kilnc.runtime.artifacts.manifest import (
    CACHE_PANEL,
    CACHE_SLACK,
    CAPACITY,
    CacheEntry,
)
from kilnc.runtime.models.streams import first_shape

Failure = Callable[[Value, Status, str], None]  # Returns that status if the value is true.
_NO_MEMORY = "There is no memory for the state."


class StateEmitter:
    """Its words of the handle begin at `first`."""

    def __init__(self, interface: Interface, first: int) -> None:
        manifest, self._given = interface.manifest, interface.sizes
        inputs, outputs, state = manifest["inputs"], manifest["outputs"], manifest.get("state", {})
        numbers = {entry["name"]: at for at, entry in enumerate(outputs)}
        self._fed_back = {
            at: numbers[state[x["name"]]] for at, x in enumerate(inputs) if x["name"] in state
        }
        self._inputs, self._caches = inputs, manifest.get("caches", [])
        self._first_cache = len(inputs) + len(outputs)
        pairs = [(inputs[past], outputs[present]) for past, present in self._fed_back.items()]
        pairs += [(cache["input"], cache["output"]) for cache in self._caches]
        shapes = (x["shape"] for x in interface.inputs.values())
        batch = next((shape[0] for shape in shapes if len(shape) > 1), 1)
        # For each dimension of the state: its first value, and its value after a call.
        self._sizes: dict[str, tuple[Any, Any]] = {}
        for past, present in pairs:
            specs = map(TensorSpec.from_entry, (past, present))
            starts = first_shape(next(specs), next(specs), {x: x for x in self._given}, batch)
            for name, *values in zip(past["shape"], starts, present["shape"], strict=True):
                if isinstance(name, str):
                    self._sizes.setdefault(name, (values[0], values[1]))
        self._has_begun, self._capacity, self._values = first, first + 1, first + 2
        self._blocks = self._values + len(self._sizes)
        self._buffers = self._blocks + 2 * len(self._fed_back)
        self.end = self._buffers + 2 * len(self._caches)

    def reset(self, builder: Builder, handle: Value) -> None:
        for word in range(self._blocks, self.end, 2):
            builder.call(
                runtime_function(builder, abi.Runtime.RELEASE), "void", [handle.word(word)]
            )
        for word in self._has_begun, self._capacity:
            builder.store(0, handle.word(word))

    def begin(
        self, builder: Builder, handle: Value, given: Evaluator, tensors: int, fail_if: Failure
    ) -> Evaluator:
        """Binds the state's tensors, and returns an evaluator that knows its dimensions too."""
        if not (self._fed_back or self._caches):
            return given
        is_first = builder.load(handle.word(self._has_begun)).equals(0)
        with builder.when(is_first):
            self.reset(builder, handle)  # A first call that failed may have had another batch.
        values = {name: given(name) for name in self._given}
        for word, (name, (start, _)) in enumerate(self._sizes.items(), self._values):
            held = builder.select(is_first, given(start), builder.load(handle.word(word)))
            message = f"The state has another {name}. For another batch, reset the handle."
            fail_if(~values.setdefault(name, held).equals(held), Status.BAD_SIZES, message)
        value_of = _evaluator_of(builder, values)
        for word, at in zip(range(self._blocks, self._buffers, 2), self._fed_back, strict=True):
            with builder.when(is_first):
                size = value_of(_bytes(self._inputs[at]["dtype"], self._inputs[at]["shape"]))
                reserve = runtime_function(builder, abi.Runtime.RESERVE)
                data = builder.call(reserve, "ptr", [handle.word(word), size])
                fail_if(data.equals(0), Status.NO_MEMORY, _NO_MEMORY)
                builder.call("@memset", "ptr", [data, builder.i32(0), size])
            builder.store(builder.load(handle.word(word)), handle.word(tensors + at))
        old = needed = builder.load(handle.word(self._capacity))
        for length in {
            repr(x := c["output"]["shape"][c["axis"]]): x for c in self._caches
        }.values():
            needed = needed.intrinsic("smax", (value_of(length) + CACHE_SLACK) // CACHE_PANEL + 1)
        panels = builder.select(needed > old, needed * 2, old)
        builder.store(panels, handle.word(self._capacity))
        for number, cache in enumerate(self._caches):
            buffer = handle.word(self._buffers + 2 * number)
            _grow(builder, buffer, cache, panels, value_of, fail_if)
            builder.store(builder.load(buffer), handle.word(tensors + self._first_cache + number))
        return _evaluator_of(builder, values | {CAPACITY: panels})

    def commit(
        self, builder: Builder, handle: Value, value_of: Evaluator, block_of: Callable[[int], int]
    ) -> None:
        """After a call that succeeded. `block_of` gives the word of each output's block."""
        for word, (_, after) in enumerate(self._sizes.values(), self._values):
            builder.store(value_of(after), handle.word(word))
        for word, output in zip(
            range(self._blocks, self._buffers, 2), self._fed_back.values(), strict=True
        ):
            for ours, theirs in (
                (handle.word(word + x), handle.word(block_of(output) + x)) for x in (0, 1)
            ):
                old = builder.load(ours)
                builder.store(builder.load(theirs), ours)
                builder.store(old, theirs)
        builder.store(1, handle.word(self._has_begun))


def _evaluator_of(builder: Builder, values: dict[str, Value]) -> Evaluator:
    array = builder.alloca("i64", count=len(values) + 1)
    for at, value in enumerate(values.values()):
        builder.store(value, array.word(at))
    return size_evaluator(builder, array, list(values))


def _bytes(dtype: str, shape: Sequence[Any]) -> Any:
    return ["*", dtypes.as_dtype(dtype).bytes, *shape]


def _grow(
    builder: Builder,
    buffer: Value,
    cache: CacheEntry,
    panels: Value,
    value_of: Evaluator,
    fail_if: Failure,
) -> None:
    """`buffer` points to an address and a capacity."""
    shape, axis = cache["output"]["shape"], cache["axis"]
    rows = value_of(["*", 1, *shape[:axis]])
    size = value_of(_bytes(cache["dtype"], [CACHE_PANEL, *shape[axis + 1 :]]))
    with builder.when((capacity := builder.load(buffer.word(1))) < panels):
        old, new = (
            builder.load(buffer, "ptr"),
            builder.call("@calloc", "ptr", [rows + 1, panels * size + 1]),
        )
        fail_if(new.equals(0), Status.NO_MEMORY, _NO_MEMORY)
        with builder.when(capacity > 0), builder.loop(0, rows) as row:
            ends = (
                builder.gep(x, "i8", row * n * size) for x, n in ((new, panels), (old, capacity))
            )
            builder.call("@memcpy", "ptr", [*ends, capacity * size])
        builder.call("@free", "void", [old])
        builder.store(new, buffer)
        builder.store(panels, buffer.word(1))
