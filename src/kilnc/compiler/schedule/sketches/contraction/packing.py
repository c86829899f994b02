"""Packing a GEMM's panel operand as [batch][panel][reduction][column].

A constant is packed at compile time, and anything else a panel at a time, as it is needed. For a
dot-product instruction, neighbouring terms of a column share a 32-bit word.
"""

from __future__ import annotations

import itertools
import math

from kilnc import te
from kilnc.base import dims
from kilnc.compiler import costs
from kilnc.compiler.schedule import steps
from kilnc.compiler.schedule.nest import Loop, Stage
from kilnc.compiler.schedule.sketches.accesses import distance
from kilnc.compiler.schedule.sketches.builder import ScheduleBuilder, loop_of
from kilnc.compiler.schedule.sketches.contraction.decoding import (
    decodes_panels,
    nest_decoder,
    store_in_panels,
)
from kilnc.compiler.schedule.sketches.contraction.gemm import Gemm
from kilnc.compiler.schedule.sketches.contraction.microkernel import RegisterTile
from kilnc.compiler.schedule.sketches.elementwise import sketch_elementwise
from kilnc.compiler.schedule.sketches.transposes import sketch_transpose
from kilnc.compiler.schedule.sketches.units import Unit
from kilnc.ir.layout import Tag


def pack_rows(gemm: Gemm) -> None:
    """Copies a row operand whose terms are found by dividing, or would evict one another."""
    builder, load, axes = gemm.builder, gemm.row_operand, gemm.sums.reduce_axes
    if (
        len(axes) != 1
        or gemm.blocks
        or gemm.column_axis in load.atoms
        or load.source.name in builder.definition.constants
    ):
        return
    stride = builder.nest.stride(load, axes[0])
    is_awkward = (
        stride is None or builder.estimate(stride) * load.dtype.bytes >= costs.CONFLICTING_PITCH
    )
    is_reused = gemm.extent([gemm.column]) >= costs.MIN_COPIED_COLUMNS
    if is_awkward and builder.decide(f"{load.source.name}.rows", is_reused):
        copy = Unit(builder.cache_read(gemm.sums, load, "rows"))
        if not sketch_transpose(builder, copy):
            sketch_elementwise(builder, copy)


def store_along_input(builder: ScheduleBuilder, sums: Stage) -> None:
    """Where there are no panels, as with one filter, orders the weights as their input lies."""
    nest = builder.nest
    if (
        builder.case
        or builder.special_cases
        or any(x.factors for x in nest.stages if x is not sums)
    ):
        return  # All variants would have to agree on it.
    for weights, other in itertools.permutations(sums.factors or ()):
        if weights.source.name in builder.definition.constants:
            offsets = nest.offsets([other])
            distances: dict[dims.Dim, float] = {
                x.dim: distance(builder, offsets, x) for x in sums.reduce_axes
            }
            keys = [-distances.get(index, math.inf) for index in weights.indices]
            tag = Tag(tuple(sorted(range(len(keys)), key=keys.__getitem__)))
            if tag != nest.layout(weights.source).tag:
                builder.do(steps.StoreAs(weights.source.name, str(tag)))


def pack_panels(gemm: Gemm, tile: RegisterTile) -> Stage | None:
    """Returns the stage that packs at run time, if one is needed."""
    builder, sums, load = gemm.builder, gemm.sums, gemm.panel_operand
    if gemm.has_packable_constant:
        tag = builder.packed.setdefault(load.source.name, _panel_tag(gemm, tile))
        if decoder := gemm.decoder:
            store_in_panels(gemm, decoder, tag.blocks[0][1])
            if not decodes_panels(gemm, tile):
                return None
        builder.do(steps.StoreAs(load.source.name, str(tag)))
        return decoder
    if gemm.stored_panels:
        return None
    is_fixed = not dims.symbols(builder.pinned(loop.axis.extent) for loop in gemm.rows)
    # With so few rows, packing costs more than reading the operand in place.
    few_rows = is_fixed and builder.volume(loop.axis for loop in gemm.rows) <= 2 * tile.rows
    depth = dims.limits(dims.product(axis.extent for axis in sums.reduce_axes))[1]
    is_shallow = depth <= costs.MAX_UNPACKED_DEPTH and not gemm.dot
    if (
        (few_rows or is_shallow)
        and not gemm.matrix
        and builder.nest.stride(load, gemm.column_axis) == 1
    ):
        return None
    packer = builder.cache_read(sums, load, "panels")
    builder.do(steps.StoreAs(packer.name, str(_panel_tag(gemm, tile))))
    return packer


def _panel_tag(gemm: Gemm, tile: RegisterTile) -> Tag:
    indices, column = gemm.panel_operand.indices, gemm.column_axis
    summed = [loop.axis for loop in gemm.sums.reduce_loops]

    def place(position: int) -> int:
        used = dims.atoms(indices[position])
        inner = [1 + number for number, axis in enumerate(summed) if axis in used]
        return 0 if column in used else max(inner, default=-1)

    blocks = [(indices.index(column.dim), tile.vectors * gemm.builder.target.lanes)]
    if gemm.dot and gemm.blocks:
        blocks.append((1, gemm.dot.group))
    elif gemm.dot and summed[-1].dim in indices:
        blocks.append((indices.index(summed[-1].dim), gemm.dot.packed))
    return Tag(tuple(sorted(range(len(indices)), key=place)), tuple(blocks))


def nest_packing(gemm: Gemm, packer: Stage, site: Loop) -> None:
    """Packs panel by panel, through register shuffles if the source is contiguous the other way."""
    builder, lanes = gemm.builder, gemm.builder.target.lanes
    if packer is gemm.decoder:
        nest_decoder(gemm, packer, site)
        return
    builder.compute_at(packer, site)
    assert packer.tag is not None and isinstance(packer.value, te.Load)
    axes = (packer.axes[position] for position in packer.tag.order)
    loops = [loop_of(packer, axis) for axis in axes if axis.extent != 1]

    def split(loop: Loop, factor: int, role: str) -> Loop:
        loops[loops.index(loop)], inner = builder.split(packer, loop, factor, role)
        return inner

    within, *unrolled = (
        split(loop_of(packer, packer.axes[position]), size, role)
        for (position, size), role in zip(packer.tag.blocks, ("panel", "word"), strict=False)
    )
    contiguous = [loop for loop in loops if builder.nest.stride(packer.value, loop.axis) == 1]
    if contiguous and all(loop.axis is not within.axis for loop in contiguous):
        unrolled.insert(0, split(contiguous[0], lanes, "tile"))
        part, within = builder.split(packer, within, lanes, "tile")
        loops.append(part)
    builder.reorder(packer, [*loops, *unrolled, within])
    for loop in unrolled:
        builder.unroll(packer, loop)
    builder.vectorize(packer, within)


def supply_panels(
    gemm: Gemm, packer: Stage | None, panel: Loop, innermost: Loop | None, is_reused: bool
) -> None:
    """Packs each panel in the loop `panel`; or prefetches the next one, if rows reuse it."""
    builder, weights = gemm.builder, gemm.panel_operand.source.name
    if packer is not None:
        nest_packing(gemm, packer, gemm.unit.pack_at or panel)
        return
    is_streamed = gemm.has_packable_constant and is_reused
    if gemm.unit.streamed_by and weights in builder.nest.layouts:
        panel, is_streamed = gemm.unit.streamed_by, True
    if decoder := gemm.decoder:
        # Decoding fills the core's queue of instructions, so the loads alone do not run far ahead.
        weights, is_streamed = decoder.value.loads[0].source.name, True
        builder.do(steps.Inline(decoder.name))
    if innermost and is_streamed and builder.decide(f"{weights}.prefetch", True):
        stage, host = (builder.nest.owner(loop).name for loop in (innermost, panel))
        builder.do(steps.Prefetch(stage, innermost.name, weights, host, panel.name))
