"""Benchmark kilnc's reorders against oneDNN's, and against a plain copy of as many bytes.

Problems are spelled as for `kilnc reorder`. oneDNN 3, such as conda-forge's `onednn`, must be on
the loader's path.
"""

from __future__ import annotations

import argparse
import os
import statistics

import numpy as np
from onednn import OneDNN

import kilnc
from kilnc.measure.timer import ROUNDS, benchmark
from kilnc.runtime.native.memory import aligned_bytes
from kilnc.tools.benchdnn.inputs import inputs_for
from kilnc.tools.benchdnn.parser import parse_tests
from kilnc.tools.benchdnn.problems import Test
from kilnc.tools.benchdnn.reference import Memory

PROBLEMS = """
    --reset --stag=nchw --dtag=nhwc,nChw16c 32x64x56x56
    --reset --stag=ab --dtag=ba 4096x4096
    --reset --ddt=u8 --stag=nchw --dtag=nhwc --attr-scales=src:per_dim_1 32x64x56x56
    --reset --ddt=bf16 --stag=ab --dtag=BA16a64b2a 4096x4096
    --reset --ddt=s8 --stag=oihw --dtag=OIhw4i16o4i --attr-scales=src:per_dim_0
        --oflag=s8s8_comp:1 512x512x3x3
"""


def race_problem(test: Test, peer: OneDNN, arguments: argparse.Namespace) -> float:
    problem, inputs = test.problem, inputs_for(test.problem)
    scale, scales = problem.scale("src"), inputs.src_scales
    move = kilnc.Reorder(
        [None] * len(problem.dims) if arguments.symbolic else problem.dims,
        *(problem.stag, problem.dtag, problem.sdt, problem.ddt),
        src_scale_mask=scale and scale.mask(len(problem.dims)),
        oflag=problem.options()["oflag"],
        threads=arguments.threads,
        target=arguments.target,
    )
    read, written = move.sizes(problem.dims)
    src, ours, theirs = map(aligned_bytes, (read, written, written))
    src[:] = Memory.of(problem)[0].to_buffer(inputs.source)
    half = (read + written) // 2
    copy = kilnc.Reorder([half], "a", "a", "u8", "u8", threads=arguments.threads)
    copied = np.ones(half, np.uint8), aligned_bytes(half)
    runners = {
        "kilnc": lambda: move(src, ours, scales, dims=problem.dims),
        "oneDNN": peer.reorder(problem, src, theirs, scales),
        "copy": lambda: copy(*copied),
    }
    for run in runners.values():
        run()
    if not np.array_equal(ours, theirs):
        raise SystemExit(f"{test.repro} differs from oneDNN.")
    result = benchmark(runners, arguments.rounds)
    speeds = (f"{(read + written) / result.seconds(name) / 1e9:.1f}" for name in runners)
    speedup, label = result.speedup("kilnc", over="oneDNN"), test.repro.removeprefix("--reorder ")
    print(f"| `{label}` | {' | '.join(speeds)} | {speedup:.2f} |", flush=True)
    return speedup


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--library", default="libdnnl.so.3")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--target", default="host")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--symbolic", action="store_true", help="build with dynamic dimensions")
    arguments, problems = parser.parse_known_args()
    os.environ["OMP_NUM_THREADS"] = str(arguments.threads)
    if arguments.target == "x86-64-v3":
        os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
    peer = OneDNN(arguments.library)
    columns = ["Reorder", "kilnc, GB/s", f"oneDNN {peer.version}", "Plain copy", "Over oneDNN"]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    tests = parse_tests(problems or PROBLEMS.split())
    speedups = [race_problem(test, peer, arguments) for test in tests]
    print(f"\nGeometric mean {statistics.geometric_mean(speedups):.2f}, least {min(speedups):.2f}.")


if __name__ == "__main__":
    main()
