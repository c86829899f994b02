"""Sequential kernels that scan: running sums, and the positions of true elements."""

from __future__ import annotations

from dataclasses import replace
from operator import add, mul

from kilnc import te
from kilnc.base import dims, dtypes
from kilnc.base.dims import Dim
from kilnc.compiler.ops.opaque import sequential
from kilnc.ir.loops.builder import Array, LoopBuilder
from kilnc.te import Tensor

_CHUNK = 2048  # Flags for one task. Their positions stay in the L1 cache.
_LANES = 8
_STRIP = 1024  # Columns that one task sums down: a page, which the hardware prefetches.
_TASK_ELEMENTS = 4096  # Of short rows.


@sequential(lambda x, **_: x.shape, keeps_type=True)
def running_sum(
    loops: LoopBuilder,
    result: Array,
    x: Array,
    *,
    axis: int,
    exclusive: bool = False,
    product: bool = False,
) -> None:
    """Floats add up in float64, so a long row loses no digits."""
    rows, length, columns = shape = (
        dims.product(x.shape[:axis]),
        x.shape[axis],
        dims.product(x.shape[axis + 1 :]),
    )
    x, result, dtype = replace(x, shape=shape), replace(result, shape=shape), x.buffer.dtype
    wide, join = dtypes.float64 if dtype.is_float else dtype, mul if product else add

    def advance(totals: Array, slot: tuple[Dim, ...], at: tuple[Dim, ...]) -> None:
        if exclusive:
            result[at] = totals[slot].astype(dtype)
        totals[slot] = join(totals[slot], x[at].astype(wide))
        if not exclusive:
            result[at] = totals[slot].astype(dtype)

    if columns == 1:
        group = dims.ceil_div(_TASK_ELEMENTS, dims.maximum(length, 1))
        with (
            loops.parallel(dims.ceil_div(rows, group)) as task,
            loops.count_to("row", group, dims.minimum(group, rows - task * group)) as row,
        ):
            total = loops.variable("total", te.const(int(product), wide))
            with loops.count_to("i", length) as i:
                advance(total, (), (task * group + row, i, 0))
        return
    strips, vectors = dims.ceil_div(columns, _STRIP), _STRIP // _LANES
    with loops.parallel(rows * strips) as task:
        row, first, totals = (
            task // strips,
            task % strips * _STRIP,
            loops.array("totals", _STRIP, wide),
        )
        width = dims.minimum(columns - first, _STRIP)
        with loops.count_to("vector", vectors) as vector, loops.lanes(_LANES, _LANES) as lane:
            totals[vector * _LANES + lane] = te.const(int(product), wide)
        with loops.count_to("i", length) as i:
            with (
                loops.count_to("vector", vectors, width // _LANES) as vector,
                loops.lanes(_LANES, _LANES) as lane,
            ):
                advance(totals, (column := vector * _LANES + lane,), (row, i, first + column))
            with loops.count_to("rest", _LANES, width % _LANES) as rest:
                advance(
                    totals, (column := width // _LANES * _LANES + rest,), (row, i, first + column)
                )


def chunk_counts(flags: Tensor) -> Tensor:
    """How many of each chunk of a vector are true."""
    (length,), k = flags.shape, te.summed_index((0, _CHUNK))

    def element(chunk: Dim) -> te.Expr:
        at = chunk * _CHUNK + k
        count = te.sum(te.where(dims.inside([at], [length]), flags[at].astype(dtypes.int32), 0), k)
        return count.astype(dtypes.int64)

    return te.tabulate((dims.ceil_div(length, _CHUNK),), element, "chunk_counts")


@sequential(lambda flags, starts, count: (flags.rank, count))
def true_positions(
    loops: LoopBuilder, result: Array, flags: Array, starts: Array, *, count: Dim
) -> None:
    """`NonZero`, given how many elements are true before each chunk."""
    *leading, columns = flags.shape
    flat = replace(flags, shape=(length := dims.product(flags.shape),))
    with loops.parallel(starts.shape[0]) as chunk:
        found, number = loops.array("found", _CHUNK + 1, dtypes.int64), loops.variable("number", 0)
        with loops.count_to("i", _CHUNK, dims.minimum(length - chunk * _CHUNK, _CHUNK)) as i:
            found[number.value] = chunk * _CHUNK + i  # With no branch, which data would mispredict.
            number.set(number.value + flat[chunk * _CHUNK + i].astype(dtypes.int64))
        row_start, row = (
            loops.variable("row_start", -columns * bool(leading)),
            loops.variable("row", 0),
        )
        indices = [loops.variable("index", 0) for _ in leading]
        at = loops.variable("at", 0)
        with loops.repeat_while(at.value < number.value):
            position = loops.variable("position", found[at.value]).value
            if leading:  # Only a new row needs divisions.
                with loops.when(position - row_start.value >= columns):
                    row.set(te.apply("div", position, columns))
                    row_start.set(row.value * columns)
                    for index, extent in zip(indices[:0:-1], leading[:0:-1], strict=True):
                        index.set(te.apply("rem", row.value, extent))
                        row.set(te.apply("div", row.value, extent))
                    indices[0].set(row.value)
            for axis, value in enumerate([*(x.value for x in indices), position - row_start.value]):
                result[axis, starts[chunk] + at.value] = value
            at.set(at.value + 1)
