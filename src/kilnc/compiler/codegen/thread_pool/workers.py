"""The worker threads: starting them, and how they wait for work.

An idle worker spins on the range that it watches for 0.3 ms, and then polls between short naps.
After 2 ms, or soon after `rest`, it sleeps on a condition variable of its own.
Only a worker whose `ASLEEP` flag is set is signalled, so spinning ones cost no system call.
A caller waits for its job by spinning and napping, and never sleeps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kilnc.compiler.codegen import architectures
from kilnc.compiler.codegen.builder import Builder, Value
from kilnc.compiler.codegen.thread_pool import state
from kilnc.compiler.codegen.thread_pool.state import Functions, Member, Pool, Range, Worker, pool
from kilnc.runtime import abi

_AWAKE_NANOSECONDS = 2_000_000  # Outlasts a serial kernel, and the gap between back-to-back calls.
_CROWDED_NANOSECONDS = 50_000  # With several calls in progress, one may have taken its processor.
# After this long, the awaited thread may need this very core, so the wait goes on in short naps.
_NAP_AFTER_NANOSECONDS = 300_000
_SPINS_PER_CHECK = 64


@contextmanager
def spinning(builder: Builder, done: Callable[[], Value]) -> Iterator[Value]:
    """Spin until `done`. The body runs now and then, and gets the nanoseconds waited."""
    spins, since = builder.local(0), builder.alloca("i64")
    with builder.forever() as break_if:
        break_if(done())
        architectures.pause(builder)
        count = builder.load(spins) + 1
        builder.store(count, spins)
        with builder.when((count & _SPINS_PER_CHECK - 1).equals(0)):
            now = builder.call("@system.now", "i64", [])
            with builder.when(count.equals(_SPINS_PER_CHECK)):
                builder.store(now, since)
            waited = now - builder.load(since)
            with builder.when(waited > _NAP_AFTER_NANOSECONDS):
                builder.call("@system.nap", "void", [])
            yield waited


def _patience(builder: Builder) -> Value:
    """How long an idle worker stays awake."""
    is_crowded = state.calls_in_progress(builder) > 1
    awake = builder.select(is_crowded, _CROWDED_NANOSECONDS, _AWAKE_NANOSECONDS)
    return builder.select(state.read(builder, Pool.RESTING) > 0, 0, awake)


def work(builder: Builder) -> None:
    me = builder.load(builder.parameters[0].word(Worker.NUMBER - Worker.START))
    asleep, monitor = (state.worker(me, word) for word in (Worker.ASLEEP, Worker.MONITOR))
    with builder.when((processor := builder.load(state.worker(me, Worker.PROCESSOR))) > 0):
        builder.call("@system.pin", "void", [processor - 1])
    watched, found, woken = (builder.alloca("i64") for _ in range(3))

    def has_work() -> Value:
        number = builder.load(state.worker(me, Worker.WATCHED), order="seq_cst")
        word = builder.load(state.member(number, Member.RANGE), order="seq_cst")
        builder.store(number, watched)
        builder.store(word, found)
        return Range(word).has_work_for(me)

    with builder.forever():
        builder.store(0, woken)
        with (
            spinning(builder, lambda: has_work() | (builder.load(woken) > 0)) as waited,
            builder.when(waited >= _patience(builder)),
        ):
            # No wake-up is lost: `wake` comes after the range is stored, and then loads `ASLEEP`.
            builder.call("@system.lock", "void", [monitor])
            builder.store(1, asleep, "seq_cst")
            with builder.when(~has_work()):
                builder.call("@system.wait", "void", [monitor])
            builder.store(0, asleep, "seq_cst")
            builder.call("@system.unlock", "void", [monitor])
            builder.store(1, woken)
        own = Range(builder.load(found))
        with builder.when(own.has_work_for(me)):
            slot = builder.load(watched) // abi.MAX_THREADS
            builder.call("@drain", "void", [slot, own.team.word, me - own.base])


def wake(builder: Builder) -> None:
    """Makes a worker watch a member's range."""
    number, member = builder.parameters
    watched, asleep, monitor = (
        state.worker(number, word) for word in (Worker.WATCHED, Worker.ASLEEP, Worker.MONITOR)
    )
    with builder.when(~builder.load(watched, order="seq_cst").equals(member)):
        builder.store(member, watched, "seq_cst")
    with builder.when(builder.load(asleep, order="seq_cst") > 0):
        builder.call("@system.lock", "void", [monitor])
        builder.store(0, asleep, "seq_cst")  # Later jobs need not signal while the worker wakes.
        builder.call("@system.notify", "void", [monitor])
        builder.call("@system.unlock", "void", [monitor])


def start_workers(builder: Builder) -> None:
    """Returns how many of so many threads there are, counting one for a caller.

    That is fewer if the system refuses some, or while another caller is starting them.
    """
    (threads,) = builder.parameters
    started, lock = pool(builder, Pool.STARTED), pool(builder, Pool.STARTING)
    with (
        builder.when(builder.load(started, order="acquire") + 1 < threads),
        builder.when(builder.compare_and_swap(lock, 0, 1)),
    ):
        with builder.forever() as break_if:
            break_if((number := builder.load(started, order="acquire") + 1) >= threads)
            builder.call("@system.init_monitor", "void", [state.worker(number, Worker.MONITOR)])
            builder.store(builder.symbol("work"), start := state.worker(number, Worker.START))
            builder.store(number, state.worker(number, Worker.NUMBER))
            break_if(~builder.call("@system.start_thread", "i1", [start]))
            builder.store(number, started, "release")
        builder.store(0, lock, "release")
    builder.ret(threads.intrinsic("smin", builder.load(started, order="acquire") + 1))


def rest(builder: Builder) -> None:
    builder.store(1, pool(builder, Pool.RESTING), "monotonic")


def pin(builder: Builder) -> None:
    number, processor = builder.parameters
    builder.store(processor + 1, state.worker(number, Worker.PROCESSOR))


FUNCTIONS: Functions = {
    work: ("ptr", ["ptr"]),
    wake: ("void", ["i64", "i64"]),
    start_workers: ("i64", ["i64"]),
    rest: ("void", []),
    pin: ("void", ["i64", "i64"]),
}
