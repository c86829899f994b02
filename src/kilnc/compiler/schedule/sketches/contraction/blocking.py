"""Cache blocking: the ways to cut a GEMM into tasks, and an estimate of each one's cycles."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from kilnc.base.target import Target
from kilnc.compiler import costs
from kilnc.compiler.schedule.sketches.contraction.microkernel import (
    GemmShape,
    RegisterTile,
    tile_cycles,
)


@dataclass(frozen=True)
class Blocking:
    """The rows and columns of one task, and which operand it keeps in the L1 cache."""

    rows: int
    columns: int
    rows_outside: bool  # Whether the loop over row tiles is outside the loop over panels.


def blockings(shape: GemmShape, rows: int, columns: int) -> list[Blocking]:
    """The options, for register tiles of `rows` by `columns` elements."""

    def sizes(length: int, unit: int) -> list[int]:
        units = math.ceil(length / unit)
        parts = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256, 512, 1024, units)
        return sorted({math.ceil(units / count) * unit for count in parts}, reverse=True)

    return [
        *(Blocking(size, columns, False) for size in sizes(shape.rows, rows)),
        *(
            Blocking(height, width, True)
            for height in sizes(shape.rows, rows)
            for width in sizes(shape.columns, columns)
        ),
    ]


def blocking_cycles(
    shape: GemmShape, blocking: Blocking, tile: RegisterTile, target: Target, row_bytes: float
) -> float:
    """The arithmetic, plus the stalls that traffic beyond the caches adds to it.

    `row_bytes` is how much new data each row brings, which for overlapping windows is less than
    its depth.
    """
    rows, columns = min(blocking.rows, shape.rows), min(blocking.columns, shape.columns)
    row_blocks = math.ceil(shape.rows / blocking.rows)
    column_blocks = math.ceil(shape.columns / blocking.columns)
    tasks = shape.batch * row_blocks * column_blocks
    room = target.level2_bytes * costs.LEVEL2_SHARE
    weights = target.lane_bytes * shape.depth * shape.columns
    weights_in_task = target.lane_bytes * shape.depth * columns
    inputs_in_task = rows * row_bytes
    if not shape.broadcast:  # `missed` counts the bytes that a task moves beyond the L2 cache.
        missed = costs.STRIP_STORE_BYTES * rows * columns * (column_blocks > 1)
        window = math.sqrt(shape.depth) * target.lane_bytes * rows * columns
        missed += window * (window > room / 2)  # The next line reads most of it again.
    elif blocking.rows_outside:
        passes = math.ceil(rows / tile.rows) if weights_in_task > room else float(weights > room)
        missed = weights_in_task * passes * costs.UNPREFETCHED_FACTOR
        missed += inputs_in_task * (column_blocks > 1)
    else:
        resident = inputs_in_task + 2 * weights_in_task <= room
        missed = weights_in_task * (weights + inputs_in_task > room)
        missed += inputs_in_task * (not resident) / 2
        # Narrow strips of the output defeat the hardware's prefetcher, and tall ones the TLB too.
        is_scattered = shape.columns * target.lane_bytes > 2 * target.core.page_bytes
        missed += (
            rows * columns * (costs.STRIP_STORE_BYTES if is_scattered and shape.depth < rows else 1)
        )
    if shape.broadcast and shape.depth <= costs.MAX_SHALLOW_DEPTH:
        missed += rows * costs.STRIP_START * (column_blocks > 1)  # No arithmetic hides these.
    arithmetic = tile_cycles(shape, tile, target) * shape.depth / (row_blocks * column_blocks)
    memory_cycles = weights * shape.broadcast / target.memory_bandwidth
    if not blocking.rows_outside:  # Each panel is prefetched while the block works on the last.
        readers = min(row_blocks, math.ceil(target.threads / shape.batch))
        # The fewer its rows, the less of that is hidden, even before bandwidth runs out.
        memory_cycles *= readers * memory_cycles / (memory_cycles + arithmetic * column_blocks or 1)
    stalls = shape.batch * memory_cycles / target.threads
    each = arithmetic + missed / target.core.level3_bandwidth + costs.TASK_CYCLES
    return costs.makespan(tasks, each, target.threads) + stalls


def depth_blocked_cycles(
    shape: GemmShape, depth: int, blocking: Blocking, tile: RegisterTile, target: Target
) -> float:
    """As `blocking_cycles`, for a sum that goes `depth` words at a time."""
    rows, columns = min(blocking.rows, shape.rows), min(blocking.columns, shape.columns)
    blocks = math.ceil(shape.rows / rows) * math.ceil(shape.columns / columns)
    resident = target.lane_bytes * rows * (depth + columns)
    if resident > target.level2_bytes * costs.LEVEL2_SHARE and rows > tile.rows:
        return math.inf
    missed = target.lane_bytes * shape.depth * (rows + columns)
    arithmetic = tile_cycles(replace(shape, depth=depth), tile, target) * shape.depth / blocks
    each = arithmetic + missed / target.core.level3_bandwidth + costs.TASK_CYCLES
    return costs.makespan(shape.batch * blocks, each, target.threads)
