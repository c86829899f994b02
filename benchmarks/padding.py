"""Benchmark `padding=` on batches of real sentences, in the order that the data has them."""

from __future__ import annotations

import argparse
import statistics
from functools import partial
from pathlib import Path

import numpy as np
from race import PEERS
from suite import DEFAULT_FOLDER, Model, select
from transformers import AutoTokenizer

import kilnc
from kilnc.measure.peers import start_peer
from kilnc.measure.timer import benchmark
from tasks import rows_of

BATCH = 32
TOLERANCE = 1e-4


def race(entry: Model, sentences: list[str], arguments: argparse.Namespace) -> None:
    """Each batch is padded to its longest sentence. OpenVINO is compiled for each one's shape."""
    tokenizer, path = (
        AutoTokenizer.from_pretrained(entry.source),
        entry.path(arguments.folder, symbolic=True),
    )
    model = kilnc.compile(path, threads=arguments.threads, padding="attention_mask")
    rows = []
    for start in range(0, BATCH * arguments.batches, BATCH):
        tokens = tokenizer(sentences[start : start + BATCH], padding=True, return_tensors="np")
        feeds = {name: tokens[name].astype(np.int64) for name in entry.inputs}
        peers = {peer: start_peer(peer, path, feeds, arguments.threads) for peer in PEERS}
        ours, theirs = next(iter(model.run(feeds).values())), peers["onnxruntime"]()[0]
        real = feeds["attention_mask"] == 1
        error = abs(ours - theirs)[real if ours.ndim == 3 else ...].max()
        if not error <= TOLERANCE:
            raise SystemExit(f"{entry.name} is wrong: a real token is off by {error:.1e}.")
        result = benchmark({"kilnc": partial(model.run, feeds), **peers}, arguments.rounds)
        rows.append([1 - real.mean(), *(result.speedup("kilnc", peer) for peer in PEERS), error])
    *columns, errors = zip(*rows, strict=True)
    cells = (f"{statistics.geometric_mean(column):.2f}" for column in columns)
    print(f"| {entry.name} | {' | '.join(cells)} | {max(errors):.0e} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["minilm", "distilbert"])
    parser.add_argument("--data", type=Path, required=True, help="see benchmarks/tasks.py")
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batches", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3, help="for each batch")
    arguments = parser.parse_args()
    sentences = [row["sentence"] for row in rows_of(arguments.data / "sst2-dev.tsv")]
    print("| Model | Share of padding | Over ONNX Runtime | Over OpenVINO | Largest difference |")
    print("|---" * 5 + "|")
    for entry in select(arguments.models):
        race(entry, sentences, arguments)


if __name__ == "__main__":
    main()
