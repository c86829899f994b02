"""Sharing the processors among calls, and letting a caller cancel one.

A call counts as one thread until its first parallel loop, when it takes a *slot*. The calls with
slots divide the other processors evenly, in the slots' order. So a call keeps its workers, and they
their rows, for as long as the same calls are in progress. Nothing but speed rests on that: where
two calls both claim a worker, it serves one, and the other's threads take over its tasks.
"""

from __future__ import annotations

from kilnc.compiler.codegen.builder import Builder, Operand, Value
from kilnc.compiler.codegen.thread_pool import state
from kilnc.compiler.codegen.thread_pool.state import (
    Functions,
    Member,
    Pool,
    Range,
    Worker,
    pool,
    read,
)
from kilnc.runtime import abi
from kilnc.runtime.abi import Call

_SOLO = -1  # As `Call.SLOT`, which is 0 between calls, and otherwise one more than the slot.
_CROWD_NANOSECONDS = 2_000_000
_POLL_NANOSECONDS = 100_000_000  # Each poll may wait 5 ms for the GIL.


def now(builder: Builder) -> None:
    builder.ret(builder.call("@system.now", "i64", []))


def enter(builder: Builder) -> None:
    (call,) = builder.parameters
    builder.atomic("add", pool(builder, Pool.SOLO_CALLS), 1)
    builder.store(_SOLO, call.word(Call.SLOT))
    builder.store(0, call.word(Call.POLL_AT))
    builder.call("@note_crowd", "void", [])


def leave(builder: Builder) -> None:
    (call,) = builder.parameters
    builder.call("@note_crowd", "void", [])
    slot = builder.load(call.word(Call.SLOT))
    builder.store(0, call.word(Call.SLOT))
    builder.branch(
        slot.equals(_SOLO),
        lambda: builder.atomic("add", pool(builder, Pool.SOLO_CALLS), -1),
        lambda: builder.atomic(
            "and", pool(builder, Pool.SLOTS_TAKEN), ~(builder.constant(1) << slot - 1)
        ),
    )


def note_crowd(builder: Builder) -> None:
    """A caller who is between two calls will need a core again at once, so one is kept free."""
    with builder.when((calls := state.calls_in_progress(builder)) > 1):
        time = builder.call("@system.now", "i64", [])
        with builder.when(
            (calls >= read(builder, Pool.CROWD)) | (time > read(builder, Pool.CROWD_UNTIL))
        ):
            builder.store(calls, pool(builder, Pool.CROWD), "monotonic")
            builder.store(time + _CROWD_NANOSECONDS, pool(builder, Pool.CROWD_UNTIL), "monotonic")


def _update(word: Value, value: Operand) -> None:
    """A needless store would take the cache line from all its readers."""
    with word.builder.when(~word.builder.load(word, order="monotonic").equals(value)):
        word.builder.store(value, word, "monotonic")


def _take_slot(builder: Builder, call: Value) -> None:
    """If all are taken, the call stays solo."""
    with builder.forever() as break_if:
        break_if(builder.load(call.word(Call.SLOT)) > 0)
        taken = read(builder, Pool.SLOTS_TAKEN)
        break_if(taken.equals(-1))
        free = ~taken & taken + 1
        with builder.when(
            builder.compare_and_swap(pool(builder, Pool.SLOTS_TAKEN), taken, taken | free)
        ):
            builder.store((free - 1).intrinsic("ctpop") + 1, call.word(Call.SLOT))
            builder.atomic("add", pool(builder, Pool.SOLO_CALLS), -1)


def _share(builder: Builder, call: Value, slot: Value) -> tuple[Value, Value]:
    """The first of this call's processors, which is the caller's own, and how many it has."""
    taken = read(builder, Pool.SLOTS_TAKEN)
    with (
        builder.when(read(builder, Pool.CROWD) > 0),
        builder.when(builder.call("@system.now", "i64", []) > read(builder, Pool.CROWD_UNTIL)),
    ):
        builder.store(0, pool(builder, Pool.CROWD), "monotonic")
    sharing = taken.intrinsic("ctpop").intrinsic("smax", 1)
    alone = (read(builder, Pool.CROWD) - sharing).intrinsic("smax", read(builder, Pool.SOLO_CALLS))
    usual, asked = (builder.load(call.word(word)) for word in (Call.PROCESSORS, Call.THREADS))
    free = (usual.intrinsic("smax", asked) - alone.intrinsic("smax", 0)).intrinsic("smax", 1)
    rank = (taken & (builder.constant(1) << slot) - 1).intrinsic("ctpop")
    base, end = (free * (rank + more) // sharing for more in (0, 1))
    return base, end.intrinsic("smin", free) - base


def launch(builder: Builder) -> None:
    call, task, arguments, count, useful, most_parts = builder.parameters
    with builder.when(builder.load(call.word(Call.SLOT)).equals(0)):  # No driver has entered.
        builder.call("@enter", "void", [call])
        builder.call("@launch", "void", builder.parameters)
        builder.call("@leave", "void", [call])
        builder.ret()
    wanted = builder.load(call.word(Call.THREADS)).intrinsic("smin", useful)
    team = Range(
        builder.call("@form_team", "i64", [call, wanted.intrinsic("smin", count * most_parts)])
    )
    with builder.when(team.size < 2):
        _update(call.word(Call.PARTS), 1)
        builder.call(task, "void", [call, arguments, 0, count, 0])
        builder.ret()
    enough = ((team.size - 1) * abi.TASKS_PER_WORKER + count - 1) // count
    _update(call.word(Call.PARTS), parts := enough.intrinsic("smin", most_parts))
    _update(pool(builder, Pool.RESTING), 0)
    slot = builder.load(call.word(Call.SLOT)) - 1
    builder.call("@run_job", "void", [slot, team.word, task, call, arguments, count * parts])


def form_team(builder: Builder) -> None:
    """Returns a team of at most so many threads, or zero."""
    (call, wanted), none = builder.parameters, builder.constant(0)
    builder.return_if(wanted < 2, none)
    _take_slot(builder, call)
    builder.return_if((slot := builder.load(call.word(Call.SLOT)) - 1) < 0, none)
    base, share = _share(builder, call, slot)
    builder.return_if(share < 2, none)
    end = builder.call("@start_workers", "i64", [base + wanted.intrinsic("smin", share)])
    builder.ret(Range.of_team(base, (end - base).intrinsic("smax", 0)).word)


def parallel_for(builder: Builder) -> None:
    builder.call("@launch", "void", [*builder.parameters, abi.MAX_THREADS, 1])


def is_cancelled(builder: Builder) -> None:
    (call,) = builder.parameters
    time = builder.call("@system.coarse_now", "i64", [])
    due = builder.load(call.word(Call.POLL_AT))
    builder.return_if(time < due, builder.constant(0))
    builder.store(time + _POLL_NANOSECONDS, call.word(Call.POLL_AT))
    builder.return_if(due.equals(0), builder.constant(0))
    builder.ret(
        builder.call("@system.call_back", "i64", [builder.load(call.word(Call.POLL), "ptr")])
    )


def forget_threads(builder: Builder) -> None:
    """Only a taken slot can have a job in progress."""
    taken = read(builder, Pool.SLOTS_TAKEN)
    with builder.loop(0, abi.MAX_THREADS) as number:
        for word in Worker.ASLEEP, Worker.PROCESSOR:
            builder.store(0, state.worker(number, word))
        with builder.loop(0, state.SLOTS) as slot, builder.when(((taken >> slot) & 1) > 0):
            builder.store(0, state.member(state.member_number(slot, number), Member.RANGE))
    for field in Pool.SLOTS_TAKEN, Pool.SOLO_CALLS, Pool.CROWD, Pool.STARTED, Pool.STARTING:
        builder.store(0, pool(builder, field))


FUNCTIONS: Functions = {
    now: ("i64", []),
    enter: ("void", ["ptr"]),
    note_crowd: ("void", []),
    leave: ("void", ["ptr"]),
    launch: ("void", ["ptr", "ptr", "ptr", "i64", "i64", "i64"]),
    form_team: ("i64", ["ptr", "i64"]),
    parallel_for: ("void", ["ptr", "ptr", "ptr", "i64"]),
    is_cancelled: ("i64", ["ptr"]),
    forget_threads: ("void", []),
}
