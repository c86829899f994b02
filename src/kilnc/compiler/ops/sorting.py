"""Sequential kernels that sort: top-k, and the order of rows.

All sort unsigned integer keys, by insertion if there are few and otherwise by radix. Both ways are
stable, so ties keep the order of their indices.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from kilnc import te
from kilnc.base import dims, dtypes
from kilnc.base.dims import Dim
from kilnc.compiler.ops.elementwise import elementwise
from kilnc.compiler.ops.opaque import sequential
from kilnc.ir.loops.builder import Array, LoopBuilder
from kilnc.te import Expr, Tensor

_MIN_CANDIDATES = 16  # That top-k collects before it sorts them.
_MAX_INSERTION = 48  # Keys. A radix sort spends as long on its tables of counts.
_DIGIT_BITS = 8
_CHUNK = 32  # Keys that top-k can skip at once.


def key_of(x: Expr, *, descending: bool = False) -> Expr:
    """An unsigned integer that orders as `x` does. NaN counts as infinity, and -0 as 0."""
    unsigned = dtypes.uint64 if x.dtype.bits > 32 else dtypes.uint32
    sign = te.const(1 << unsigned.bits - 1, unsigned)
    if x.dtype.is_float:
        x = x.astype(dtypes.accumulator(x.dtype))
        magnitude = te.reinterpret(te.where(te.isnan(x), math.inf, abs(x)), unsigned)
        key = te.where(x < 0, sign - magnitude, sign + magnitude)
    else:
        key = x.astype(unsigned) ^ sign if x.dtype.lowest < 0 else x.astype(unsigned)
    return ~key if descending else key


sort_key = elementwise(key_of, "sort_key")


class KeyIndexPairs:
    """Up to `capacity` keys, each with an index. A radix sort moves them between two halves."""

    def __init__(self, loops: LoopBuilder, capacity: Dim, dtype: dtypes.DType) -> None:
        self.loops, self.capacity = loops, capacity
        self._keys = loops.array("keys", 2 * capacity, dtype)
        self._indices = loops.array("indices", 2 * capacity, dtypes.int64)
        self._counts = loops.array("counts", 1 << _DIGIT_BITS, dtypes.int64)
        self.start, self.count = loops.variable("start", 0), loops.variable("count", 0)

    def key(self, position: Dim | Expr) -> Expr:
        return self._keys[self.start.value + position]

    def index(self, position: Dim | Expr) -> Expr:
        return self._indices[self.start.value + position]

    def put(self, position: Dim | Expr, key: Expr, index: Dim | Expr) -> None:
        self._keys[self.start.value + position] = key
        self._indices[self.start.value + position] = index

    def append(self, key: Expr, index: Dim | Expr) -> None:
        self.put(self.count.value, key, index)
        self.count.set(self.count.value + 1)

    def sort(self) -> None:
        with self.loops.when(self.count.value <= _MAX_INSERTION):
            self._insertion_sort()
        if dims.limits(self.capacity)[1] > _MAX_INSERTION:
            digits = self._keys.buffer.dtype.bits // _DIGIT_BITS
            is_long = self.count.value > _MAX_INSERTION
            with self.loops.when(is_long), self.loops.count_to("digit", digits) as digit:
                self._sort_by_digit(digit)

    @contextmanager
    def _positions(self) -> Iterator[Expr]:
        position = self.loops.variable("position", 0)
        with self.loops.repeat_while(position.value < self.count.value):
            yield position.value
            position.set(position.value + 1)

    def _insertion_sort(self) -> None:
        loops = self.loops
        with self._positions() as position:
            key = loops.variable("key", self.key(position)).value
            index = loops.variable("index", self.index(position)).value
            gap = loops.variable("gap", position)
            before = te.maximum(gap.value - 1, 0)
            with loops.repeat_while((gap.value > 0) & (self.key(before) > key)):
                self.put(gap.value, self.key(before), self.index(before))
                gap.set(before)
            self.put(gap.value, key, index)

    def _sort_by_digit(self, digit: Dim) -> None:
        """A counting sort into the other half, unless all keys have the same digit."""
        loops, counts, buckets = self.loops, self._counts, 1 << _DIGIT_BITS

        def bucket(position: Dim | Expr) -> Expr:
            shifted = self.key(position) >> digit * _DIGIT_BITS
            return loops.variable("bucket", (shifted & buckets - 1).astype(dtypes.int64)).value

        with loops.count_to("bucket", buckets) as number:
            counts[number] = 0
        with self._positions() as position:
            own = bucket(position)
            counts[own] = counts[own] + 1
        with loops.when(counts[bucket(0)] < self.count.value):
            other_half = loops.variable("other_half", self.capacity - self.start.value).value
            end = loops.variable("end", other_half)
            with loops.count_to("bucket", buckets) as number:
                end.set(end.value + counts[number])
                counts[number] = end.value - counts[number]
            with self._positions() as position:
                target = loops.variable("target", counts[own := bucket(position)]).value
                self._keys[target], self._indices[target] = self.key(position), self.index(position)
                counts[own] = target + 1
            self.start.set(other_half)


def chunk_minima(keys: Tensor) -> Tensor:
    """The least key of each whole chunk of a row."""
    (rows, length), k = keys.shape, te.summed_index((0, _CHUNK))

    def least(row: Dim, chunk: Dim) -> Expr:
        return te.min(keys[row, _CHUNK * chunk + k], k)

    return te.tabulate((rows, length // _CHUNK), least, "minima")


@sequential(lambda x, minima, count, descending: (x.shape[0], count))
def argsort(
    loops: LoopBuilder, result: Array, x: Array, minima: Array, *, count: Dim, descending: bool
) -> None:
    """For each row, the indices of the `count` elements with the least keys, least first.

    Candidates are collected until there are twice `count`, and then sorted and halved. A key that
    does not beat the last survivor is no candidate, and most chunks are skipped by their `minima`.
    """
    (rows, length), dtype = x.shape, minima.buffer.dtype
    capacity = dims.minimum(dims.maximum(2 * count, _MIN_CANDIDATES), length + 1)
    with loops.parallel(rows) as row:
        best = KeyIndexPairs(loops, capacity, dtype)
        ceiling = loops.variable("ceiling", te.const(dtype.highest, dtype))
        _lower_ceiling(loops, ceiling, minima, row, count)
        with loops.count_to("chunk", dims.ceil_div(length, _CHUNK)) as chunk:
            is_whole = dims.inside([chunk], minima.shape[1:])
            least = te.where(is_whole, minima[row, chunk], te.const(0, dtype))
            with (
                loops.when(least <= ceiling.value),
                loops.count_to("i", _CHUNK, dims.minimum(length - _CHUNK * chunk, _CHUNK)) as i,
            ):
                key = key_of(x[row, (at := _CHUNK * chunk + i)], descending=descending)
                with loops.when((key := loops.variable("key", key).value) <= ceiling.value):
                    best.append(key, at)
                    with loops.when(best.count.value == capacity):
                        best.sort()
                        best.count.set(count)
                        ceiling.set(te.maximum(best.key(dims.maximum(count - 1, 0)), 1) - 1)
        best.sort()
        with loops.count_to("rank", count) as rank:
            result[row, rank] = best.index(rank)


def _lower_ceiling(loops: LoopBuilder, ceiling: Array, minima: Array, row: Dim, count: Dim) -> None:
    """Of `count` groups of chunks, each has a key no greater than the greatest of their minima."""
    chunks, dtype = minima.shape[1], minima.buffer.dtype
    with loops.when(te.index_value(chunks) >= count):
        ceiling.set(te.const(0, dtype))
        with loops.count_to("group", count) as group:
            least = loops.variable("least", te.const(dtype.highest, dtype))
            with loops.count_to("member", size := chunks // dims.maximum(count, 1)) as member:
                least.set(te.minimum(least.value, minima[row, group * size + member]))
            ceiling.set(te.maximum(ceiling.value, least.value))


@sequential(lambda rows: rows.shape[:1])
def lexicographic_order(loops: LoopBuilder, result: Array, rows: Array) -> None:
    """The indices of a matrix's rows in order, by a stable sort of each column, last first."""
    (count, length), dtype = rows.shape, rows.buffer.dtype
    with loops.parallel(1):
        order = KeyIndexPairs(loops, count, dtype)
        with loops.count_to("i", count) as i:
            order.append(te.const(0, dtype), i)
        with loops.count_to("column", length) as column:
            with loops.count_to("i", count) as i:
                order.put(i, rows[order.index(i), length - 1 - column], order.index(i))
            order.sort()
        with loops.count_to("rank", count) as rank:
            result[rank] = order.index(rank)
