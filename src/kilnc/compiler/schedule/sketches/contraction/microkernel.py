"""The GEMM microkernel: which register tiles fit the machine, and the cycles that each takes.

`register_tile.py` builds its loops.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

from kilnc.base.target import DotInstruction, Target
from kilnc.compiler import costs


@dataclass(frozen=True)
class RegisterTile:
    rows: int
    vectors: int

    def leaves_spare_registers(self, target: Target) -> bool:
        """Whether registers are left for the loads that rows share in an unrolled window."""
        return 2 * self.rows * self.vectors <= target.registers


@dataclass(frozen=True)
class GemmShape:
    """`rows x depth` times `depth x columns`, `batch` times over. The depth is in words."""

    batch: int
    rows: int
    columns: int
    depth: int
    broadcast: bool  # One operand is the same in every lane, unlike in a depthwise convolution.
    dot: DotInstruction | None = None  # The instruction for the innermost terms.

    @property
    def matrix(self) -> DotInstruction | None:
        return self.dot if self.dot and self.dot.is_matrix else None

    @property
    def is_paired(self) -> bool:
        return bool(self.dot and self.dot.is_paired)


def register_tiles(shape: GemmShape, target: Target, for_tuner: bool = False) -> list[RegisterTile]:
    """The tiles whose accumulators fit in registers, with a row of the panel and one broadcast.

    `for_tuner` adds taller and wider ones, for the tuner: some pitches make them conflict in cache.
    """
    if shape.matrix:
        return [RegisterTile(2 * shape.matrix.rows, 2)]
    spare = 1 + (shape.dot.temporaries if shape.dot else not target.fused_multiply_add)
    # More rows than a cache set has ways evict one another at unlucky pitches.
    tallest = target.core.cache_ways * (2 if for_tuner else 1)
    widest = costs.MAX_PANEL_VECTORS * (2 if for_tuner or shape.rows == 1 else 1)
    widest = min(math.ceil(shape.columns / target.lanes), widest)

    def registers(rows: int, vectors: int) -> int:
        if shape.is_paired:  # A register for each pair of rows, and the panel passes through one.
            return math.ceil(rows / 2) * (2 * vectors + 1)
        return rows * vectors + (vectors if rows > 1 else 1) * (shape.dot.words if shape.dot else 1)

    return [
        RegisterTile(rows, vectors)
        for rows in range(1, min(shape.rows, tallest) + 1)
        for vectors in range(1, widest + 1)
        if registers(rows, vectors) + spare <= target.registers
    ]


def _pieces(length: int, size: int) -> list[tuple[int, int]]:
    """`(size, how many)` for the full tiles and for the remainder."""
    return [(size, length // size), (length % size, int(length % size > 0))]


def tile_cycles(shape: GemmShape, tile: RegisterTile, target: Target) -> float:
    """Cycles per step of the reduction, over all rows and columns."""
    core, total = target.core, 0.0
    latency = core.fma_latency * costs.FMA_SLACK
    for rows, row_tiles in _pieces(shape.rows, tile.rows):
        for columns, panels in _pieces(shape.columns, tile.vectors * target.lanes):
            vectors = math.ceil(columns / target.lanes)
            if shape.matrix:  # One instruction takes a cycle for each of its words.
                products = math.ceil(rows / shape.matrix.rows) * vectors
                total += row_tiles * panels * (products + 2 * rows * vectors / shape.depth)
                continue
            loads = vectors + (rows if shape.broadcast else rows * vectors / 2)
            operations: float = rows * vectors
            if shape.is_paired:  # Joining two rows takes a vector port too, once for two words.
                loads, operations = vectors + rows / 2, math.ceil(rows / 2) * (vectors + 0.5)
            cycles = max(operations / core.fma_ports, loads / core.load_ports, latency)
            if not shape.broadcast and 2 * rows * vectors + vectors > target.registers + 1:
                cycles *= costs.SPILL_FACTOR  # Each row's input stays live, beside its sum.
            cycles += loads / costs.LOADS_PER_STALL + costs.TILE_OVERHEAD_CYCLES / shape.depth
            if shape.broadcast and shape.rows > tile.rows:
                # The more of the L2 cache a panel fills, the less of it the next tile finds.
                filled = shape.depth * vectors * target.vector_bytes / target.level2_bytes
                cycles += vectors * min(filled, 2) * costs.PANEL_MISS_CYCLES
            total += row_tiles * panels * cycles
    return total


@lru_cache(maxsize=1 << 10)
def cheapest_tile(shape: GemmShape, target: Target) -> RegisterTile:
    return min(register_tiles(shape, target), key=lambda tile: tile_cycles(shape, tile, target))
