"""Race throughput and latency with several callers at once, on calls of mixed sizes.

kilnc has one model with dynamic sizes. OpenVINO runs both so and with a static model for each size.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path

from applications import ocr
from suite import DEFAULT_FOLDER, select

import kilnc
from kilnc.measure.accuracy import TOLERANCES, relative_error
from kilnc.measure.peers import Server, start_server
from kilnc.measure.throughput import load_test
from kilnc.runtime.backends import Settings
from kilnc.runtime.models.model import Feeds

Workload = tuple[Path, list[Feeds]]


def of_suite(name: str, sizes: list[tuple[int, ...]], folder: Path) -> Workload:
    (entry,) = select([name])
    return entry.path(folder, symbolic=True), [entry.feeds(*size) for size in sizes]


def recognizer(folder: Path) -> Workload:
    calls = [
        ocr("rec", lines, 48, width, folder)
        for lines, width in ((1, 160), (1, 320), (1, 640), (3, 320))
    ]
    return calls[0][0], [feeds for _, feeds in calls]


WORKLOADS: dict[str, Callable[[Path], Workload]] = {
    "minilm": lambda x: of_suite("minilm", [(1, 16), (1, 48), (1, 128), (1, 256), (8, 32)], x),
    "resnet50": lambda x: of_suite("resnet50", [(1,), (1,), (2,), (3,)], x),
    "recognizer": recognizer,
}


def shape_of(feeds: Feeds) -> tuple[int, ...]:
    return next(iter(feeds.values())).shape


def static_openvino(path: Path, samples: list[Feeds], settings: Settings, callers: int) -> Server:
    by_shape = {shape_of(feeds): feeds for feeds in samples}
    servers = {
        key: start_server("openvino", path, [x], settings, callers) for key, x in by_shape.items()
    }
    return lambda feeds: servers[shape_of(feeds)](feeds)


def race(name: str, callers: int, arguments: argparse.Namespace) -> None:
    path, samples = WORKLOADS[name](arguments.folder)
    model, settings = kilnc.compile(path, threads=arguments.threads), Settings(arguments.threads)
    peers = {
        x: start_server(x, path, samples, settings, callers) for x in ("onnxruntime", "openvino")
    }
    peers["openvino, static"] = static_openvino(path, samples, settings, callers)
    for feeds in samples:
        if (
            not relative_error(list(model.run(feeds).values()), peers["onnxruntime"](feeds))
            <= TOLERANCES["f32"]
        ):
            raise SystemExit(f"kilnc and ONNX Runtime disagree on {name}.")
    loads = load_test({"kilnc": model.run, **peers}, samples, callers, arguments.rounds)
    best = min(peers, key=lambda peer: loads.timings.speedup("kilnc", peer))
    steadiest = min(loads.latency(peer, 99) for peer in peers)
    rate, gain = loads.calls_per_second("kilnc"), loads.timings.speedup("kilnc", best)
    waits = loads.latency("kilnc", 50), loads.latency("kilnc", 99), steadiest
    cells = f"{rate:.1f} | {gain:.2f} | {best} | " + " | ".join(f"{x * 1e3:.0f}" for x in waits)
    print(f"| {name} | {callers} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--callers", type=int, nargs="+", default=[2, 8])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER)
    arguments = parser.parse_args()
    print("| Model | Callers | Calls a second | Over the best peer | Which | Median, ms |", end="")
    print(" 99th percentile | The peers' least |\n" + "|---" * 8 + "|")
    for name in arguments.models:
        for callers in arguments.callers:
            race(name, callers, arguments)


if __name__ == "__main__":
    main()
