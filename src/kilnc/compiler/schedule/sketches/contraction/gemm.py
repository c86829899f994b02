"""Recognizing a contraction as a batched GEMM.

The result's axes fall into three classes. Vector lanes run along the *column* axis. One operand,
the *panel* operand, varies with it and is the same for all *rows*; it is packed, so that a tile
reads it as one stream. The other operand is read in place. The remaining axes are the *batch*.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from kilnc import te
from kilnc.base.dims import Atom, Dim, Variable
from kilnc.base.target import WORD, DotInstruction
from kilnc.compiler import costs
from kilnc.compiler.schedule.nest import Loop, Nest, Stage
from kilnc.compiler.schedule.sketches.accesses import distance, in_storage_order
from kilnc.compiler.schedule.sketches.builder import ScheduleBuilder
from kilnc.compiler.schedule.sketches.contraction.microkernel import GemmShape
from kilnc.compiler.schedule.sketches.units import Unit, block_sums, is_decoder
from kilnc.ir.layout import Tag
from kilnc.ir.loops.ir import MAX_INTERLEAVED


@dataclass
class Gemm:
    builder: ScheduleBuilder
    unit: Unit
    sums: Stage
    panel_side: int  # Which of the two operands.
    column: Loop
    rows: list[Loop]
    batch: list[Loop]
    outer_rows: list[Loop] = field(default_factory=list)  # Batch loops that share the panels.
    dot: DotInstruction | None = None  # The instruction for the innermost terms.

    @property
    def panel_operand(self) -> te.Load:
        return self._operands[self.panel_side]

    @property
    def row_operand(self) -> te.Load:
        return self._operands[1 - self.panel_side]

    @property
    def _operands(self) -> tuple[te.Load, te.Load]:
        pair = _factors(self.builder.nest, self.sums)
        assert pair is not None
        return pair

    @property
    def blocks(self) -> Stage | None:
        """The integer sums of each block of terms, if `sums` only scales and adds those."""
        return block_sums(self.builder.nest, self.sums)

    @property
    def decoder(self) -> Stage | None:
        """The stage that makes the panel operand from narrow weights."""
        stage = self.builder.nest.producer(self.panel_operand.source)
        return stage if stage and is_decoder(self.builder.nest, stage) else None

    @property
    def stored_panels(self) -> Tag | None:
        """The panel operand's format, if the caller keeps it in panels already, as a KV cache's."""
        load = self.panel_operand
        layout = self.builder.nest.definition.layouts.get(load.source.name)
        match layout.tag.blocks if layout and layout.has_slack else None:
            case ((axis, _),) if layout and load.indices[axis] is self.column_axis.dim:
                return layout.tag
        return None

    @property
    def column_axis(self) -> Variable:
        """The column, as an axis of `sums`."""
        return self.unit.sums_axis(self.column.axis)

    @property
    def terms(self) -> list[Loop]:
        """The reduction loops, but for one that a surrounding sketch has placed."""
        return [loop for loop in self.sums.reduce_loops if loop is not self.unit.depth_block]

    @property
    def matrix(self) -> DotInstruction | None:
        return self.dot if self.dot and self.dot.is_matrix else None

    @property
    def has_packable_constant(self) -> bool:
        """Whether the panel operand can be laid out at compile time: its column is a whole axis."""
        load, stages = self.panel_operand, self.builder.nest.stages
        if load.source.name not in self.builder.definition.constants and not self.decoder:
            return False
        readers = [other for stage in stages for other in stage.loads(load.source)]
        return len(readers) == 1 and load.indices.count(self.column_axis.dim) == 1

    def extent(self, loops: list[Loop]) -> int:
        return math.prod(self.unit.extent(self.builder, loop.axis) for loop in loops)

    def shape(self, rows: list[Loop]) -> GemmShape:
        others = self.batch + [loop for loop in self.rows if loop not in rows]
        inner = self.blocks.reduce_axes if self.blocks else []
        terms = self.builder.volume(self.sums.reduce_axes + inner)
        terms = min(terms, self.unit.depth_block.step) if self.unit.depth_block else terms
        terms = (
            self.sums.window.window[1] if self.sums.window and self.sums.window.window else terms
        )
        return GemmShape(
            self.extent(others),
            self.extent(rows),
            self.extent([self.column]),
            math.ceil(terms / (self.dot.group if self.dot else 1)),
            self.builder.nest.stride(self.row_operand, self.column_axis) != 1,
            self.dot,
        )

    def order_reduction(self) -> None:
        """Orders the terms as the row operand lies in memory. The panels are packed to match."""
        builder, load = self.builder, self.row_operand
        offsets = builder.nest.offsets([load])
        loops = sorted(self.terms, key=lambda loop: -distance(builder, offsets, loop.axis))
        builder.reorder(self.sums, loops)
        if blocks := self.blocks:
            self.dot = builder.target.dot(load.dtype, self.panel_operand.dtype, blocks.tensor.dtype)
        else:
            self.dot = self._choose_dot() if loops else None

    def _choose_dot(self) -> DotInstruction | None:
        builder, left, right = self.builder, self.row_operand, self.panel_operand
        types, terms = (
            (left.dtype, right.dtype, self.sums.tensor.dtype),
            self.sums.reduce_loops[-1].axis,
        )
        if (
            self.column_axis in left.atoms
            or builder.estimate(terms.extent) < WORD // left.dtype.bytes
        ):
            return None
        matrix = builder.target.dot(*types, matrix=True)
        if matrix and self.rows and builder.nest.stride(left, terms) == 1:
            pitch = builder.nest.stride(left, self.unit.sums_axis(self.rows[-1].axis))
            groups = terms.dim in right.indices or not self.has_packable_constant
            suits = self.extent(self.rows) >= costs.MIN_MATRIX_ROWS
            if pitch is not None and groups and builder.decide(f"{self.sums.name}.matrix", suits):
                return matrix
        paired = builder.target.dot(*types, paired=True)
        if paired and self._can_pair(paired) and builder.decide(f"{self.sums.name}.paired", True):
            return paired
        return builder.target.dot(*types)

    def _can_pair(self, dot: DotInstruction) -> bool:
        """Whether the panels will have two words of each column side by side."""
        terms = self.sums.reduce_loops[-1].axis
        if terms.dim not in self.panel_operand.indices or self.decoder or self.stored_panels:
            return False
        if not isinstance(terms.extent, int) or terms.extent < dot.depth:
            return False  # A dynamic last step would triple the code.
        packs_fast = dot.depth <= MAX_INTERLEAVED and self.extent(self.rows) > costs.MIN_PAIRED_ROWS
        return self.has_packable_constant or packs_fast


def _factors(nest: Nest, sums: Stage) -> tuple[te.Load, te.Load] | None:
    """In the axes of `sums`, even where the sums of its blocks are another stage."""
    if (inner := block_sums(nest, sums)) is None or inner.factors is None:
        return sums.factors
    (load,) = sums.loads(inner.tensor)
    renaming: dict[Atom, Dim] = dict(zip(inner.axes, load.indices, strict=True))
    left, right = (te.substitute(factor, renaming).loads[-1] for factor in inner.factors)
    return left, right


def match_gemm(builder: ScheduleBuilder, unit: Unit) -> Gemm | None:
    pair = _factors(builder.nest, unit.sums) if unit.sums else None
    loops = in_storage_order(builder, unit.result, unit.own_loops())
    if unit.sums is None or pair is None or not loops:
        return None
    *others, column = loops

    def uses(load: te.Load, loop: Loop) -> bool:
        return unit.sums_axis(loop.axis) in load.atoms

    sides = [side for side in (1, 0) if uses(pair[side], column)]
    if not sides:
        return None
    side = max(sides, key=lambda side: sum(not uses(pair[side], loop) for loop in others))
    rows = [loop for loop in others if not uses(pair[side], loop)]
    batch = [loop for loop in others if loop not in rows]
    gemm = Gemm(builder, unit, unit.sums, side, column, rows, batch)
    contiguous = builder.nest.stride(pair[side], gemm.column_axis) == 1
    if gemm.has_packable_constant or gemm.stored_panels:
        return gemm
    if builder.pinned(column.axis.extent) == 1:
        return None
    # With no rows to share a packed copy, it is a plain reduction, which reads all in place.
    is_one_row = not rows or (builder.case is not None and gemm.extent(rows) == 1)
    return gemm if not is_one_row or (contiguous and not unit.is_root) else None
