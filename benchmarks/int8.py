"""Quantize models with the default settings, score them, and benchmark the peers' int8 too."""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from pathlib import Path

import huggingface_hub
from quantizers import peer_files
from suite import DEFAULT_FOLDER, Model, select

import kilnc
from kilnc.measure.accuracy import relative_error
from kilnc.measure.peers import Runner, start_peer
from kilnc.measure.timer import ROUNDS, benchmark
from tasks import CALIBRATION_SAMPLES, Feeds, Task, load_task

SCORED = ["resnet50", "distilbert", "minilm"]


def compiled(path: Path, feeds: Feeds, arguments: argparse.Namespace) -> kilnc.Model:
    shapes = {name: array.shape for name, array in feeds.items()}
    return kilnc.compile(path, shapes, arguments.target, threads=arguments.threads)


def runner(model: kilnc.Model, feeds: Feeds) -> Runner:
    return lambda: list(model.run(feeds).values())


def points(task: Task, model: kilnc.Model) -> float:
    return task.score(lambda feeds: next(iter(model.run(feeds).values())))


def quantize(source: Path, task: Task, result: Path, threads: int) -> float:
    """Returns the seconds that quantizing takes with an empty cache, including the report."""
    samples = (task.calibration * 2)[:CALIBRATION_SAMPLES]
    with tempfile.TemporaryDirectory() as empty:
        usual, start = dict(os.environ), time.perf_counter()
        os.environ["KILNC_CACHE_DIR"] = empty
        compressed = kilnc.compress(source, samples, threads=threads)
        compressed.save(result)
        assert compressed.report
        os.environ.clear()
        os.environ.update(usual)
        return time.perf_counter() - start


def print_race(runners: dict[str, Runner], rounds: int) -> None:
    """The first runner is kilnc's int8 model. The second gives the reference outputs."""
    ours, exact = list(runners)[:2]
    reference = runners[exact]()
    errors = {name: relative_error(run(), reference) for name, run in runners.items()}
    result = benchmark(runners, rounds)
    print(f"\n| Contestant | ms | {ours} is, times as fast | Error |\n|---|---|---|---|")
    for name, error in errors.items():
        seconds, speedup = result.seconds(name), result.speedup(ours, over=name)
        print(f"| {name} | {seconds * 1e3:.2f} | {speedup:.2f} | {error:.1e} |", flush=True)


def race_model(entry: Model, arguments: argparse.Namespace) -> None:
    source, task = entry.path(arguments.folder), load_task(entry, arguments.data)
    ours, feeds = source.with_name(f"{source.stem}-int8.onnx"), task.calibration[0]
    seconds = quantize(source, task, ours, arguments.threads)
    files = peer_files(source, task.calibration)
    files |= {"OpenVINO, our file": ("openvino", ours)}
    files |= {"ONNX Runtime, our file": ("onnxruntime", ours)}
    small, whole = (compiled(path, feeds, arguments) for path in (ours, source))
    print(
        f"\n## {entry.name}\n\nQuantized in {seconds:.0f} s to {ours.stat().st_size / 1e6:.0f} MB."
    )
    if not arguments.no_scores:
        print(
            f"{task.measure}: {points(task, whole):.2f} in f32, {points(task, small):.2f} in int8."
        )
    runners = {"kilnc": runner(small, feeds), "kilnc in f32": runner(whole, feeds)}
    for title, (runtime, path) in files.items():
        runners[title] = start_peer(runtime, path, feeds, arguments.threads)
    runners["Control: kilnc again"] = runner(compiled(ours, feeds, arguments), feeds)
    print_race(runners, arguments.rounds)


def race_published(arguments: argparse.Namespace) -> None:
    (entry,) = select(["minilm"])
    path = Path(huggingface_hub.hf_hub_download(entry.source, "onnx/model_quantized.onnx"))
    task = load_task(entry, arguments.data)
    feeds = task.calibration[0]
    fixed = compiled(path, feeds, arguments)
    print("\n## MiniLM, as published in int8")
    if not arguments.no_scores:
        print(f"\n{task.measure}: {points(task, fixed):.2f}.")
    symbolic = kilnc.compile(path, target=arguments.target, threads=arguments.threads)
    runners = {
        "kilnc": runner(fixed, feeds),
        "ONNX Runtime": start_peer("onnxruntime", path, feeds, arguments.threads),
        "OpenVINO": start_peer("openvino", path, feeds, arguments.threads),
        "kilnc, symbolic sizes": runner(symbolic, feeds),
    }
    print_race(runners, arguments.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*SCORED, "published"])
    parser.add_argument(
        "--data", type=Path, required=True, help="the folder that tasks.py describes"
    )
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--target", default="host")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--no-scores", action="store_true", help="measure only speed")
    arguments = parser.parse_args()
    for name in arguments.models:
        if name == "published":
            race_published(arguments)
        else:
            race_model(*select([name]), arguments)


if __name__ == "__main__":
    main()
