"""Sketches: rules that match the form of a kernel and schedule it, leaving numbers to a chooser.

A sketch that returns False has not matched, and has taken no step. `units.py` first cuts the kernel
into the pieces that sketches match. `contraction/` has the GEMM microkernel and its blocking.
"""

from __future__ import annotations

from kilnc.compiler.schedule.sketches.builder import Chooser, ScheduleBuilder
from kilnc.compiler.schedule.sketches.contraction.loop_nest import sketch_contraction
from kilnc.compiler.schedule.sketches.decoding_attention import split_context
from kilnc.compiler.schedule.sketches.elementwise import sketch_elementwise
from kilnc.compiler.schedule.sketches.gpu import sketch_for_gpu
from kilnc.compiler.schedule.sketches.key_blocks import run_softmax_online
from kilnc.compiler.schedule.sketches.scatter import sketch_scatter
from kilnc.compiler.schedule.sketches.shared_tile import share_outer_tile
from kilnc.compiler.schedule.sketches.short_rows import ask_for_short_rows
from kilnc.compiler.schedule.sketches.split_reductions import split_long_reductions
from kilnc.compiler.schedule.sketches.transforms import sketch_transform
from kilnc.compiler.schedule.sketches.transposes import sketch_transpose
from kilnc.compiler.schedule.sketches.units import form_units, inline_stages

__all__ = ["Chooser", "ScheduleBuilder", "sketch"]


def sketch(builder: ScheduleBuilder) -> None:
    inline_stages(builder)
    if builder.target.gpu:
        sketch_for_gpu(builder)
    else:
        _sketch_for_cpu(builder)


def _sketch_for_cpu(builder: ScheduleBuilder) -> None:
    if sketch_scatter(builder):
        return
    is_split = split_long_reductions(builder)
    ask_for_short_rows(builder)
    has_short_rows = builder.case is not None and builder.case.short is not None
    units = form_units(builder)
    if parts := split_context(builder, units):
        units = parts
    elif not (is_split or has_short_rows):
        if sketch_transform(builder, units):
            return
        share_outer_tile(builder, units)
    for unit in units:
        if has_short_rows or not (
            sketch_contraction(builder, unit) or sketch_transpose(builder, unit)
        ):
            sketch_elementwise(builder, unit)
    if units and units[-1].depth_block:
        for stage in run_softmax_online(builder, units[-1]):
            _, lanes = builder.split(stage, stage.loops[-1], builder.target.lanes, "tile")
            builder.vectorize(stage, lanes)
