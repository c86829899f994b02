"""How close narrow language models stay to float32: KL divergence, and greedy tokens.

Calibrate on one text and score on another kind, such as film reviews and a technical manual.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
from language_models import built_folder, int4_folder, source
from suite import DEFAULT_FOLDER

import kilnc

WINDOW = 256
Logits = Callable[[np.ndarray], np.ndarray]


def feeds(ids: np.ndarray) -> dict[str, np.ndarray]:
    return {"input_ids": ids[None], "attention_mask": np.ones((1, len(ids)), np.int64)}


def with_kilnc(path: Path) -> Logits:
    model = kilnc.compile(path, state="auto", backends=["native"])
    return lambda ids: model.stream().run(feeds(ids))["logits"][0]


def with_onnxruntime(path: Path) -> Logits:
    session = onnxruntime.InferenceSession(path)
    caches = (x for x in session.get_inputs() if "past" in x.name)
    empty = {x.name: np.zeros((1, x.shape[1], 0, 64), np.float32) for x in caches}
    return lambda ids: session.run(["logits"], feeds(ids) | empty)[0][0]


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def divergences(exact: Logits, others: dict[str, Logits], windows: np.ndarray) -> dict[str, float]:
    totals = dict.fromkeys(others, 0.0)
    for ids in windows:
        expected = log_softmax(exact(ids))
        for name, logits in others.items():
            each = (np.exp(expected) * (expected - log_softmax(logits(ids)))).sum(-1)
            totals[name] += float(each.mean()) / len(windows)
    return totals


def equal_greedy_tokens(generator: kilnc.TextGenerator, original: Path, prompt: list[int]) -> int:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    theirs = model.generate(
        torch.tensor([prompt]), max_new_tokens=100, do_sample=False, eos_token_id=None
    )
    ours = list(generator.generate_ids(prompt, 100, ignore_eos=True))
    return int(np.cumprod(theirs[0, len(prompt) :].numpy() == ours).sum())


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))


def measure(name: str, arguments: argparse.Namespace) -> None:
    exact = built_folder(name, arguments.folder, "fp32") / "model.onnx"
    theirs, ours = int4_folder(name, arguments.folder) / "model.onnx", exact.with_name("int4.onnx")
    generator = kilnc.TextGenerator(exact)
    ids = generator.tokenizer.encode(arguments.scored.read_text())[: arguments.windows * WINDOW]
    models = {"ONNX Runtime": with_onnxruntime(theirs), "kilnc": with_kilnc(theirs)}
    if arguments.calibration:
        kilnc.compress(exact, arguments.calibration, weights="int4").save(ours)
        models["own file"] = with_kilnc(ours)
    found = divergences(with_kilnc(exact), models, np.reshape(ids, (-1, WINDOW)))
    for label, value in found.items():
        print(f"{name}, {label}: KL divergence {value:.4f}, {value / found['ONNX Runtime']:.3f}x")
    if arguments.calibration:
        print(
            f"{name}: the own file has {size_of(ours) / size_of(theirs):.3f} of the builder's size"
        )
    equal = equal_greedy_tokens(generator, source(name, arguments.folder), ids[:32])
    print(f"{name}: in float32, the first {equal} of 100 greedy tokens equal transformers'")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["smollm2-135m"])
    parser.add_argument("--scored", type=Path, required=True, help="the text to score on")
    parser.add_argument("--calibration", type=Path, help="a .txt file, to compress with")
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens")
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER)
    arguments = parser.parse_args()
    for name in arguments.models:
        measure(name, arguments)


if __name__ == "__main__":
    main()
