"""MiniLM's time in this Python, against its time in another, such as Windows' under Wine.

Both compile the model and stay alive, and they take turns.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

import kilnc
from kilnc.base.hub import local_path
from kilnc.measure.accuracy import relative_error
from kilnc.measure.timer import time_calls

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
ROUNDS = 30


def serve(path: str) -> None:
    """Prints the compile time and the error, and then times a round for each line of input."""
    import onnxruntime

    start, ids = time.perf_counter(), np.random.default_rng(0).integers(1000, 9000, (1, 128))
    model, seconds = kilnc.compile(path), time.perf_counter() - start
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    expected = onnxruntime.InferenceSession(path).run(None, feeds)
    print(seconds, relative_error(list(model.run(feeds).values()), expected), flush=True)
    for _ in sys.stdin:
        print(time_calls(lambda: model.run(feeds)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--serve", metavar="MODEL", help=argparse.SUPPRESS)
    parser.add_argument("python", nargs="*", help="The command that starts the other Python.")
    options = parser.parse_args()
    if options.serve:
        serve(options.serve)
        return
    sides, pipes = [], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    for python in [sys.executable], options.python:
        with tempfile.TemporaryDirectory() as cache:
            line = [*python, __file__, "--serve", str(local_path(MINILM))]
            sides.append(
                subprocess.Popen(line, env=os.environ | {"KILNC_CACHE_DIR": cache}, **pipes)
            )
            seconds, error = map(float, sides[-1].stdout.readline().split())
        print(f"{python[0]}: a cold compile takes {seconds:.1f} s, and the error is {error:.0e}.")

    def one_round(side: subprocess.Popen[str]) -> float:
        time.sleep(0.1)
        print(file=side.stdin, flush=True)
        return float(side.stdout.readline())

    rounds = [list(map(one_round, sides)) for _ in range(ROUNDS)]
    here, there = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
    ratio = statistics.median(ours / theirs for ours, theirs in rounds)
    print(f"{here:.1f} ms here, {there:.1f} ms there: {ratio:.2f} times as fast.")
    for side in sides:
        side.communicate()


if __name__ == "__main__":
    main()
