"""Benchmark long attention against the machine's peak, unmasked and causal, and its memory."""

from __future__ import annotations

import argparse
import statistics
from functools import partial
from itertools import islice

import numpy as np
import onnx

import kilnc
from kilnc.base.target import find_target
from kilnc.measure.accuracy import TOLERANCES, relative_error
from kilnc.measure.roofline import peak_operations
from kilnc.measure.timer import interleave, time_calls
from kilnc.runtime import NativeModel

HEADS, HEAD_SIZE = 8, 64


def attention(is_causal: int) -> onnx.ModelProto:
    tensor = f"float[1, {HEADS}, length, {HEAD_SIZE}]"
    return onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 23]>
        attention ({tensor} q, {tensor} k, {tensor} v) => ({tensor} y)
        {{ y = Attention<is_causal = {is_causal}>(q, k, v) }}"""
    )


def check(y: np.ndarray, feeds: dict[str, np.ndarray], is_causal: int) -> None:
    """Every 97th query, in float64."""
    q, k, v = (feeds[name].astype(np.float64) for name in "qkv")
    keys = np.arange(k.shape[2])
    scores = q[:, :, ::97] @ k.swapaxes(2, 3) / HEAD_SIZE**0.5
    weights = np.exp(scores) * ((keys <= keys[::97, None]) | (not is_causal))
    expected = weights @ v / weights.sum(-1, keepdims=True)
    if not (error := relative_error([y[:, :, ::97]], [expected])) <= TOLERANCES["f32"]:
        raise SystemExit(f"Attention is wrong: its relative error is {error:.1e}.")


def arena_bytes(model: NativeModel) -> int:
    return sum(sum(workspace.blocks[1::2]) for workspace in model._workspaces.idle)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", nargs="*", type=int, default=[2048, 8192])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    arguments, random = parser.parse_args(), np.random.default_rng(0)
    print("| Tokens | Unmasked, ms | Share of the peak | Causal over unmasked | Arena, MB |")
    print("|---" * 5 + "|")
    for length in arguments.lengths:
        shape = 1, HEADS, length, HEAD_SIZE
        feeds = {name: random.standard_normal(shape, np.float32) for name in "qkv"}
        models = [kilnc.compile(attention(x), threads=arguments.threads) for x in (0, 1)]
        for is_causal, model in enumerate(models):
            check(model.run(feeds)["y"], feeds, is_causal)
        measures = {at: partial(time_calls, partial(x.run, feeds)) for at, x in enumerate(models)}
        measures["peak"] = partial(peak_operations, find_target("host", arguments.threads))
        rounds = list(islice(interleave(measures), arguments.rounds))
        operations = 4 * HEADS * length * length * HEAD_SIZE
        seconds, share, causal = (
            statistics.median(column)
            for column in zip(
                *((x[0], operations / x[0] / x["peak"], x[1] / x[0]) for x in rounds), strict=True
            )
        )
        memory = max(map(arena_bytes, models)) / 1e6
        print(f"| {length} | {seconds * 1e3:.0f} | {share:.2f} | {causal:.2f} | {memory:.1f} |")


if __name__ == "__main__":
    main()
