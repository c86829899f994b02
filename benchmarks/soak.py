"""Soak the thread pool: far more threads than cores, several callers, forks and cancellations.

Every answer must equal that of one thread, bit for bit. A hang ends the run with all the stacks.
"""

from __future__ import annotations

import argparse
import faulthandler
import os
import signal
import threading
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx

import kilnc
from kilnc.runtime.native import thread_pool

HANG_SECONDS = 120
ROWS = 40, 130, 700, 2000  # From a team of a few threads to all of them.
STEPS = 1, 7, 60
MODEL = """<ir_version: 10, opset_import: ["": 21]>
soak (int64 steps, float[rows,16] x, float[16,16] w) => (float[rows,16] y) {
  y = Loop(steps, , x) <body =
    step (int64 i, bool on, float[rows,16] a) => (bool more, float[rows,16] b) {
      more = Identity(on)  product = MatMul(a, w)  b = Sin(product) }>
}"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=1_000_000)
    parser.add_argument("--threads", type=int, default=64)
    parser.add_argument("--callers", type=int, default=3)
    arguments = parser.parse_args()
    thread_pool.available_processors = lambda: arguments.threads
    warnings.filterwarnings("ignore", ".*fork.*", DeprecationWarning)
    proto, random = onnx.parser.parse_model(MODEL), np.random.default_rng(0)
    session, alone = kilnc.InferenceSession(proto), kilnc.InferenceSession(proto, threads=1)
    w = random.standard_normal((16, 16), np.float32)
    calls = [
        {"steps": np.array(steps), "x": random.standard_normal((rows, 16), np.float32), "w": w}
        for rows in ROWS
        for steps in STEPS
    ]
    expected = [alone.run(None, feeds)[0] for feeds in calls]
    counts = [Counter() for _ in range(arguments.callers + 1)]

    def is_right(number: int) -> bool:
        return np.array_equal(session.run(None, calls[number])[0], expected[number])

    def is_over() -> bool:
        return sum(own["launches"] for own in counts) >= arguments.launches

    def keep_calling(caller: int) -> None:
        random, own = np.random.default_rng(caller), counts[caller]
        while not is_over():
            number = random.integers(len(calls))
            own["wrong"] += not is_right(number)
            own["launches"] += int(calls[number]["steps"])
            time.sleep(random.choice([0, 0, 0.003]))  # Shares change, and workers fall asleep.

    def cancel_one() -> None:
        options = kilnc.RunOptions()
        threading.Timer(random.random() / 20, setattr, [options, "terminate", True]).start()
        try:
            session.run(None, calls[-1] | {"steps": np.array(1 << 24)}, options)
        except kilnc.CancelledError:
            counts[-1]["cancellations"] += 1

    def fork_one() -> None:
        if not (child := os.fork()):
            signal.alarm(HANG_SECONDS)
            os._exit(not is_right(len(calls) - 2))
        counts[-1].update(forks=1, wrong=int(os.waitpid(child, 0)[1] != 0))

    start = time.perf_counter()
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    with ThreadPoolExecutor(arguments.callers) as threads:
        callers = [threads.submit(keep_calling, caller) for caller in range(arguments.callers)]
        while not all(caller.done() for caller in callers):
            before = [own["launches"] for own in counts[:-1]]
            cancel_one(), fork_one(), time.sleep(0.5)
            if all(x < own["launches"] for x, own in zip(before, counts, strict=False)):
                faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        for caller in callers:
            caller.result()
    total, workers = sum(counts, Counter()), len([*Path("/proc/self/task").iterdir()])
    print(
        f"{dict(total)} in {time.perf_counter() - start:.0f} s, with {workers} threads at the end."
    )
    raise SystemExit("Some answers were wrong." if total["wrong"] else 0)


if __name__ == "__main__":
    main()
