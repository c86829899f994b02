"""Vector loads and stores: broadcast, contiguous, shuffled or gathered, as the stride allows."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple, TypeGuard

from kilnc import te
from kilnc.base import dims
from kilnc.base.dims import Dim, Variable
from kilnc.base.dtypes import DType
from kilnc.compiler.codegen.addresses import AddressEmitter
from kilnc.compiler.codegen.builder import Builder, Value, alignment
from kilnc.compiler.codegen.conversions import from_memory, memory_type, register_type, to_memory
from kilnc.compiler.codegen.indices import IndexEmitter
from kilnc.compiler.codegen.partial_stores import store_first_lanes
from kilnc.ir.loops.ir import MAX_INTERLEAVED, Buffer, Scope, Streaming, buffer_and_offset


class Lanes(NamedTuple):
    """The vector loop that a statement is in, if any, and which of its lanes are active."""

    variable: Variable | None = None
    width: int = 1
    mask: Value | None = None
    active: int | None = None  # How many are, if they are the first so many.
    is_guarded: bool = False  # The mask is more than the loop's remainder.


@dataclass
class MemoryEmitter:
    builder: Builder
    indices: IndexEmitter
    pointers: dict[Buffer, Value] = field(default_factory=dict)
    registers: dict[tuple[Buffer, int], Value] = field(default_factory=dict)
    has_streamed: bool = False

    def __post_init__(self) -> None:
        self.addresses = AddressEmitter(self.builder, self.indices)

    def load(self, access: te.Load, lanes: Lanes) -> Value:
        """The result is a scalar if all lanes read the same element."""
        if (known := self.builder.loaded.get(key := (access, lanes))) is not None:
            return known
        buffer, offset = buffer_and_offset(access)
        if buffer.scope is Scope.REGISTER:
            base, stride = _split(offset, lanes)
            count = 1 if stride == 0 else lanes.width
            slot = self.register(buffer, base, count)
            return self.builder.read_slot(slot, register_type(access.dtype), count)
        value = self._load_from_memory(buffer, offset, access.dtype, lanes)
        if len(access.loads) == 1:  # Its index reads no data.
            self.builder.loaded[key] = value
        return value

    def _load_from_memory(self, buffer: Buffer, offset: Dim, dtype: DType, lanes: Lanes) -> Value:
        base, stride = _split(offset, lanes)
        count = 1 if stride == 0 else lanes.width
        element, span = memory_type(dtype), dtype.bytes // buffer.dtype.bytes  # Over 1 for a word.
        # What inactive lanes read is never used, so only a read outside the buffer needs a mask.
        mask = lanes.mask
        is_readable = stride == 0 or (buffer.has_slack and stride == 1 and not lanes.is_guarded)
        if mask is not None and (is_readable or dims.is_within(offset, buffer.elements - span + 1)):
            mask = None
        if stride in (0, span):
            stored = self.load_dense(self.address(buffer, base), element, count, mask)
        elif span == 1 and _is_short(stride) and (mask is None or self._has_masks):
            # No masked span on AVX2: LLVM 22 compiled one to a load past the array's end.
            stored = self._load_shuffled(buffer, base, count, stride, mask)
        elif stride is not None and span == 1 and dims.is_within(stride, 2):
            stored = self._load_or_repeat(self.address(buffer, base), element, count, stride, mask)
        elif stride is not None and mask is None:
            stored = self._load_lanes(buffer, base, element, count, stride)
        elif span == 1 and mask is None and (pattern := _pattern(offset, lanes)):
            stored = self._load_permuted(buffer, *pattern)
        elif span == 1 and mask is None and (run := _usual_run(offset, lanes)):
            stored = self._load_or_gather(buffer, offset, count, *run)
        else:
            stored = self._gather(self.address(buffer, offset), element, mask)
        return from_memory(stored, dtype)

    def store(
        self, access: te.Load, value: Value, lanes: Lanes, streams: Streaming | None = None
    ) -> None:
        builder, mask, (buffer, offset) = self.builder, lanes.mask, buffer_and_offset(access)
        base, stride = _split(offset, lanes)
        value = builder.splat(value, lanes.width)
        if buffer.scope is Scope.REGISTER:
            builder.write_slot(value, self.register(buffer, base, lanes.width))
            return
        stored, span = to_memory(value, access.dtype), access.dtype.bytes // buffer.dtype.bytes
        if stride == span == 1 and buffer.is_padded:
            builder.store(stored, self.address(buffer, base))
        elif stride == span and lanes.active and not self._has_masks:
            is_one = lanes.active == 1
            first = (
                builder.extract(stored, 0)
                if is_one
                else builder.shuffle(stored, stored, range(lanes.active))
            )
            builder.store(first, self.address(buffer, base))
        elif lanes.width == 1 or stride == span:
            self._store_dense(stored, self.address(buffer, base), mask, streams)
        elif span == 1 and _is_short(stride) and self._has_masks:
            mask = self._spread_mask(mask, lanes.width, stride)
            stored = builder.shuffle(stored, stored, [lane // stride for lane in range(mask.lanes)])
            self._store_dense(stored, self.address(buffer, base), mask)
        elif stride is not None and span == 1 and mask is None:
            address = self.address(buffer, base)
            for lane in range(lanes.width):
                pointer = builder.gep(address, stored.element, self.indices(stride * lane))
                builder.store(builder.extract(stored, lane), pointer)
        else:
            address = self.address(buffer, offset)
            arguments = [stored, address, self._mask(mask, lanes.width)]
            self._masked("scatter", stored, address, arguments, "void")

    def store_interleaved(
        self, access: te.Load, parts: list[Value], lanes: Lanes, streams: Streaming | None
    ) -> None:
        builder, count, mask = self.builder, lanes.width, lanes.mask
        buffer, offset = buffer_and_offset(access)
        vectors = [to_memory(builder.splat(part, count), buffer.dtype) for part in parts] * 2
        low, high = (builder.shuffle(vectors[x], vectors[x + 1], range(2 * count)) for x in (0, 2))
        pairs = list(itertools.product(range(count), range(len(parts))))
        stored = builder.shuffle(low, high, [part * count + lane for lane, part in pairs])
        if mask is not None:
            mask = builder.shuffle(mask, mask, [lane for lane, _ in pairs])
        self._store_dense(stored, self.address(buffer, _split(offset, lanes)[0]), mask, streams)

    def _store_dense(
        self, stored: Value, address: Value, mask: Value | None, streams: Streaming | None = None
    ) -> None:
        builder = self.builder
        width = min(streams.piece, builder.module.target.vector_bytes) if streams else 1
        if mask is not None:
            self._store_masked(stored, address, mask)
        elif not streams or streams.when.never or stored.lanes * alignment(stored.element) % width:
            builder.store(stored, address)
        else:
            self.has_streamed = True
            is_aligned = (address.to("ptrtoint", "i64") & width - 1).equals(0)
            applies = is_aligned & self.indices.condition(streams.when)
            stream = f"store {stored}, {address}, align {width}, !nontemporal !{{i32 1}}"
            builder.branch(
                applies, lambda: builder.emit(stream), lambda: builder.store(stored, address)
            )

    def _store_masked(self, stored: Value, address: Value, mask: Value) -> None:
        builder = self.builder
        if self._has_masks and not stored.is_float:
            mask = mask & self._opaque_truth
        masked = partial(self._masked, "store", stored, address, [stored, address, mask], "void")
        if self._has_masks or stored.lanes == 1:
            masked()
            return
        in_pieces = partial(store_first_lanes, stored, address, mask)
        builder.branch(  # Most vectors of a dynamic remainder are full.
            builder.any(~mask),
            masked if builder.module.target.gpu else in_pieces,
            lambda: builder.store(stored, address),
        )

    @cached_property
    def _opaque_truth(self) -> Value:
        """A `true` that hides a mask from LLVM 22. Where it sees just one active lane in a store
        that narrows integers, it stores that lane unnarrowed, over its neighbours (bug 179489)."""
        builder, slot = self.builder, self.builder.alloca("i1")
        with builder.inserting_at(builder.entry):
            builder.store(builder.constant(1, "i1"), slot)
            return builder.value("i1", 1, f"load volatile i1, {slot}")

    @property
    def _has_masks(self) -> bool:
        """Whether masked loads and stores are as fast as plain ones."""
        return "avx512bw" in self.builder.module.target.features

    def _spread_mask(self, mask: Value | None, count: int, stride: int) -> Value:
        lanes = [count if lane % stride else lane // stride for lane in range(count * stride)]
        inactive = self.builder.constant(0, "i1", count)
        return self.builder.shuffle(self._mask(mask, count), inactive, lanes)

    def _load_shuffled(
        self, buffer: Buffer, base: Dim, count: int, stride: int, mask: Value | None
    ) -> Value:
        """Load the span that the lanes lie in, without leaving the buffer, and shuffle it."""
        builder, element = self.builder, memory_type(buffer.dtype)
        address, places = self.address(buffer, base), range(0, count * stride, stride)
        is_within = dims.is_within(base, buffer.elements - count * stride + 1)
        if is_within or self._has_masks:
            mask = None if is_within else self._spread_mask(mask, count, stride)
            span = self.load_dense(address, element, count * stride, mask)
            return builder.shuffle(span, span, places)
        result = Value(builder, element, count, "poison")
        for step in range(0, places[-1] + 1, count):
            start = min(step, places[-1] + 1 - count)  # The last vector overlaps the one before.
            part = builder.load(builder.gep(address, element, start), element, count)
            taken = {
                lane: count + at - start
                for lane, at in enumerate(places)
                if 0 <= at - start < count
            }
            result = builder.shuffle(result, part, [taken.get(lane, lane) for lane in range(count)])
        return result

    def register(self, buffer: Buffer, offset: Dim, count: int) -> Value:
        assert isinstance(offset, int), f"{buffer.name} is in registers, but is indexed by {offset}"
        if (buffer, offset) not in self.registers:
            self.registers[buffer, offset] = self.builder.alloca(register_type(buffer.dtype), count)
        return self.registers[buffer, offset]

    def address(self, buffer: Buffer, offset: Dim) -> Value:
        return self.addresses(self.pointers[buffer], offset, buffer.dtype.bytes)

    def _mask(self, mask: Value | None, count: int) -> Value:
        return self.builder.constant(1, "i1", count) if mask is None else mask

    def min_alignment(self, element: str) -> int:
        """What a masked access may assume. A word may begin at any narrow element."""
        return 1

    def _masked(
        self, name: str, data: Value, address: Value, arguments: list[Value], result: str
    ) -> Value:
        callee = f"@llvm.masked.{name}.{data.suffix}.{address.suffix}"
        aligned = f"align {self.min_alignment(data.element)} {address.name}"
        hinted = Value(self.builder, "ptr", address.lanes, aligned)
        arguments = [hinted if argument is address else argument for argument in arguments]
        return self.builder.call(callee, result, arguments, 1 if result == "void" else data.lanes)

    def load_dense(self, address: Value, element: str, count: int, mask: Value | None) -> Value:
        if mask is None:
            return self.builder.load(address, element, count)
        zeros = self.builder.constant(0, element, count)
        return self._masked("load", zeros, address, [address, mask, zeros], element)

    def _gather(self, addresses: Value, element: str, mask: Value | None) -> Value:
        if addresses.lanes == 1:
            return self.builder.load(addresses, element)
        zeros = self.builder.constant(0, element, addresses.lanes)
        arguments = [addresses, self._mask(mask, addresses.lanes), zeros]
        return self._masked("gather", zeros, addresses, arguments, element)

    def _load_lanes(self, buffer: Buffer, base: Dim, element: str, count: int, step: Dim) -> Value:
        builder, address = self.builder, self.address(buffer, base)
        result = Value(builder, element, count, "poison")
        for lane in range(count):
            pointer = builder.gep(address, memory_type(buffer.dtype), self.indices(step * lane))
            result = builder.insert(result, builder.load(pointer, element), lane)
        return result

    def _load_permuted(self, buffer: Buffer, base: Dim, places: list[int]) -> Value:
        length, whole = max(places) + 1, 1 << max(places).bit_length()
        length = whole if dims.is_within(base, buffer.elements - whole + 1) else length
        span = self.builder.load(self.address(buffer, base), memory_type(buffer.dtype), length)
        return self.builder.shuffle(span, span, places)

    def _load_or_gather(
        self, buffer: Buffer, offset: Dim, count: int, base: Dim, is_run: dims.Condition
    ) -> Value:
        builder, element = self.builder, memory_type(buffer.dtype)
        result = builder.alloca(element, count)

        def gather() -> None:
            builder.store(self._gather(self.address(buffer, offset), element, None), result)

        builder.branch(
            self.indices.condition(is_run),
            lambda: builder.store(builder.load(self.address(buffer, base), element, count), result),
            gather,
        )
        return builder.load(result, element, count)

    def _load_or_repeat(
        self, address: Value, element: str, count: int, stride: Dim, mask: Value | None
    ) -> Value:
        """The stride is 1, or 0 if the axis turns out to be broadcast at run time."""
        builder, result = self.builder, self.builder.alloca(element, count)

        def repeat() -> None:
            builder.store(builder.constant(0, element, count), result)
            with builder.when(builder.any(self._mask(mask, 1))):
                builder.store(builder.splat(builder.load(address, element), count), result)

        builder.branch(
            self.indices(stride).equals(1),
            lambda: builder.store(self.load_dense(address, element, count, mask), result),
            repeat,
        )
        return builder.load(result, element, count)


def _pattern(offset: Dim, lanes: Lanes) -> tuple[Dim, list[int]] | None:
    """Where an irregular access starts, and each lane's place, if those are fixed and near."""
    if lanes.variable is None or _is_from_data(offset):
        return None
    first, places = dims.substitute(offset, {lanes.variable: 0}), [0]
    for lane in range(1, lanes.width):
        place = dims.substitute(offset, {lanes.variable: lane}) - first
        if not isinstance(place, int) or not 0 <= place < 2 * lanes.width:
            return None
        places.append(place)
    return (first, places) if any(places) else None


def _is_from_data(offset: Dim) -> bool:
    return any(isinstance(atom, te.Lookup) for atom in dims.atoms(offset))


def _usual_run(offset: Dim, lanes: Lanes) -> tuple[Dim, dims.Condition] | None:
    """Where an irregular access starts, and the condition under which it is contiguous."""
    if lanes.variable is None or _is_from_data(offset):
        return None
    if not (found := dims.linearized(offset, lanes.variable)):
        return None
    base, stride = _split(found[0], lanes)
    return (base, found[1]) if stride == 1 else None


def _is_short(stride: Dim | None) -> TypeGuard[int]:
    return stride in range(2, MAX_INTERLEAVED + 1)


def _split(offset: Dim, lanes: Lanes) -> tuple[Dim, Dim | None]:
    """The first lane's offset, and the stride between lanes, or None if there is no one stride."""
    parts = (0, offset) if lanes.variable is None else dims.split_linear(offset, lanes.variable)
    return (offset, None) if parts is None else (parts[1], parts[0])
