"""The data that compressed models are calibrated and scored on. No sample is used for both.

The data is not part of this project. Its folder holds:

    imagenet/NNNN.jpg     one 224 x 224 photo for each ImageNet class, named by its index
    sst2-train-2000.tsv   sentence and label, from the Stanford Sentiment Treebank's GLUE split
    sst2-dev.tsv          likewise
    stsb-test.tsv         sentence1, sentence2 and score, from the STS Benchmark
"""

from __future__ import annotations

import csv
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.stats import spearmanr
from suite import Model
from transformers import AutoTokenizer

Feeds = dict[str, np.ndarray]
Run = Callable[[Feeds], np.ndarray]  # Returns the first output.

CALIBRATION_SAMPLES = 128
_LENGTH = 128


@dataclass(frozen=True)
class Task:
    measure: str
    calibration: list[Feeds]
    score: Callable[[Run], float]  # In percentage points.


def load_task(model: Model, folder: Path, every: int = 8) -> Task:
    """Of the photos, one in `every` calibrates."""
    if model.sample:
        return _images(folder, every)
    return (
        _sentiment(model, folder) if "Classif" in model.architecture else _similarity(model, folder)
    )


def _top1(run: Run, samples: Iterable[tuple[Feeds, int]]) -> float:
    return 100 * float(np.mean([run(feeds).argmax() == label for feeds, label in samples]))


def _images(folder: Path, every: int) -> Task:
    def read(paths: list[Path]) -> Iterator[tuple[Feeds, int]]:
        for path in paths:
            pixels = np.asarray(Image.open(path).convert("RGB")) / 255
            pixels = (pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
            planes = np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)
            yield {"pixel_values": planes}, int(path.stem)

    paths = sorted((folder / "imagenet").glob("*.jpg"))
    if not paths:
        raise SystemExit(f"There are no photos in {folder / 'imagenet'}.")
    scored = [path for number, path in enumerate(paths) if number % every]
    calibration = [feeds for feeds, _ in read(paths[::every])]
    return Task("top-1", calibration, lambda run: _top1(run, read(scored)))


def rows_of(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def _tokenizer(model: Model) -> Callable[[str], Feeds]:
    tokenizer = AutoTokenizer.from_pretrained(model.source)
    options = {"padding": "max_length", "max_length": _LENGTH, "truncation": True}

    def tokenize(sentence: str) -> Feeds:
        tokens = tokenizer(sentence, return_tensors="np", **options)
        return {name: tokens[name].astype(np.int64) for name in model.inputs}

    return tokenize


def _sentences(
    tokenize: Callable[[str], Feeds], folder: Path, count: int | None = CALIBRATION_SAMPLES
) -> list[Feeds]:
    return [tokenize(row["sentence"]) for row in rows_of(folder / "sst2-train-2000.tsv")[:count]]


def training_sentences(model: Model, folder: Path) -> list[Feeds]:
    return _sentences(_tokenizer(model), folder, None)


def _sentiment(model: Model, folder: Path) -> Task:
    tokenize, rows = _tokenizer(model), rows_of(folder / "sst2-dev.tsv")
    scored = [(tokenize(row["sentence"]), int(row["label"])) for row in rows]
    return Task("SST-2", _sentences(tokenize, folder), lambda run: _top1(run, scored))


def _similarity(model: Model, folder: Path) -> Task:
    tokenize, rows = _tokenizer(model), rows_of(folder / "stsb-test.tsv")

    def embedding(run: Run, sentence: str) -> np.ndarray:
        feeds = tokenize(sentence)
        pooled = run(feeds)[feeds["attention_mask"] == 1].mean(0)
        return pooled / np.sqrt(np.square(pooled).sum())

    def score(run: Run) -> float:
        pairs = ([embedding(run, row[f"sentence{n}"]) for n in (1, 2)] for row in rows)
        cosines = [(first * second).sum() for first, second in pairs]
        return 100 * spearmanr(cosines, [float(row["score"]) for row in rows]).statistic

    return Task("STS-B, Spearman", _sentences(tokenize, folder), score)
