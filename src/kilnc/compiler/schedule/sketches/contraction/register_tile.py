"""The microkernel's loops: the terms of a sum, around an unrolled tile of accumulators."""

from __future__ import annotations

from kilnc.base import dims
from kilnc.compiler import costs
from kilnc.compiler.schedule import steps
from kilnc.compiler.schedule.nest import Loop
from kilnc.compiler.schedule.sketches.contraction.decoding import codes_per_word, nest_blocks
from kilnc.compiler.schedule.sketches.contraction.gemm import Gemm
from kilnc.compiler.schedule.sketches.contraction.microkernel import RegisterTile


def nest_register_tile(
    gemm: Gemm, outer: list[Loop], summed: list[Loop], tile: list[Loop], size: RegisterTile
) -> Loop | None:
    """Orders the loops of `gemm.sums` as given. Returns the innermost that is not unrolled."""
    builder, sums = gemm.builder, gemm.sums
    if dots := gemm.blocks:
        return nest_blocks(gemm, dots, outer, tile, size)
    terms: list[Loop] = []
    if gemm.dot:
        summed[-1], within = builder.split(sums, summed[-1], gemm.dot.depth, "dot")
        terms = [within]
    inside = 2 if gemm.matrix else 1
    builder.reorder(sums, [*outer, *summed, *tile[:-inside], *terms, *tile[-inside:]])
    for loop in terms:
        builder.do(steps.Tensorize(sums.name, loop.name))
    for loop in tile[:-1]:
        builder.unroll(sums, loop)
    builder.vectorize(sums, tile[-1])
    if summed and not gemm.matrix:
        _unroll_terms(gemm, summed, size)
    return summed[-1] if summed else None


def _unroll_terms(gemm: Gemm, summed: list[Loop], tile: RegisterTile) -> None:
    """Unrolls a short window whole, so that rows share its loads, and other sums by a few steps.

    The latter saves only the loop's own instructions. They are free on an unshared core, and cost a
    tenth of the time on one that another hardware thread is using.
    """
    builder, sums, loop = gemm.builder, gemm.sums, summed[-1]
    blocks = (x.step for x in sums.loops if x.axis is loop.axis and x.step > loop.step)
    count = dims.ceil_div(min(blocks, default=loop.axis.extent), loop.step)
    if (codes := codes_per_word(gemm.decoder)) > 1 and gemm.decoder and not gemm.decoder.tag:
        summed[-1], within = builder.split(sums, loop, codes, "step")
        builder.unroll(sums, within)
        return
    if not isinstance(count, int):
        return
    if count <= costs.MAX_UNROLLED_WINDOW:
        if builder.may_expand(
            f"{sums.name}.unroll_window", tile.leaves_spare_registers(builder.target)
        ):
            builder.unroll(sums, summed.pop())
        return

    def cost(factor: int) -> float:
        code = (factor + count % factor) * tile.rows * tile.vectors
        most = costs.MAX_UNROLLED_FMAS * (1.5 if count >= costs.DEEP_REDUCTION else 1)
        return 1 / factor + (code > most) + (count < 4 * factor)

    if (factor := builder.expand(f"{sums.name}.unroll", (1, 2, 4), cost)) > 1:
        summed[-1], within = builder.split(sums, loop, factor, "step")
        builder.unroll(sums, within)
