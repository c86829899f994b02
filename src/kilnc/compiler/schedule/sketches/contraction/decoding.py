"""Operands that decode: weights that stay narrow in memory, in panels like any others.

With few rows the microkernel decodes them in registers. With many, each panel is decoded once into
the thread's buffer. Integer codes with a scale for each block have sums of two levels:

    for block:
      dots[row, column] = the microkernel, on the block's terms
      unrolled for row:  vector for column:  sums += dots * scales
"""

from __future__ import annotations

import math

from kilnc.base import dims
from kilnc.base.dims import Variable
from kilnc.compiler import costs
from kilnc.compiler.schedule import steps
from kilnc.compiler.schedule.nest import Loop, Stage
from kilnc.compiler.schedule.sketches.builder import loop_of
from kilnc.compiler.schedule.sketches.contraction.gemm import Gemm
from kilnc.compiler.schedule.sketches.contraction.microkernel import RegisterTile
from kilnc.ir.layout import Tag


def codes_per_word(decoder: Stage | None) -> int:
    """Unrolling the terms by this many makes each shift a constant."""
    atoms = decoder.value.atoms if decoder else ()
    return math.lcm(*(dims.typical(atom.divisor) for atom in atoms if isinstance(atom, dims.Mod)))


def store_in_panels(gemm: Gemm, decoder: Stage, width: int) -> None:
    """Lays out the weights' codes, scales and zero points."""
    column = decoder.axes[gemm.panel_operand.indices.index(gemm.column_axis.dim)]
    readers: list[tuple[Stage, Variable]] = [(decoder, column), (gemm.sums, gemm.column_axis)]
    for stage, axis in readers:
        for load in stage.value.loads:
            if load.source.name in gemm.builder.definition.constants and axis.dim in load.indices:
                at, rank = load.indices.index(axis.dim), len(load.indices)
                order = [other for other in range(rank) if other != at]
                tag = Tag((*order[:-1], at, *order[-1:]), ((at, width),))
                gemm.builder.do(steps.StoreAs(load.source.name, str(tag)))


def decodes_panels(gemm: Gemm, tile: RegisterTile) -> bool:
    """Whether to decode into a buffer, and not in registers."""
    is_many = gemm.extent(gemm.rows) >= costs.MIN_DECODED_TILES * tile.rows
    is_free = gemm.builder.target.converts_for_free and codes_per_word(gemm.decoder) == 1
    return gemm.builder.decide(f"{gemm.sums.name}.decode_panels", is_many and not is_free)


def nest_decoder(gemm: Gemm, decoder: Stage, site: Loop) -> None:
    builder, tag = gemm.builder, decoder.tag
    assert tag is not None
    builder.compute_at(decoder, site)
    (column, _), *_ = tag.blocks
    lanes = loop_of(decoder, decoder.axes[column])
    _, lanes = builder.split(decoder, lanes, tag.blocks[0][1], "panel")
    unrolled = list[Loop]()
    terms = [loop for loop in decoder.loops if loop.axis is not lanes.axis][-1:]
    for factor, role in (
        (codes_per_word(decoder), "word"),
        (gemm.dot.group if gemm.dot else 1, "dot"),
    ):
        if factor > 1 and terms:
            outer, terms[0] = builder.split(decoder, terms[0], factor, role)
            unrolled = [*[outer] * bool(unrolled), *terms]
    rest = [loop for loop in decoder.loops if loop not in (*unrolled, lanes)]
    builder.reorder(decoder, [*rest, *unrolled, lanes])
    for loop in unrolled:
        builder.unroll(decoder, loop)
    builder.vectorize(decoder, lanes)


def nest_blocks(
    gemm: Gemm, dots: Stage, outer: list[Loop], tile: list[Loop], size: RegisterTile
) -> Loop:
    """Orders the loops of both levels. Returns the innermost that is not unrolled."""
    builder, sums = gemm.builder, gemm.sums
    builder.reorder(sums, [*outer, *sums.reduce_loops, *tile])
    builder.compute_at(dots, next(iter(sums.reduce_loops), sums.site))
    (load,), (term,) = sums.loads(dots.tensor), dots.reduce_loops
    own = [loop_of(dots, dots.axes[load.indices.index(loop.axis.dim)]) for loop in tile]
    unrolled, within = builder.split(dots, term, group := gemm.dot.group if gemm.dot else 1, "dot")
    # With a whole block of a tall tile unrolled, LLVM would spill the sums that it adds to most.
    word = max(codes_per_word(gemm.decoder) // group, 2)
    whole = dims.typical(term.axis.extent)
    step, unrolled = builder.split(dots, unrolled, word if size.rows > 1 else whole, "step")
    rest = [loop for loop in dots.kept_loops if loop not in own]
    builder.reorder(dots, [*rest, step, unrolled, *own[:-1], within, own[-1]])
    builder.do(steps.Tensorize(dots.name, within.name))
    for stage, loops in (sums, tile), (dots, [unrolled, *own]):
        for loop in loops[:-1]:
            builder.unroll(stage, loop)
        builder.vectorize(stage, loops[-1])
    return step
