"""One parallel loop on a team of threads, in steps that grow as the logarithm of its size.

Each member has a contiguous range of the tasks, so that it meets the same rows in kernel after
kernel. The members form a tree, with the caller at its root.

Starting. A range is posted *closed*. Whoever first comes to it, its member or a thief, opens it:
posts its children's ranges, wakes their workers, and fills in its own tasks.

Claiming. With a compare-and-swap, a member claims a quarter of what is left from the front of its
range. Then it steals from the back of the ranges 1, 2, 4, ... places on, so a slow core does less.
The caller goes through all the ranges while it waits, so no job needs any worker to wake.

Ending. Each member counts down its unfinished tasks and children. The job ends when the root's
count is zero.

A thread reads the job only *after* it has opened a range or claimed from one. The job cannot end
before that work is counted, so even a worker that slept through several jobs sees the right one.
"""

from __future__ import annotations

from kilnc.compiler.codegen.builder import Builder, Value
from kilnc.compiler.codegen.thread_pool import state
from kilnc.compiler.codegen.thread_pool.state import (
    CLOSED,
    UNIT_BITS,
    Functions,
    Job,
    Member,
    Range,
    member_number,
)
from kilnc.compiler.codegen.thread_pool.workers import spinning

FAN_OUT = 4  # Children of a member.


def run_job(builder: Builder) -> None:
    slot, team, task, call, arguments, count = builder.parameters
    grain = (count >> UNIT_BITS - 1) + 1
    values = task, call, arguments, count, grain, (count + grain - 1) // grain
    for field, value in zip(Job, values, strict=False):
        builder.store(value, state.job(slot, field))
    builder.call("@open_range", "void", [slot, team, 0])
    builder.call("@drain", "void", [slot, team, 0])
    unfinished = state.member(member_number(slot, 0), Member.UNFINISHED)

    def has_ended() -> Value:
        return builder.load(unfinished, order="acquire").equals(0)

    with spinning(builder, has_ended), builder.loop(1, Range(team).size) as victim:
        with builder.when(has_ended()):
            builder.ret()
        builder.call("@take_from", "void", [slot, team, 0, victim])


def open_range(builder: Builder) -> None:
    slot, word, index = builder.parameters
    team, units = Range(word), builder.load(state.job(slot, Job.UNITS))
    first, end = ((units * (index + more) + team.size - 1) // team.size for more in (0, 1))
    children = [(index * FAN_OUT + more).intrinsic("smin", team.size) for more in (1, 1 + FAN_OUT)]
    own = member_number(slot, index)
    builder.store(end - first + children[1] - children[0], state.member(own, Member.UNFINISHED))
    with builder.loop(*children) as child:
        number = member_number(slot, child)
        builder.store(word | CLOSED, state.member(number, Member.RANGE), "seq_cst")
        builder.call("@wake", "void", [team.base + child, number])
    builder.store(word | (end << UNIT_BITS) | first, state.member(own, Member.RANGE), "release")


def drain(builder: Builder) -> None:
    slot, team, me = builder.parameters
    size, distance = Range(team).size, builder.local(0)
    with builder.forever() as break_if:
        break_if((step := builder.load(distance)) >= size)
        victim = builder.select(me + step < size, me + step, me + step - size)
        builder.call("@take_from", "void", [slot, team, me, victim])
        builder.store((step * 2).intrinsic("smax", 1), distance)


def take_from(builder: Builder) -> None:
    """Member `me` runs tasks from the range of member `victim`, until none are left."""
    slot, team, me, victim = builder.parameters
    address = state.member(member_number(slot, victim), Member.RANGE)
    done, is_own = builder.local(0), me.equals(victim)

    def open_it() -> None:
        with builder.when(builder.compare_and_swap(address, found.word, team)):
            builder.call("@open_range", "void", [slot, team, victim])

    def claim() -> None:
        chunk = (found.end - found.next + 3) >> 2
        left = builder.select(is_own, found.word + chunk, found.word - (chunk << UNIT_BITS))
        with builder.when(builder.compare_and_swap(address, found.word, left)):
            first = builder.select(is_own, found.next, found.end - chunk)
            task, call, arguments = (
                builder.load(state.job(slot, at), "ptr")
                for at in (Job.TASK, Job.CALL, Job.ARGUMENTS)
            )
            grain, count = (builder.load(state.job(slot, at)) for at in (Job.GRAIN, Job.COUNT))
            end = ((first + chunk) * grain).intrinsic("smin", count)
            builder.call(task, "void", [call, arguments, first * grain, end, me])
            builder.store(builder.load(done) + chunk, done)

    with builder.forever() as break_if:
        found = Range(builder.load(address, order="acquire"))
        # In another team's job, this member's scratch memory may be another thread's.
        break_if(~found.team.word.equals(team) | ~(found.is_closed | (found.next < found.end)))
        builder.branch(found.is_closed, open_it, claim)
    with builder.when(builder.load(done) > 0):
        builder.call("@count_down", "void", [slot, victim, builder.load(done)])


def count_down(builder: Builder) -> None:
    slot, index, done = builder.parameters
    unfinished = state.member(member_number(slot, index), Member.UNFINISHED)
    with builder.when(builder.atomic("add", unfinished, 0 - done).equals(done) & (index > 0)):
        builder.call("@count_down", "void", [slot, (index - 1) // FAN_OUT, 1])


FUNCTIONS: Functions = {
    run_job: ("void", ["i64", "i64", "ptr", "ptr", "ptr", "i64"]),
    open_range: ("void", ["i64"] * 3),
    drain: ("void", ["i64"] * 3),
    take_from: ("void", ["i64"] * 4),
    count_down: ("void", ["i64"] * 3),
}
