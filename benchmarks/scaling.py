"""Simulate the suite on more threads than this machine has. These are predictions, not timings.

Each task of each parallel loop is divided as the pool would divide it, and timed on one thread,
inside a real call, while another core runs the same model. The pool's opening, claiming and
stealing are then played through. A level of its tree costs what an empty loop costs here on two
threads, and no kernel moves its bytes faster than `--bandwidth`. The prediction for two threads is
checked against a measurement.
"""

from __future__ import annotations

import argparse
import ctypes
import heapq
import math
import statistics
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
from suite import DEFAULT_FOLDER, select

import kilnc
from kilnc.base import dims
from kilnc.base.target import find_target
from kilnc.compiler.codegen import machine
from kilnc.compiler.codegen.thread_pool.jobs import FAN_OUT
from kilnc.measure.profile import summary
from kilnc.measure.timer import time_calls
from kilnc.runtime import NativeModel, abi
from kilnc.runtime.arena import words
from kilnc.runtime.native.loader import Library

WORD = ctypes.c_int64
LAUNCH = ctypes.CFUNCTYPE(None, *[WORD] * 6)
EMPTY_LOOPS = 10_000
CHECKED = 16  # Threads, for which no kernel should have too few tasks.


@cache
def probes() -> Library:
    """Native, since a call from Python would take longer than many tasks do."""
    module = machine.new_module(target := find_target())

    def runtime(call, entry):
        return call.builder.load(call.builder.load(call, "ptr").word(entry), "ptr")

    with module.function("time_tasks", "void", ["ptr"] * 4 + ["i64"], linkage="") as builder:
        call, task, arguments, clocks, count = builder.parameters
        now = runtime(call, abi.Runtime.NOW)
        builder.store(builder.call(now, "i64", []), clocks)
        with builder.loop(0, count) as at:
            builder.call(task, "void", [call, arguments, at, at + 1, 0])
            builder.store(builder.call(now, "i64", []), clocks.word(at + 1))
    with module.function("idle", "void", ["ptr", "ptr", "i64", "i64", "i64"], linkage=""):
        pass
    with module.function("empty_loops", "void", ["ptr"], linkage="") as builder:
        (call,) = builder.parameters
        builder.call(runtime(call, abi.Runtime.ENTER), "void", [call])
        with builder.loop(0, EMPTY_LOOPS):
            job = [call, builder.symbol("idle"), call, 8, 2, 1]
            builder.call(runtime(call, abi.Runtime.LAUNCH), "void", job)
        builder.call(runtime(call, abi.Runtime.LEAVE), "void", [call])
    return Library([machine.object_code(module, target)], "time_tasks", "idle", "empty_loops")


def probe(name: str, *arguments: int) -> None:
    ctypes.CFUNCTYPE(None, *[WORD] * len(arguments))(probes().symbols[name])(*arguments)


def task_seconds(call: int, task: int, arguments: int, count: int) -> np.ndarray:
    probe("time_tasks", call, task, arguments, ctypes.addressof(clocks := words(count + 1)), count)
    return np.diff(clocks) * 1e-9


@dataclass
class Loop:
    step: int
    team: int
    tasks: np.ndarray  # Seconds.


def record(model: NativeModel, feeds: dict, threads: int) -> tuple[list[Loop], np.ndarray]:
    """One call's parallel loops, as so many threads would get them, and each step's seconds."""
    (workspace,), loops = model._workspaces.idle, []
    table = words(len(abi.Runtime))
    ctypes.memmove(table, pool := workspace.call[abi.Call.RUNTIME], ctypes.sizeof(table))
    timer = np.median(task_seconds(workspace.address, probes().symbols["idle"], 0, 1000))

    @LAUNCH
    def launch(call: int, task: int, arguments: int, count: int, useful: int, most: int) -> None:
        team = max(min(threads, useful, count * most), 1)
        parts = max(min(math.ceil((team - 1) * abi.TASKS_PER_WORKER / max(count, 1)), most), 1)
        workspace.call[abi.Call.PARTS] = parts
        tasks = task_seconds(call, task, arguments, count * parts) - timer
        clocks = (WORD * len(model.variant["steps"])).from_address(
            workspace.call[abi.Call.CLOCKS] + 8
        )
        loops.append(Loop(np.count_nonzero(clocks), team, tasks))

    table[abi.Runtime.LAUNCH] = ctypes.cast(launch, ctypes.c_void_p).value
    workspace.call[abi.Call.RUNTIME] = ctypes.addressof(table)
    seconds = np.array(model.time_steps(feeds)[0])
    workspace.call[abi.Call.RUNTIME] = pool
    return loops, seconds


def makespan(loop: Loop, level: float) -> float:
    """`level` is the seconds to start a member's children, and to hear that they have ended."""
    size, sums = loop.team, np.concatenate([[0], np.cumsum(loop.tasks)])
    if size == 1:
        return sums[-1]
    bounds = [math.ceil(len(loop.tasks) * member / size) for member in range(size + 1)]
    ranges = [[bounds[member], bounds[member + 1]] for member in range(size)]
    depths = [0]
    for member in range(1, size):
        depths.append(depths[(member - 1) // FAN_OUT] + 1)
    distances = [0, *(1 << shift for shift in range((size - 1).bit_length()))]
    victims = [[(member + x) % size for x in distances] for member in range(size)]
    victims[0] += range(size)
    free, end = [(depth * level / 2, member) for member, depth in enumerate(depths)], 0.0
    while free:
        time, member = heapq.heappop(free)
        victim = next((x for x in victims[member] if ranges[x][0] < ranges[x][1]), None)
        if victim is None:
            continue
        (first, last), is_own = ranges[victim], victim == member
        chunk = math.ceil((last - first) / 4)
        start = first if is_own else last - chunk
        ranges[victim] = [first + chunk, last] if is_own else [first, start]
        time += sums[start + chunk] - sums[start] + (not is_own) * level / 4
        end = max(end, time + depths[victim] * level / 2)
        heapq.heappush(free, (time, member))
    return end


@contextmanager
def beside(call: Callable[[], object]) -> Iterator[None]:
    """Another core keeps calling, and so competes for the shared cache and for memory."""
    stop = threading.Event()

    def keep_calling() -> None:
        while not stop.is_set():
            call()

    (thread := threading.Thread(target=keep_calling)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def predict(
    model: NativeModel, feeds: dict, threads: int, level: float, bandwidth: float
) -> tuple[float, dict[int, int]]:
    """The seconds for a call, and the threads that each step can use."""
    (loops, seconds), teams = record(model, feeds, threads), {}
    seconds[[loop.step for loop in loops]] = 0
    for loop in loops:
        seconds[loop.step] += makespan(loop, level)
        teams[loop.step] = max(loop.team, teams.get(loop.step, 1))
    moved = np.array([dims.decode(step.get("bytes", 0)) for step in model.variant["steps"]])
    return np.maximum(seconds, moved / bandwidth).sum(), teams


def starved(
    model: NativeModel, alone: np.ndarray, teams: dict[int, int], threads: int
) -> list[str]:
    """The kernels above 2% of the time that have fewer tasks than threads."""
    shares, least = Counter(), {}
    for at, step in enumerate(model.variant["steps"]):
        if step["kind"] == "launch":
            shares[step["kernel"]] += alone[at] / alone.sum()
            least[step["kernel"]] = min(teams.get(at, 1), least.get(step["kernel"], threads))
    names = [summary(kernel["operators"]) for kernel in model.variant["kernels"]]
    few = (x for x, share in shares.items() if share > 0.02 and least[x] < threads)
    return [f"{names[x]} ({shares[x]:.0%}, {least[x]} tasks)" for x in few]


def simulate(path: Path, feeds: dict, arguments: argparse.Namespace) -> str:
    model = kilnc.compile(path, {name: array.shape for name, array in feeds.items()}).natives[0]
    single, rival = NativeModel(model.artifact, 1), NativeModel(model.artifact, 1)
    model.run(feeds), single.run(feeds)
    (workspace,) = model._workspaces.idle
    level = time_calls(partial(probe, "empty_loops", workspace.address)) / EMPTY_LOOPS
    errors, gains, teams = [], {threads: [] for threads in arguments.threads}, {}
    for _ in range(arguments.rounds):  # The machine's speed drifts, so only ratios are kept.
        alone = np.array(single.time_steps(feeds)[0])
        with beside(partial(rival.run, feeds)):
            for threads in [*({*arguments.threads, CHECKED} - {2}), 2]:
                seconds, teams[threads] = predict(
                    single, feeds, threads, level, arguments.bandwidth * 1e9
                )
                gains.get(threads, []).append(alone.sum() / seconds)
        errors.append(seconds / time_calls(partial(model.run, feeds), 0.2))
    checks = f"{level * 1e6:.2f}", f"{statistics.median(errors):.2f}"
    cells = (f"{(gain := statistics.median(x)):.1f} ({gain / n:.0%})" for n, x in gains.items())
    few = starved(single, alone, teams[CHECKED], CHECKED)
    return " | ".join([*checks, *cells, "; ".join(few) or "None"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="default: the whole suite")
    parser.add_argument("--threads", type=int, nargs="+", default=[4, 16, 64])
    parser.add_argument("--bandwidth", type=float, default=200, help="GB/s of the simulated socket")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER)
    arguments = parser.parse_args()
    counts = " | ".join(f"Simulated speedup at {threads}" for threads in arguments.threads)
    print(f"| Model | Empty loop, us | Predicted/measured at 2 | {counts} | Too few tasks at 16 |")
    print("|---" * (4 + len(arguments.threads)) + "|")
    for entry in select(arguments.models):
        row = simulate(entry.path(arguments.folder), entry.feeds(), arguments)
        print(f"| {entry.name} | {row} |", flush=True)


if __name__ == "__main__":
    main()
