"""The rules that a finished schedule must obey, which no single step can check."""

from __future__ import annotations

from itertools import dropwhile, takewhile

from kilnc import te
from kilnc.base import dims, dtypes
from kilnc.base.errors import ScheduleError
from kilnc.compiler.schedule.nest import Loop, Nest, Stage
from kilnc.ir.loops.ir import Kind


def check_nest(nest: Nest) -> None:
    for stage in nest.stages:
        _check_loops(stage)
        _check_prefetches(nest, stage)
        _check_threads(nest, stage)
        if stage.window and stage.window not in nest.enclosing(stage.site):
            raise ScheduleError(
                f"{stage.name!r} reduces one part of the keys, so it must be computed inside "
                f"loop {stage.window.name!r} of {nest.owner(stage.window).name!r}."
            )
        if stage.site is not None:
            _check_site(nest, stage, stage.site)


def check_whole_runs(stage: Stage, loop: Loop, term: dims.Variable, value: te.Expr) -> None:
    """Summable weights are known to fit in 16 bits only in aligned runs along one axis.

    `term` counts the tensorized `loop`, and `value` is the stage's product in terms of it.
    """
    for load in value.loads:
        if load.dtype is dtypes.summable_int7 and term.extent == dtypes.SUMMABLE_RUN:
            starts = [index - term.dim for index in load.indices if term in dims.atoms(index)]
            if len(starts) != 1 or not dims.is_multiple(starts[0], dtypes.SUMMABLE_RUN):
                raise ScheduleError(
                    f"Cannot tensorize loop {loop.name!r} of {stage.name!r}: its 16-bit sums could "
                    f"overflow. Split the channels of {load.source.name!r} by multiples of "
                    f"{dtypes.SUMMABLE_RUN}, and keep them innermost."
                )


def parallel_loops(stage: Stage) -> list[Loop]:
    return list(takewhile(lambda loop: loop.kind is Kind.PARALLEL, stage.loops))


def divisible_loops(nest: Nest, root: Stage) -> list[Loop]:
    """The serial loops of a task that could be parallel too, and that hold all its reductions.

    What is computed outside such a loop, as a packed panel is, would be repeated by each thread.
    """
    sums = [x for x in nest.stages if x.reduction and root.loops[0] in nest.enclosing(x.site)]
    inner = root.loops[len(parallel_loops(root)) :] if sums else []
    free = takewhile(
        lambda x: x.kind is Kind.SERIAL and not root.reduces(x) and not x.window, inner
    )
    homes = [nest.enclosing(nest.home(stage)) for stage in sums]
    return [loop for loop in free if all(loop in around for around in homes)]


def _check_loops(stage: Stage) -> None:
    tasks = parallel_loops(stage)
    outside = list(dropwhile(lambda x: stage.reduces(x) or x.kind.is_static, stage.loops[:0:-1]))
    # A tile of a GPU's threads is rescaled in place, and any other as its registers are loaded.
    if stage.rescale is not None and not stage.thread_loops and any(map(stage.reduces, outside)):
        raise ScheduleError(f"{stage.name!r} is rescaled, so its sum can have one outer loop only.")
    for loop in stage.loops:
        where = f"Loop {loop.name!r} of {stage.name!r}"
        if loop.kind is Kind.VECTOR and (loop is not stage.loops[-1] or loop.prefetches):
            raise ScheduleError(f"{where} is vectorized, so nothing can go in it. Put it last.")
        if loop.kind is Kind.PARALLEL and (loop not in tasks or stage.site is not None):
            raise ScheduleError(f"{where} is parallel, so it must be outermost. Reorder it.")
        if loop in tasks and any(other.axis is loop.axis for other in tasks if other is not loop):
            raise ScheduleError(f"{where} shares its axis with another parallel loop. Keep one.")


def _check_threads(nest: Nest, stage: Stage) -> None:
    if (lane := stage.warp_loop) is not None:
        inside = list(dropwhile(lambda loop: not stage.reduces(loop), stage.loops))
        hosts = any(other.site in inside for other in nest.stages)
        is_alone = [loop for loop in inside if loop.kind is Kind.THREAD] == [lane]
        if hosts or not is_alone or not all(map(stage.reduces, inside)):
            raise ScheduleError(
                f"A warp shares loop {lane.name!r} of {stage.name!r}, so that stage's reduction "
                "loops must come last. Bind no other of them, and compute no stage in them."
            )
    if stage.site is not None and nest.is_private(stage):
        host = nest.owner(stage.site)
        later = host.loops[host.loops.index(stage.site) + 1 :]
        if stage.thread_loops or any(loop.kind is Kind.THREAD for loop in later):
            raise ScheduleError(
                f"Cannot compute {stage.name!r} among loops that are bound to threads. Compute it "
                "outside them all, for the block, or unbound and inside them all, for one thread."
            )
    for loop in (loop for loop in stage.loops if loop.depth > 1):
        attached = [copy for copy in nest.stages if copy.site is loop]
        is_chain = any(reader in attached for copy in attached for reader in nest.consumers(copy))
        shares = any(one.thread_loops for one in nest.stages)
        is_plain = loop.kind is Kind.SERIAL and attached and not any(g.reduction for g in attached)
        if is_chain or not (is_plain and shares) or nest.is_private(attached[0]):
            raise ScheduleError(
                f"Cannot pipeline loop {loop.name!r} of {stage.name!r}. It must be a serial loop "
                "outside the bound ones, with copies computed in it that do not read one another."
            )


def _check_prefetches(nest: Nest, stage: Stage) -> None:
    for loop in stage.loops:
        for tensor, ahead in loop.prefetches:
            where = f"Cannot prefetch {tensor!r} in loop {loop.name!r} of {stage.name!r}"
            if tensor not in nest.layouts or stage.access(tensor) is None:
                raise ScheduleError(f"{where}: name an argument that the stage indexes directly.")
            if ahead and ahead not in nest.enclosing(loop)[:-1]:
                raise ScheduleError(
                    f"{where} ahead of {ahead.name!r}, which must be an outer loop."
                )


def _check_site(nest: Nest, stage: Stage, site: Loop) -> None:
    host = nest.owner(site)
    where = f"Cannot compute {stage.name!r} at loop {site.name!r} of {host.name!r}"
    if site.kind is Kind.VECTOR:
        raise ScheduleError(f"{where}, which is vectorized. Choose a loop further out.")
    for consumer in nest.consumers(stage):
        is_inside = consumer is host or site in nest.enclosing(consumer.site)
        if not (is_inside or (stage.carry and consumer is nest.owner(host.site or site))):
            raise ScheduleError(
                f"{where}: {consumer.name!r} reads it outside that loop. "
                f"Compute {consumer.name!r} there too, or {stage.name!r} further out."
            )
