"""Benchmark the pruned suite against the unpruned; or compress one model and score each stage."""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import onnx
from suite import DEFAULT_FOLDER, select

import kilnc
from kilnc.measure.accuracy import TOLERANCES, relative_error
from kilnc.measure.peers import start_peer
from kilnc.measure.timer import ROUNDS, benchmark

BUDGETS = "max_drop", "max_latency", "max_size", "min_speedup"


def compiled(model: object, feeds: dict, arguments: argparse.Namespace) -> kilnc.Model:
    shapes = {name: array.shape for name, array in feeds.items()}
    return kilnc.compile(model, shapes, threads=arguments.threads)


def speedup(new: kilnc.Model, old: kilnc.Model, feeds: dict, rounds: int) -> float:
    calls = {"new": partial(new.run, feeds), "old": partial(old.run, feeds)}
    return benchmark(calls, rounds).speedup("new", over="old")


def race_suite(arguments: argparse.Namespace) -> None:
    """Prunes without data, since the choice of channels makes no difference to the speed."""
    print("| Model | Groups | Share of the bytes left | Times as fast |\n|---|---|---|---|")
    gains = []
    for entry in select(arguments.models):
        path, feeds = entry.path(arguments.folder), entry.feeds()
        result = kilnc.compress(path, prune=arguments.density, quantize=False)
        onnx.checker.check_model(result.model, full_check=True)
        small, whole = (compiled(one, feeds, arguments) for one in (result.model, path))
        with tempfile.TemporaryDirectory() as folder:
            result.save(saved := Path(folder, "model.onnx"))
            expected = start_peer("onnxruntime", saved, feeds, arguments.threads)()
        if not relative_error(list(small.run(feeds).values()), expected) <= TOLERANCES["f32"]:
            raise SystemExit(f"kilnc and ONNX Runtime disagree on the pruned {entry.name}.")
        gains.append(speedup(small, whole, feeds, arguments.rounds))
        groups, size = len(result.report["pruned_groups"]), result.report["bytes"]
        cells = f"{groups} | {size['after'] / size['before']:.2f} | {gains[-1]:.2f}"
        print(f"| {entry.name} | {cells} |", flush=True)
    print(f"\nGeometric mean {statistics.geometric_mean(gains):.2f}, least {min(gains):.2f}.")


def score_stages(arguments: argparse.Namespace) -> None:
    """Each stage resumes from the last one's checkpoint, so the minutes add up to a full run.

    The exception is distillation, which prunes anew with its gradients.
    """
    from tasks import load_task, training_sentences

    (entry,) = select(arguments.models or ["distilbert"])
    path = entry.path(arguments.folder, symbolic=True)
    task = load_task(entry, arguments.data, every=2)
    data = task.calibration if entry.sample else training_sentences(entry, arguments.data)
    data, feeds = data[: arguments.samples], entry.feeds()
    whole, seconds = compiled(path, feeds, arguments), 0.0

    def points(model: kilnc.Model) -> float:
        return task.score(lambda own: next(iter(model.run(own).values())))

    print(f"{task.measure} is {points(whole):.2f} in the original.\n")
    print("| Once | Minutes so far | Points | Times as fast |\n|---|---|---|---|")
    stages = {"refitted": {"quantize": False}}
    if arguments.distill:
        stages["distilled"] = {"quantize": False, "distill": True, "config": arguments.config}
    stages["quantized"] = list(stages.values())[-1] | {"quantize": True}
    if budget := {key: x for key in BUDGETS if (x := getattr(arguments, key)) is not None}:
        budget |= {"prune": "auto", "score_data": data[::5], "quantize": not arguments.no_quantize}
        data = [feeds for number, feeds in enumerate(data) if number % 5]
        stages = {"searched": stages["quantized"] | budget}
    with tempfile.TemporaryDirectory() as folder:
        usual = {"prune": arguments.density, "blocks": arguments.blocks}
        usual["checkpoints"] = arguments.checkpoints or folder
        for stage, options in stages.items():
            start = time.perf_counter()
            result = kilnc.compress(path, data, threads=arguments.threads, **usual | options)
            seconds += time.perf_counter() - start
            small = compiled(result.model, feeds, arguments)
            gain = speedup(small, whole, feeds, arguments.rounds)
            print(
                f"| {stage} | {seconds / 60:.1f} | {points(small):.2f} | {gain:.2f} |", flush=True
            )
    if arguments.output:
        result.save(arguments.output)
    if "searched" in stages:
        print("", *result.report["trials"], sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="default: the whole suite")
    parser.add_argument("--data", type=Path, help="score a model (DistilBERT); see tasks.py")
    parser.add_argument("--samples", type=int, help="training samples; default: all")
    for key in BUDGETS:
        parser.add_argument(f"--{key.replace('_', '-')}", type=float, help="as for kilnc.compress")
    parser.add_argument("--no-quantize", action="store_true", help="search without int8")
    parser.add_argument("--density", type=float, default=0.75)
    parser.add_argument("--blocks", type=float, help="the share of residual blocks to keep")
    parser.add_argument("--distill", action="store_true")
    parser.add_argument("--config", type=Path, help="the distiller's configuration")
    parser.add_argument("--output", type=Path, help="save the last stage's model")
    parser.add_argument("--checkpoints", type=Path)
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "The compressed model's outputs")
    score_stages(arguments) if arguments.data else race_suite(arguments)


if __name__ == "__main__":
    main()
