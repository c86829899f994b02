"""Time cold compiles against an earlier commit, and warm starts against ONNX Runtime.

Each is timed in a new process. A cold compile has an empty cache, and runs from after the imports
to the first answer. A start runs from before the imports until there is a session.
"""

from __future__ import annotations

import argparse
import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from applications import APPLICATIONS, Feeds
from same_code import check_out
from suite import DEFAULT_FOLDER
from wide_graphs import WIDE_GRAPHS

import kilnc
from kilnc.measure.accuracy import TOLERANCES, relative_error
from kilnc.measure.peers import start_peer
from kilnc.measure.timer import benchmark, interleave

MODELS = APPLICATIONS | WIDE_GRAPHS
PROLOGUE = """import sys, time, numpy
_, path, feeds, output = sys.argv
feeds = dict(numpy.load(feeds))
"""
COLD = """import contextlib, kilnc
kilnc.compile, kilnc.tune  # These import the compiler.
start = time.perf_counter()
model = kilnc.compile(path, threads=2)
model.run(feeds)
print(time.perf_counter() - start)
with contextlib.suppress(kilnc.KilnError):
    model.save(output)
"""
SESSION = """start = time.perf_counter()
{}
import onnxruntime
session = onnxruntime.InferenceSession(path)
print(time.perf_counter() - start)
session.run(None, feeds)
"""
INSTALL = "import kilnc; kilnc.install(background={})"


def seconds(program: str, source: Path, cache: Path | None, *arguments: Path) -> float:
    with tempfile.TemporaryDirectory() as empty:
        settings = {"PYTHONPATH": str(source), "KILNC_CACHE_DIR": str(cache or empty)}
        line = [sys.executable, "-P", "-W", "ignore", "-c", PROLOGUE + program, *arguments]
        return float(subprocess.check_output(line, env=os.environ | settings))


def medians(measures: dict[Path | str, Callable[[], float]], rounds: int) -> list[float]:
    results = list(islice(interleave(measures), rounds))
    return [statistics.median(found[name] for found in results) for name in measures]


def speed_over(new: Path, old: Path, feeds: Feeds, rounds: int) -> float:
    """NaN if the earlier commit cannot save the model."""
    if not old.exists():
        return math.nan
    calls = {str(path): partial(kilnc.load(path, 2).run, feeds) for path in (new, old)}
    return benchmark(calls, rounds).speedup(str(new), str(old))


def measure(name: str, old: Path, scratch: Path, arguments: argparse.Namespace) -> list[float]:
    path, feeds = MODELS[name](arguments.folder)
    np.savez(stored := scratch / "feeds.npz", **feeds)
    new, files = check_out(None, scratch), [scratch / "old.kiln", scratch / "new.kiln"]
    compiles = {
        file: partial(seconds, COLD, source, None, path, stored, file)
        for file, source in zip(files, (old, new), strict=True)
    }
    before, after = medians(compiles, arguments.rounds)
    ours = list(kilnc.load(files[1], 2).run(feeds).values())
    error = relative_error(ours[-1:], start_peer("onnxruntime", path, feeds, 2)()[-1:])
    if not error <= TOLERANCES["f32"]:
        raise SystemExit(f"{name} is wrong: its relative error is {error:.1e}.")
    speed = speed_over(files[1], files[0], feeds, arguments.speed_rounds)

    def start(setup: str, cache: Path | None) -> Callable[[], float]:
        return partial(seconds, SESSION.format(setup), new, cache, path, stored, scratch)

    starts = {
        "peer": start("", None),
        "warm": start(INSTALL.format(False), scratch / "cache"),
        "background": start(INSTALL.format(True), None),
    }
    starts["warm"]()
    return [before, after, before / after, speed, *medians(starts, 3)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="to compare cold compiles and their code with")
    parser.add_argument("models", nargs="*", default=list(APPLICATIONS), help=", ".join(MODELS))
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--rounds", type=int, default=3, help="of cold compiles")
    parser.add_argument("--speed-rounds", type=int, default=15)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    titles = ["Model", "Cold before, s", "Cold now, s", "Times as fast", "Speed of the code"]
    titles += ["ONNX Runtime's start, s", "Warm start, s", "First start in the background, s"]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        old = check_out(arguments.commit, Path(folder, "old"))
        for name in arguments.models:
            with tempfile.TemporaryDirectory() as scratch:
                rows.append(measure(name, old, Path(scratch), arguments))
            print(f"| {name} | {' | '.join(f'{cell:.2f}' for cell in rows[-1])} |", flush=True)
    compiling, running = np.exp(np.nanmean(np.log(rows), axis=0))[2:4]
    print(f"Geometric means: compiles {compiling:.2f} times as fast, and runs {running:.2f}.")


if __name__ == "__main__":
    main()
