"""Benchmark the tuner on whole models, or its cost model on kernels outside its training set."""

from __future__ import annotations

import argparse
import itertools
import math
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from applications import APPLICATIONS, Feeds
from suite import DEFAULT_FOLDER, Model, select

import kilnc
from kilnc.compiler.job import Job
from kilnc.compiler.records import UNTUNED
from kilnc.measure.timer import benchmark
from kilnc.tuning import BoostedTrees
from kilnc.tuning.measurement.model_timer import Build
from kilnc.tuning.search.evolution import Search
from kilnc.tuning.session import Options, Session, open_session, train
from kilnc.tuning.task import TuningTask

_SEEDS = 5
_GUIDED_ROUND = 4


def shapes_of(entry: Model) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in entry.feeds().items()}


def subjects(arguments: argparse.Namespace) -> Iterator[tuple[str, Path, Feeds, dict | None]]:
    """The suite's models have fixed shapes, and the applications' keep their dynamic ones."""
    if arguments.applications:
        for name in arguments.models or APPLICATIONS:
            yield name, *APPLICATIONS[name](arguments.folder), None
        return
    for entry in select(arguments.models):
        yield entry.name, entry.path(arguments.folder), entry.feeds(), shapes_of(entry)


def tune_models(arguments: argparse.Namespace) -> None:
    """Times each tuned model against a fresh untuned compile, apart from the tuner's own check."""
    print("| Model | Seconds | Trials | Found | Kept, raced again |\n|---|---|---|---|---|")
    for name, path, feeds, shapes in subjects(arguments):
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            records = arguments.records or Path(folder, "records")
            result = kilnc.tune(
                path,
                arguments.budget,
                shapes,
                records=records,
                feeds=feeds,
                from_chooser=not arguments.no_chooser,
            )
        seconds = time.monotonic() - start
        models = {
            "tuned": result.model,
            "untuned": kilnc.compile(path, shapes, records=UNTUNED),
        }
        calls = {key: partial(model.run, feeds) for key, model in models.items()}
        kept = benchmark(calls, arguments.rounds).speedup("tuned", over="untuned")
        cells = name, f"{seconds:.0f}", result.trials, f"{result.found_speedup:.2f}"
        print("| " + " | ".join(map(str, cells)) + f" | {kept:.2f} |", flush=True)


def heaviest_tasks(arguments: argparse.Namespace) -> Iterator[tuple[str, TuningTask]]:
    for entry in select(arguments.models):
        built = Build.of(Job.of(entry.path(arguments.folder), shapes_of(entry), records=UNTUNED))
        seconds = built.profile([entry.feeds()])
        weight_bytes = len(built.model.artifact.sections[built.model.variant["weights"]])
        heaviest = built.kernels[max(seconds, key=seconds.get)]
        yield entry.name, TuningTask.of(heaviest, [{}], weight_bytes)


@contextmanager
def fresh_session(task: TuningTask) -> Iterator[Session]:
    with tempfile.TemporaryDirectory() as folder:
        options = Options(1, Path(folder, "records"), from_chooser=False)
        with open_session(options, task.target) as session:
            yield session


def ranking_accuracy(searches: list[Search]) -> float:
    """The share of pairs of measured random schedules that the shipped cost model ranks right."""
    times = {one: own.measured[one].relative for own in searches for one in own.ranking}
    scores = BoostedTrees().predict([one.features for one in times])
    pairs = itertools.combinations(zip(scores, times.values(), strict=True), 2)
    return statistics.mean(float((a > b) == (x < y)) for (a, x), (b, y) in pairs)


def trials_to_reach(session: Session, search: Search, goal: float, most: int) -> float:
    while len(search.measured) < most and search.best > goal and not search.exhausted:
        session.run_round(search, _GUIDED_ROUND)
        train(session.cost_model, [search])
    times = [x.relative if x.status == "ok" else math.inf for x in search.measured.values()]
    return next((count for count, own in enumerate(times, 1) if own <= goal), math.inf)


def judge_cost_model(arguments: argparse.Namespace) -> None:
    print(
        "| Heaviest kernel of | Scored a second | Measured a second | Pairs ranked right | ", end=""
    )
    print(f"Guided trials to match {arguments.trials} random |\n|---|---|---|---|---|")
    for name, task in heaviest_tasks(arguments):
        with fresh_session(task) as session:
            blind = [Search(task, random.Random(seed), False) for seed in range(_SEEDS)]
            blind[0].instantiate(session.pool, blind[0].random_specs(4))  # Starts the workers.
            scored = measured = 0.0
            for search in blind:
                start = time.perf_counter()
                found = search.instantiate(session.pool, search.random_specs(arguments.trials))
                session.cost_model.predict([one.features for one in found])
                scored += len(found) / (time.perf_counter() - start) / _SEEDS
                start = time.perf_counter()
                measured += session.measure(search, found) / (time.perf_counter() - start) / _SEEDS
            counts = [
                trials_to_reach(
                    replace(session, cost_model=BoostedTrees(seed=seed)),
                    Search(task, random.Random(_SEEDS + seed), False),
                    rival.best,
                    arguments.trials // 2,
                )
                for seed, rival in enumerate(blind)
            ]
        figures = f"{scored:.0f} | {measured:.1f} | {ranking_accuracy(blind):.2f}"
        print(f"| {name} | {figures} | {np.median(counts):g} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--applications", action="store_true", help="in place of the suite")
    parser.add_argument("--budget", type=float, default=120)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--records", type=Path, help="default: an empty database for each model")
    parser.add_argument("--no-chooser", action="store_true", help="start from random schedules")
    parser.add_argument("--cost-model", action="store_true", help="evaluate the cost model instead")
    parser.add_argument("--trials", type=int, default=36, help="trials in each random search")
    arguments = parser.parse_args()
    judge_cost_model(arguments) if arguments.cost_model else tune_models(arguments)


if __name__ == "__main__":
    main()
