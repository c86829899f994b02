"""Measure MiniLM as a service: from a cold start, on many threads, and on a busy machine.

With `--compiles N`, measure instead the memory of a process that compiles and drops N small models.
"""

from __future__ import annotations

import argparse
import gc
import json
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from suite import DEFAULT_FOLDER, select

import kilnc
from kilnc.measure.accuracy import TOLERANCES, relative_error
from kilnc.measure.peers import start_peer

(MINILM,) = select(["minilm"])
CASES = {
    "same": "Compiling one model",
    "weights": "Compiling models with different weights",
    "shapes": "Compiling models of different shapes",
    "load": "Loading one .kiln file",
}
FIRST_RESULT = """
import json, sys, numpy, {runtime} as ort
options = ort.SessionOptions()
options.intra_op_num_threads = {threads}
session = ort.InferenceSession(sys.argv[1], options)
session.run(None, dict(numpy.load(sys.argv[2])))
print(json.dumps([x.split()[1] for x in open("/proc/self/status") if "VmHWM" in x]), flush=True)
"""


def resident_megabytes() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def first_result(runtime: str, model: Path, feeds: Path, threads: int) -> tuple[float, float]:
    code, start = FIRST_RESULT.format(runtime=runtime, threads=threads), time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-c", code, model, feeds], stdout=subprocess.PIPE
    ) as own:
        (kilobytes,) = json.loads(own.stdout.readline())
        return time.perf_counter() - start, int(kilobytes) * 1.024e-3


def cold_start(source: Path, saved: Path, threads: int) -> None:
    np.savez(feeds := saved.with_suffix(".npz"), **MINILM.feeds())
    files = {"kilnc": saved, "onnxruntime": source}
    rounds = [[first_result(*pair, feeds, threads) for pair in files.items()] for _ in range(11)]
    for name, (seconds, megabytes) in zip(files, np.median(rounds, axis=0), strict=True):
        print(f"To the first result, {name}: {seconds:.2f} s and {megabytes:.0f} MB")


def many_callers(source: Path, model: kilnc.Model, calls: int) -> None:
    feeds = [MINILM.feeds(batch, length) for batch in (1, 2, 3) for length in (1, 3, 8, 13, 20)]
    feeds.append(MINILM.feeds())
    expected = [start_peer("onnxruntime", source, one, 1)() for one in feeds]

    def is_right(number: int) -> bool:
        outputs = list(model.run(feeds[number % len(feeds)]).values())
        return relative_error(outputs, expected[number % len(feeds)]) <= TOLERANCES["f32"]

    right, memory = 0, []
    with ThreadPoolExecutor(8) as threads:
        for start in range(0, calls, calls // 5):
            right += sum(threads.map(is_right, range(start, start + calls // 5)))
            memory.append(f"{resident_megabytes():.1f}")
    print(
        f"Eight threads: {right} of {calls} calls right. MB after each fifth: {', '.join(memory)}"
    )


def many_loads(saved: Path, rounds: int) -> None:
    feeds, answers, memory = MINILM.feeds(1, 16), set(), []
    for done in range(1, rounds + 1):
        answers.add(next(iter(kilnc.load(saved).run(feeds).values())).tobytes())
        if done % (rounds // 5) == 0:
            memory.append(f"{resident_megabytes():.1f}")
    print(
        f"{rounds} loads: {len(answers)} distinct answer. MB after each fifth: {', '.join(memory)}"
    )


def small_model(seed: int, rows: int) -> tuple[onnx.ModelProto, np.ndarray]:
    weight = np.random.default_rng(seed).standard_normal((16, 16), np.float32)
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 20]>
        layer (float[{rows}, 16] x) => (float[{rows}, 16] y) {{ p = MatMul(x, w) y = Relu(p) }}
    """)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model, weight


def compile_and_drop(case: str, is_cached: bool, rounds: int, folder: str) -> None:
    os.environ.update(KILNC_CACHE_DIR=folder, KILNC_CACHE_MODELS=str(int(is_cached)))
    kilnc.compile(small_model(0, 4)[0]).save(saved := Path(folder, "small.kiln"))
    memory = []
    for done in range(1, rounds + 1):
        rows = done if case == "shapes" else 4
        source, weight = small_model(done if case == "weights" else 0, rows)
        model = kilnc.load(saved) if case == "load" else kilnc.compile(source)
        x = np.ones((rows, 16), np.float32)
        np.testing.assert_allclose(model.run({"x": x})["y"], (x @ weight).clip(0), atol=1e-4)
        del model
        if done % (rounds // 5) == 0:
            memory.append(resident_megabytes())
    growth = (memory[-1] - memory[2]) * 1e3 / (rounds // 5 * 2)
    print(
        f"{CASES[case]}, model cache {'on' if is_cached else 'off'}. MB after each fifth: "
        f"{', '.join(f'{x:.1f}' for x in memory)}. In the last two: {growth:.1f} KB a round"
    )


def many_compiles(cases: list[str], rounds: int) -> None:
    """Each case has a process and a cache of its own, so none reuses what another has freed."""
    for case in cases:
        for is_cached in (True, False) if case in ("same", "weights") else (True,):
            with (
                tempfile.TemporaryDirectory() as folder,
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
            ):
                process.submit(compile_and_drop, case, is_cached, rounds, folder).result()


def idling(model: kilnc.Model, seconds: float = 3) -> None:
    model.run(MINILM.feeds())
    before = time.process_time()
    time.sleep(seconds)
    print(f"Idle after a call: {(time.process_time() - before) / seconds:.2%} of a core")


def mean_seconds(call: partial, seconds: float = 1) -> float:
    """The mean time of a call. The median would hide the calls that wait for a core."""
    time.sleep(0.2)
    call()
    start, calls = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < seconds:
        call()
        calls += 1
    return spent / calls


def busy_machine(source: Path, model: kilnc.Model) -> None:
    feeds, slowdowns = MINILM.feeds(), []
    peer = start_peer("onnxruntime", source, feeds, model.threads)
    calls = {"kilnc": partial(model.run, feeds), "onnxruntime": partial(peer)}
    for _ in range(7):
        quiet = list(map(mean_seconds, calls.values()))
        with ExitStack() as stack:
            for _ in range(2 * len(os.sched_getaffinity(0))):
                rival = stack.enter_context(
                    subprocess.Popen([sys.executable, "-c", "while 1: pass"])
                )
                stack.callback(rival.kill)
            slowdowns.append(np.divide(list(map(mean_seconds, calls.values())), quiet))
    for name, own in zip(calls, np.transpose(slowdowns), strict=True):
        print(f"Among busy processes, {name} is {statistics.median(own):.2f}x slower")


def stopping_and_trimming(model: kilnc.Model) -> None:
    """A batch that would take about 30 s is stopped after 3 s, in each of the two ways."""
    steps = model.natives[0].time_steps(MINILM.feeds(8, 512))[0]
    scale = round(30 / sum(steps))
    session, feeds = kilnc.InferenceSession(model), MINILM.feeds(8 * scale, 512)
    model.trim()
    before = resident_megabytes()
    for name in "RunOptions.terminate", "Ctrl-C":
        options, interrupt = kilnc.RunOptions(), partial(signal.raise_signal, signal.SIGINT)
        stop = interrupt if name == "Ctrl-C" else partial(setattr, options, "terminate", True)
        threading.Timer(3, stop).start()
        with suppress(kilnc.CancelledError, KeyboardInterrupt):
            start = time.perf_counter()
            session.run(None, feeds, options)
        print(f"{name} stops a call of 30 s after {time.perf_counter() - start - 3:.2f} s", end="")
        print(f"; its longest kernel takes {max(steps) * scale:.2f} s")
    model.run(MINILM.feeds(64, 512))
    grown = resident_megabytes()
    model.trim()
    trimmed = resident_megabytes()
    print(f"Resident MB: {before:.0f}, {grown:.0f} after large calls, {trimmed:.0f} after trim()")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--compiles", type=int, metavar="N")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    if arguments.compiles:
        many_compiles(arguments.cases, arguments.compiles)
        return
    source = MINILM.path(arguments.folder)
    with tempfile.TemporaryDirectory() as scratch:
        kilnc.compile(source).save(saved := Path(scratch, "minilm.kiln"))
        model = kilnc.load(saved)
        cold_start(source, saved, model.threads)
        idling(model)
        stopping_and_trimming(model)
        many_loads(saved, 200)
        many_callers(source, model, arguments.calls)
        busy_machine(source, model)


if __name__ == "__main__":
    main()
