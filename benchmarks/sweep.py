"""Race single operators against ONNX Runtime at many sizes, fixed and dynamic, to find cliffs.

Each row gives kilnc's speed over ONNX Runtime at each size, as fixed/dynamic. A size that takes
ONNX Runtime under 0.1 ms is in brackets, and does not count: calling it is most of its time.
"""

from __future__ import annotations

import argparse
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from sweep_cases import CASES, Case

import kilnc
from kilnc.measure.accuracy import relative_error
from kilnc.measure.peers import start_peer
from kilnc.measure.timer import Timings, time_calls

COUNTED_SECONDS = 1e-4
SPIN_SECONDS = 0.08
CLIFF = 0.8
TOLERANCE = 1e-3  # Quantizers round ties apart, and ONNX Runtime's long sums are serial.


def array_for(info: onnx.ValueInfoProto, sizes: dict[str, int]) -> np.ndarray:
    tensor, random = info.type.tensor_type, np.random.default_rng(list(info.name.encode()))
    shape = [sizes.get(dim.dim_param, dim.dim_value) for dim in tensor.shape.dim]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    if dtype.kind != "f":
        limit = {"b": 2, "u": 128}.get(dtype.kind, min(sizes.values(), default=1))
        return random.integers(limit, size=shape).astype(dtype)
    if info.name in "uU":
        return random.uniform(0.01, 0.99, shape).astype(dtype)
    return random.standard_normal(shape, dtype) / (16 if info.name.isupper() else 1)


def model_of(case: Case) -> onnx.ModelProto:
    outputs = re.findall(r"\by(?:, \w+)*(?= =)", case.nodes)[0]
    opset = 23 if re.search("Attention|RMS", case.nodes) else 21  # ONNX Runtime has gaps in 22.
    header = f'<ir_version: 10, opset_import: ["": {opset}]>'
    model = onnx.parser.parse_model(
        f"{header} case ({case.inputs}) => ({outputs}) {{{case.nodes}}}"
    )
    for info in [info for info in model.graph.input if info.name.isupper()]:
        model.graph.initializer.append(onnx.numpy_helper.from_array(array_for(info, {}), info.name))
        model.graph.input.remove(info)
    return model


def timings(
    ours: dict[str, Callable[[], object]], peer: Callable[[], object], arguments: argparse.Namespace
) -> Timings:
    """Only ONNX Runtime's threads spin for long enough to need the full pause."""
    rounds: dict[str, list[float]] = {name: [] for name in (*ours, "peer")}
    for _ in range(arguments.rounds):
        time.sleep(SPIN_SECONDS)
        for name, call in {**ours, "peer": peer}.items():
            rounds[name].append(time_calls(call, arguments.effort))
    return Timings(rounds)


def race(name: str, path: Path, arguments: argparse.Namespace) -> dict[str, float]:
    """Prints a row, and returns the ratios that count."""
    onnx.save(proto := model_of(CASES[name]), path)
    build = partial(kilnc.compile, path, threads=arguments.threads, backends=["native"])
    dynamic, cells, counted = build(), [], {}
    for size, sizes in CASES[name].sizes.items():
        feeds = {info.name: array_for(info, sizes) for info in proto.graph.input}
        peer = start_peer("onnxruntime", path, feeds, arguments.threads)
        models = {"fixed": build({key: x.shape for key, x in feeds.items()}), "dynamic": dynamic}
        expected = start_peer("onnxruntime", path, feeds, 1)()  # Its threads race in ScatterND.
        for kind, model in models.items():
            if (
                not (error := relative_error(list(model.run(feeds).values()), expected))
                <= TOLERANCE
            ):
                print(f"{name}, {size} and {kind}, differs by {error:.1e}.")
        calls = {kind: partial(model.run, feeds) for kind, model in models.items()}
        result = timings(calls, peer, arguments)
        ratios = {f"{name}, {size} and {kind}": result.speedup(kind, "peer") for kind in models}
        text = "/".join(f"{ratio:.2f}" for ratio in ratios.values())
        counts = result.seconds("peer") > COUNTED_SECONDS
        cells.append(f"{size} {text if counts else f'({text})'}")
        counted |= ratios if counts else {}
    print(f"{name}: {', '.join(cells)}", flush=True)
    return counted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=[""], help="regular expressions for cases")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--effort", type=float, default=0.05, help="of the usual time in a round")
    arguments, ratios = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["KILNC_CACHE_DIR"] = folder
        for name in CASES:
            if any(re.match(pattern, name) for pattern in arguments.patterns):
                ratios |= race(name, Path(folder, "case.onnx"), arguments)
    cliffs = sorted((ratio, case) for case, ratio in ratios.items() if ratio < CLIFF)
    mean = statistics.geometric_mean(ratios.values() or [1])
    print(f"\nOf {len(ratios)} that count, {len(cliffs)} are under {CLIFF}. Mean {mean:.2f}.")
    print("\n".join(f"{ratio:.2f} {case}" for ratio, case in cliffs))


if __name__ == "__main__":
    main()
