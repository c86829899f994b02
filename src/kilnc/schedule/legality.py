"""The rules that a finished schedule must obey, which no single step can check."""

from __future__ import annotations

from itertools import takewhile

from kilnc.errors import ScheduleError
from kilnc.loops.ir import Kind
from kilnc.schedule.nest import Loop, Nest, Stage


def check_nest(nest: Nest) -> None:
    for stage in nest.stages:
        _check_loops(stage)
        _check_prefetches(nest, stage)
        if stage.site is not None:
            _check_site(nest, stage, stage.site)


def parallel_loops(stage: Stage) -> list[Loop]:
    return list(takewhile(lambda loop: loop.kind is Kind.PARALLEL, stage.loops))


def _check_loops(stage: Stage) -> None:
    tasks = parallel_loops(stage)
    for loop in stage.loops:
        where = f"Loop {loop.name!r} of {stage.name!r}"
        if loop.kind is Kind.VECTOR and (loop is not stage.loops[-1] or loop.prefetches):
            raise ScheduleError(f"{where} is vectorized, so nothing can go in it. Put it last.")
        if loop.kind is Kind.PARALLEL and (loop not in tasks or stage.site is not None):
            raise ScheduleError(f"{where} is parallel, so it must be outermost. Reorder it.")
        if loop in tasks and any(other.axis is loop.axis for other in tasks if other is not loop):
            raise ScheduleError(f"{where} shares its axis with another parallel loop. Keep one.")


def _check_prefetches(nest: Nest, stage: Stage) -> None:
    for loop in stage.loops:
        for tensor, ahead in loop.prefetches:
            where = f"Cannot prefetch {tensor!r} in loop {loop.name!r} of {stage.name!r}"
            if tensor not in nest.layouts or stage.access(tensor) is None:
                raise ScheduleError(f"{where}: it is no argument that the stage indexes directly.")
            if ahead and ahead not in nest.enclosing(loop)[:-1]:
                raise ScheduleError(f"{where} ahead of {ahead.name!r}, which is not further out.")


def _check_site(nest: Nest, stage: Stage, site: Loop) -> None:
    host = nest.owner(site)
    where = f"Cannot compute {stage.name!r} at loop {site.name!r} of {host.name!r}"
    if site.kind is Kind.VECTOR:
        raise ScheduleError(f"{where}, which is vectorized. Choose a loop further out.")
    for consumer in nest.consumers(stage):
        if consumer is not host and site not in nest.enclosing(consumer.site):
            raise ScheduleError(
                f"{where}: {consumer.name!r} reads it outside that loop. "
                f"Compute {consumer.name!r} there too, or {stage.name!r} further out."
            )
