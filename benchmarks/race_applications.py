"""Benchmark kilnc on the applications' suite, compiled with the models' own dynamic dimensions."""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from applications import APPLICATIONS
from suite import DEFAULT_FOLDER

import kilnc
from kilnc.measure.accuracy import TOLERANCES, relative_error
from kilnc.measure.peers import start_peer
from kilnc.measure.timer import ROUNDS, benchmark

PEERS = ("onnxruntime", "openvino")


def race(name: str, arguments: argparse.Namespace) -> float:
    """Prints a row, and returns the speed over the faster peer."""
    path, feeds = APPLICATIONS[name](arguments.folder)
    hint = {"at": {key: x.shape for key, x in feeds.items()}} if arguments.at else {}
    start = time.perf_counter()
    model = kilnc.compile(path, threads=arguments.threads, **hint)
    seconds = time.perf_counter() - start
    runners = {"kilnc": lambda: list(model.run(feeds).values())}
    runners["onnxruntime"] = start_peer("onnxruntime", path, feeds, arguments.threads)
    with suppress(kilnc.KilnError):  # It cannot run them all.
        runners["openvino"] = start_peer("openvino", path, feeds, arguments.threads)
    error = relative_error(runners["kilnc"]()[-1:], runners["onnxruntime"]()[-1:])
    if not error <= TOLERANCES["f32"]:
        raise SystemExit(f"{name} is wrong: its relative error is {error:.1e}.")
    result = benchmark(runners, arguments.rounds)
    speedups = {peer: result.speedup("kilnc", peer) for peer in PEERS if peer in runners}
    cells = [name, f"{result.seconds('kilnc') * 1e3:.3g}"]
    cells += [f"{speedups[peer]:.2f}" if peer in speedups else "" for peer in PEERS]
    print(f"| {' | '.join(cells)} | {error:.0e} | {seconds:.1f} |", flush=True)
    return min(speedups.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(APPLICATIONS))
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--at", action="store_true", help="tell the compiler the timed sizes")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print("| Model | kilnc, ms | Over ONNX Runtime | Over OpenVINO | Error | Cold compile, s |")
    print("|---" * 6 + "|")
    speedups = []
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as empty:
            os.environ["KILNC_CACHE_DIR"] = empty
            speedups.append(race(name, arguments))
    mean = statistics.geometric_mean(speedups)
    print(f"\nOver the faster peer: geometric mean {mean:.2f}, least {min(speedups):.2f}.")


if __name__ == "__main__":
    main()
