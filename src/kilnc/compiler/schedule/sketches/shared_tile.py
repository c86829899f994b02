"""Stages that share an outer tile: softmax, norms, attention.

When each stage needs only the same few rows of those before it, one parallel loop runs them all,
and what passes between them never leaves the thread's cache.

    parallel for batch, chunk of rows:
      pack the operands that do not vary with the rows
      for block of rows:
        each stage in turn, scheduled by its own form

Long attention also goes by blocks of keys: see `key_blocks.py`.
"""

from __future__ import annotations

import itertools
import math

from kilnc import te
from kilnc.base import dims
from kilnc.base.dims import Dim, Variable
from kilnc.compiler import costs
from kilnc.compiler.schedule.bounds_inference import Correspondence, corresponding_axes
from kilnc.compiler.schedule.nest import Loop, Nest
from kilnc.compiler.schedule.sketches.accesses import in_storage_order
from kilnc.compiler.schedule.sketches.builder import ScheduleBuilder, SpecialCase, loop_of
from kilnc.compiler.schedule.sketches.contraction.gemm import match_gemm
from kilnc.compiler.schedule.sketches.contraction.loop_nest import add_gemv_variant
from kilnc.compiler.schedule.sketches.key_blocks import block_keys, choose_key_block
from kilnc.compiler.schedule.sketches.short_rows import may_be_short
from kilnc.compiler.schedule.sketches.units import Unit


def share_outer_tile(builder: ScheduleBuilder, units: list[Unit]) -> None:
    """Nests the units in common loops, if they have leading axes to share. Leaves the rest."""
    if len(units) < 2 or sum(map(builder.nest.is_output, builder.nest.stages)) > 1:
        return
    nest, output = builder.nest, units[-1].result
    same = corresponding_axes(nest, output, nest.stages[:-1])
    loops = in_storage_order(builder, output, output.loops)
    shared = [loop for loop in loops[:-1] if all(loop.axis in axes for axes in same.values())]
    if not shared:
        return
    shared.sort(key=lambda loop: not _in_every_operand(nest, same, loop.axis))
    *batch, row = shared
    has_gemm = not _in_every_operand(nest, same, row.axis)
    if has_gemm and any(_packs_each_row(builder, unit, same, row.axis) for unit in units):
        return
    is_likely = has_gemm or not _idles_threads(builder, shared)
    if not builder.decide(f"{output.name}.shared_tile", is_likely):
        return
    if has_gemm and _may_decode(builder, row.axis.extent):
        _add_decoding_variant(builder, row.axis.extent)
    if not has_gemm and len(shared) < len(loops):
        _add_long_row_variant(builder, loops[-1].axis.extent)
    builder.expect_many(
        row.axis.extent if has_gemm else dims.product(loop.axis.extent for loop in shared)
    )
    work = sum(te.cost(s.value) * builder.volume(s.axes + s.reduce_axes) for s in nest.stages)
    keys = choose_key_block(builder, units[-1]) if has_gemm else 0
    block = _block_rows(builder, units, shared, has_gemm, keys=keys)
    if builder.case and isinstance(few := builder.pinned(row.axis.extent), int):
        block = min(block, few)
    chunk = _chunk_rows(builder, shared, block, work, has_gemm)

    blocks, rows = builder.split(output, row, block, "block")
    chunks, blocks = builder.split(output, blocks, chunk // block, "chunk")
    outer = [*batch, chunks, blocks]
    builder.reorder(output, [*outer, rows, *(loop for loop in loops if loop not in shared)])
    if work >= costs.MIN_PARALLEL_WORK or builder.definition.sizes:
        builder.parallelize(output, outer[:-1])
    for unit in units:
        stage, axes = unit.result, same[unit.result]
        unit.pack_at = chunks if has_gemm else None
        unit.tile_extents = {axes[loop.axis]: 1 for loop in batch} | {axes[row.axis]: block}
        if stage is output:
            unit.outer = outer
        else:
            builder.compute_at(stage, blocks)
            unit.outer = [loop_of(stage, axes[loop.axis]) for loop in batch]
            first = [*unit.outer, loop_of(stage, axes[row.axis])]
            builder.reorder(stage, first + [loop for loop in stage.loops if loop not in first])
    if keys:
        block_keys(builder, units, keys)
    elif has_gemm:
        for is_gemm, run in itertools.groupby(units, _is_gemm):
            if not is_gemm:
                _group_rows(builder, list(run), same, shared)


def _idles_threads(builder: ScheduleBuilder, shared: list[Loop]) -> bool:
    """Whether rows are fewer than threads, and each has a large reduction that they could share."""
    rows = builder.volume(loop.axis for loop in shared)
    return rows < builder.target.threads and any(
        builder.volume(stage.axes) >= rows * costs.MANY_ROWS
        and builder.volume(stage.axes + stage.reduce_axes) >= costs.MIN_SPLIT_WORK / 2
        for stage in builder.nest.stages
        if stage.reduction
    )


def _may_decode(builder: ScheduleBuilder, rows: Dim) -> bool:
    """Whether one query may meet many keys, which are then better read in place than packed."""
    summed = (axis.extent for stage in builder.nest.stages for axis in stage.reduce_axes)
    return not set(dims.symbols(summed)) <= set(dims.symbols([rows]))


def _add_decoding_variant(builder: ScheduleBuilder, rows: Dim) -> None:
    """For one token, which has a row for each of the query heads that share keys."""
    tokens = dims.as_atom(rows // (math.gcd(*dims.terms(rows).values()) or 1))
    if isinstance(tokens, dims.Symbol):
        builder.special_cases.append(SpecialCase(dims.equal(tokens.dim, 1), {tokens.name: 1}))
    else:
        add_gemv_variant(builder, rows)


def _add_long_row_variant(builder: ScheduleBuilder, length: Dim) -> None:
    """Long rows may be too few to go in blocks, and would not stay in cache together.

    A length that is known to be long is planned for already.
    """
    if isinstance(size := dims.as_atom(length), dims.Symbol) and may_be_short(size):
        when = dims.at_least(length, costs.TASK_ROW)
        builder.special_cases.append(SpecialCase(when, {size.name: costs.TASK_ROW}))


def _packs_each_row(
    builder: ScheduleBuilder, unit: Unit, same: Correspondence, row: Variable
) -> bool:
    """Whether each row is a whole GEMM of its own, such as one image's convolution."""
    gemm = match_gemm(builder, unit)
    return gemm is not None and same[gemm.sums][row] in gemm.panel_operand.atoms


def _is_gemm(unit: Unit) -> bool:
    return unit.sums is not None and unit.sums.factors is not None


def _group_rows(
    builder: ScheduleBuilder, run: list[Unit], same: Correspondence, shared: list[Loop]
) -> None:
    """Stages between two GEMMs take a few rows at a time, which stay in the L1 cache."""
    *producers, host = run
    inside = {stage for unit in run for stage in (unit.result, unit.sums)}
    readers = {reader for unit in producers for reader in builder.nest.consumers(unit.result)}
    if not producers or not readers <= inside:
        return
    rows = _block_rows(builder, run, shared, has_gemm=False, role="group")
    row = loop_of(host.result, same[host.result][shared[-1].axis])
    group, _ = builder.split(host.result, row, rows, "group")
    host.outer = [*host.outer, group]
    for unit in run:
        unit.tile_extents[same[unit.result][shared[-1].axis]] = rows
    for unit in producers:
        builder.compute_at(unit.result, group)


def _in_every_operand(nest: Nest, same: Correspondence, axis: Variable) -> bool:
    """Whether `axis` is a batch axis. Tiling any other lets its rows share packed panels."""
    pairs = ((stage, stage.factors or ()) for stage in nest.stages)
    return all(same[stage][axis] in load.atoms for stage, pair in pairs for load in pair)


def _block_rows(
    builder: ScheduleBuilder,
    units: list[Unit],
    shared: list[Loop],
    has_gemm: bool,
    role: str = "block",
    keys: int = 0,
) -> int:
    rows = builder.estimate(shared[-1].axis.extent)
    stored = sum(
        builder.volume(unit.result.axes) * unit.result.tensor.dtype.bytes for unit in units
    )
    row_bytes = stored / builder.volume(loop.axis for loop in shared)
    if keys and (sums := units[-1].sums):
        row_bytes *= min(keys / builder.volume(sums.reduce_axes), 1)
    options: tuple[int, ...]
    if has_gemm:  # More rows reuse each panel more.
        room, options = builder.target.level2_bytes / 2, costs.SHARED_GEMM_ROWS
        if tall := _matrix_rows(builder):
            options = (2 * tall, 4 * tall)
    else:
        room, options = builder.target.level1_bytes / 4, costs.SHARED_REDUCTION_ROWS

    def cost(block: int) -> float:
        if block not in options:
            return math.inf  # Worth measuring, but not worth guessing.
        return 1 / min(block, rows) + (block * row_bytes > room) * block

    others = (options[0] // 2, options[-1] * 4 // 3, options[-1] * 2)
    return builder.choose(
        f"{units[-1].result.name}.{role}", sorted({*options, *others} - {0}), cost
    )


def _matrix_rows(builder: ScheduleBuilder) -> int:
    """The rows of an AMX tile, or 0 if no stage can use AMX."""
    dots = (
        builder.target.dot(pair[0].dtype, pair[1].dtype, stage.tensor.dtype, matrix=True)
        for stage in builder.nest.stages
        if (pair := stage.factors)
    )
    return max((dot.rows for dot in dots if dot), default=0)


def _chunk_rows(
    builder: ScheduleBuilder, shared: list[Loop], block: int, work: int, has_gemm: bool
) -> int:
    rows = builder.estimate(shared[-1].axis.extent)
    batch = builder.volume(loop.axis for loop in shared[:-1])
    row_work = work / (rows * batch)
    overhead = costs.CHUNK_PACKING_ROWS if has_gemm else costs.TASK_OVERHEAD / row_work
    blocks = math.ceil(rows / block)
    options = sorted(
        {math.ceil(blocks / parts) * block for parts in (1, 2, 3, 4, 6, 8, 16, 32, 64)}
    )

    def cost(chunk: int) -> float:
        parts = math.ceil(rows / chunk)
        return costs.makespan(batch * parts, rows / parts + overhead, builder.target.threads)

    chunk = builder.choose(f"{shared[-1].name}.chunk", options, cost)
    # Longer inputs than the typical one should not pay for more packing than they need to.
    return chunk * 2 if chunk >= rows and dims.symbols([shared[-1].axis.extent]) else chunk
