"""Race text generation at 4 bits against ONNX Runtime GenAI and llama.cpp.

The folders come from `language_models.py`. Each round has a new prompt, since all three would reuse
a cached one. A prompt is timed up to its first token, and generation over the next 32.
"""

from __future__ import annotations

import argparse
import json
import statistics
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from language_models import MODELS, gguf_file, int4_folder
from suite import DEFAULT_FOLDER

import kilnc
from kilnc import te
from kilnc.measure.timer import time_calls

TOKENS = 32
CONTEXT = 2048
KEPT_ALIVE: list[object] = []  # Callbacks that C code holds.
Generate = Callable[[list[int]], Iterator[int]]


def with_kilnc(folder: Path, threads: int) -> tuple[Generate, kilnc.Model]:
    generator = kilnc.TextGenerator(folder, threads=threads)
    return lambda ids: generator.generate_ids(ids, TOKENS + 1, ignore_eos=True), generator.model


def with_genai(folder: Path, threads: int) -> Generate:
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    options = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": options}}))
    model = genai.Model(config)
    (parameters := genai.GeneratorParams(model)).set_search_options(
        max_length=CONTEXT, min_length=CONTEXT - 1
    )
    generator = genai.Generator(model, parameters)

    def generate(ids: list[int]) -> Iterator[int]:
        generator.rewind_to(0)
        generator.append_tokens(np.array(ids, np.int32))
        while True:
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    return generate


def with_llama_cpp(path: Path, threads: int, flash_attention: bool) -> Generate:
    """Through its C interface, so that Python adds nothing to it."""
    import llama_cpp as llama

    llama.llama_log_set(quiet := llama.llama_log_callback(lambda *_: None), None)
    KEPT_ALIVE.append(quiet)
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
    options = llama.llama_context_default_params()
    options.n_ctx, options.n_threads, options.n_threads_batch = CONTEXT, threads, threads
    options.flash_attn_type = int(flash_attention)
    context = llama.llama_init_from_model(model, options)
    words = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def generate(ids: list[int]) -> Iterator[int]:
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        while True:
            tokens = (llama.llama_token * len(ids))(*ids)
            assert not llama.llama_decode(context, llama.llama_batch_get_one(tokens, len(ids)))
            logits = np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (words,))
            ids = [int(logits.argmax())]
            yield ids[0]

    return generate


def rates(generate: Generate, ids: list[int]) -> tuple[float, float]:
    """Tokens a second, for the prompt and for generation."""
    time.sleep(0.1)  # For the last contestant's threads to stop spinning.
    start = time.perf_counter()
    next(tokens := generate(ids))
    first = time.perf_counter()
    assert len(list(islice(tokens, TOKENS))) == TOKENS
    return len(ids) / (first - start), TOKENS / (time.perf_counter() - first)


def bandwidth_meter(threads: int, weights: memoryview) -> Callable[[], float]:
    """Gives the bytes a second at which a plain sum reads the very memory of the weights."""
    data = np.frombuffer(weights[: len(weights) >> 16 << 16], np.int32).reshape(-1, 1 << 14)
    x, k = te.placeholder(data.shape, "int32"), te.reduce_axis((0, data.shape[1]))
    total = kilnc.build([x, te.compute(x.shape[:1], lambda i: te.sum(x[i, k], k))], threads=threads)
    sums = np.empty(len(data), np.int32)
    return lambda: data.nbytes / time_calls(lambda: total(data, sums), 0.5)


def race(name: str, arguments: argparse.Namespace) -> None:
    folder, threads = int4_folder(name, arguments.folder), arguments.threads
    ours, model = with_kilnc(folder, threads)
    contestants = {"kilnc": ours, "GenAI": with_genai(folder, threads)}
    for label, flash in ("llama.cpp", False), ("llama.cpp, flash", True):
        contestants[label] = with_llama_cpp(gguf_file(name, arguments.folder), threads, flash)
    random = np.random.default_rng(0)
    for generate in contestants.values():
        rates(generate, random.integers(100, 20000, 16).tolist())
    weights = model.natives[0].artifact.sections[-1]
    bandwidth = bandwidth_meter(threads, weights)
    for length in arguments.lengths:
        caches = [x for x in model.inputs if x.name in model.state]
        cached = 2 * (length + TOKENS // 2) * len(caches) * caches[0].shape[1] * MODELS[name].head
        rounds, shares = [], []
        for ids in random.integers(100, 20000, (arguments.rounds, length)).tolist():
            rounds.append(
                [rates(generate, ids) for generate in reversed(contestants.values())][::-1]
            )
            shares.append((len(weights) + cached) * rounds[-1][0][1] / bandwidth())
        medians, share = np.median(rounds, axis=0), statistics.median(shares)
        prompt, generation = medians[0] / medians[1:].max(axis=0)
        each = (f"{x} {a:.0f}, {b:.1f}" for x, (a, b) in zip(contestants, medians, strict=True))
        print(
            f"{name} after {length}: prompt {prompt:.2f}x, generation {generation:.2f}x, "
            f"{share:.0%} of the read bandwidth. Tokens a second: {'; '.join(each)}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 1024])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER)
    arguments = parser.parse_args()
    for name in arguments.models:
        race(name, arguments)


if __name__ == "__main__":
    main()
