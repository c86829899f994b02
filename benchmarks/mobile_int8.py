"""Quantize PP-OCR's mobile networks with the default settings, and score them on fresh lines.

The lines are rendered here from the sentences of SST-2. Clean ones alternate with poor scans.
"""

from __future__ import annotations

import argparse
import difflib
import itertools
import time
from functools import partial
from pathlib import Path

import numpy as np
from applications import RAPIDOCR, packaged
from PIL import Image, ImageDraw, ImageFilter
from suite import DEFAULT_FOLDER

import kilnc
from kilnc.measure.accuracy import relative_error
from kilnc.measure.timer import benchmark
from tasks import rows_of

MODELS = {"classifier": ("cls", 192), "recognizer": ("rec", 320)}  # With the width of a line.


def line(text: str, width: int, is_poor: bool, may_turn: bool, random: np.random.Generator):
    ink, paper = random.integers(0, 90, 3), random.integers(170, 256, 3)
    image = Image.new("RGB", (width, 48), tuple(paper))
    corner, size = (random.integers(2, 12), random.integers(0, 9)), random.integers(22, 36)
    ImageDraw.Draw(image).text(corner, text, tuple(ink), font_size=size)
    image = image.rotate(random.normal(0, 1), Image.Resampling.BILINEAR, fillcolor=tuple(paper))
    image = image.filter(ImageFilter.GaussianBlur(is_poor * random.uniform(0.5, 1.5)))
    image = image.rotate(180 * (may_turn and random.random() < 0.5))
    pixels = np.asarray(image) + random.normal(0, 12 * is_poor, (48, width, 3))
    return np.float32(pixels.clip(0, 255).transpose(2, 0, 1) / 127.5 - 1)


def lines(name: str, path: Path, count: int, seed: int) -> np.ndarray:
    random, rows = np.random.default_rng(seed), rows_of(path)
    texts = (rows[at]["sentence"] for at in random.permutation(len(rows))[:count])
    draw = partial(line, width=MODELS[name][1], may_turn=name == "classifier", random=random)
    return np.stack([draw(text, is_poor=at % 2 == 1) for at, text in enumerate(texts)])


def outputs(model: kilnc.Model, images: np.ndarray) -> np.ndarray:
    return np.concatenate([next(iter(model.run({"x": x[None]}).values())) for x in images])


def agreement(ours: np.ndarray, exact: np.ndarray) -> float:
    """Of the classes, or of the characters that are left by CTC's greedy decoding."""
    if exact.ndim == 2:
        return float(np.mean(ours.argmax(1) == exact.argmax(1)))
    same = total = 0
    for pair in zip(ours.argmax(2), exact.argmax(2), strict=True):
        texts = [[code for code, _ in itertools.groupby(codes) if code] for codes in pair]
        blocks = difflib.SequenceMatcher(None, *texts, autojunk=False).get_matching_blocks()
        same, total = same + sum(block.size for block in blocks), total + max(map(len, texts))
    return same / total


def score(name: str, arguments: argparse.Namespace) -> str:
    path = packaged(arguments.folder, RAPIDOCR, f"*_{MODELS[name][0]}_infer.onnx")
    calibration = lines(name, arguments.data / "sst2-train-2000.tsv", arguments.samples, 0)
    fresh = lines(name, arguments.data / "sst2-dev.tsv", 500, arguments.seed)
    start = time.perf_counter()
    result = kilnc.compress(path, {"x": calibration}, target=arguments.target)
    seconds, report = time.perf_counter() - start, result.report
    small, whole = (kilnc.compile(model) for model in (result.model, path))
    ours, exact = outputs(small, fresh), outputs(whole, fresh)
    feeds = {"x": fresh[:6]}
    timings = benchmark({"int8": partial(small.run, feeds), "f32": partial(whole.run, feeds)})
    left = (len(report[key]) for key in ("no_faster_in_int8", "kept_in_float"))
    counts = ", ".join(map(str, [report["quantized_nodes"], *left]))
    errors = f"{report['output_error']:.1e} | {relative_error([ours], [exact]):.1e}"
    speed = f"{timings.speedup('int8', 'f32'):.2f} | {seconds:.0f}"
    return f"| {name} | {counts} | {agreement(ours, exact):.1%} | {errors} | {speed} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--data", type=Path, required=True, help="see benchmarks/tasks.py")
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--samples", type=int, default=200, help="to calibrate on")
    parser.add_argument("--seed", type=int, default=1, help="of the fresh lines")
    parser.add_argument("--target", default="host", help="to compress for. Speed is this CPU's")
    arguments = parser.parse_args()
    titles = ["Model", "Nodes in int8, gainless, sensitive", "Agreement", "Reported error"]
    titles += ["Fresh error", "Times as fast", "Quantizing, s"]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for name in arguments.models:
        print(score(name, arguments), flush=True)


if __name__ == "__main__":
    main()
