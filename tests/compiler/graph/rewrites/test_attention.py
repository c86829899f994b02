"""Attention by blocks of keys: any mask gives the right answer, and hidden keys are skipped."""

import numpy as np
import pytest

import kilnc
from tests.support.models import (
    Builder,
    assert_close,
    assert_matches_reference,
    launches,
    normal,
    reference,
    run,
)

LOWEST = float(np.finfo(np.float32).min)


def positions(b, x, axis):
    length = b.Gather(b.Shape(x), np.int64(2))
    return b.Unsqueeze(b.Range(np.int64(0), length, np.int64(1)), np.array([axis]))


def causal(b, scores, query, key):
    return b.Add(scores, b.Where(b.Greater(key, query), -np.inf, 0.0))


def windowed(b, scores, query, key):
    return b.Where(b.Less(b.Abs(b.Sub(key, query)), np.int64(40)), scores, LOWEST)


def fed(b, scores, query, key):
    return b.Add(scores, b.input("bias", (1, 1, "queries", "keys")))


def padded(b, scores, query, key):
    return b.Add(causal(b, scores, query, key), b.input("bias", (2, 1, 1, "keys")))


def attention(mask, queries="queries", keys="keys", or_zero=False, size=20):
    b = Builder()
    q, k, v = (
        b.input(x, (2, 2, n, size)) for x, n in zip("qkv", (queries, keys, keys), strict=True)
    )
    scores = b.Mul(b.MatMul(q, b.Transpose(k, perm=[0, 1, 3, 2])), 0.5)
    weights = b.Softmax(mask(b, scores, positions(b, q, 1), positions(b, k, 0)) if mask else scores)
    return b.model(b.MatMul(b.Where(b.IsNaN(weights), 0.0, weights) if or_zero else weights, v))


def feeds(queries, keys, mask=None, size=20):
    random = np.random.default_rng(keys)
    arrays = {
        x: normal(random, 2, 2, n, size) for x, n in zip("qkv", (queries, keys, keys), strict=True)
    }
    if mask in (fed, padded):
        shape = (1, 1, queries, keys) if mask is fed else (2, 1, 1, keys)
        bias = np.zeros(shape, np.float32)
        bias[..., : keys // 2] = LOWEST  # The first blocks hide everything.
        bias[0, 0, :2] = LOWEST  # These queries see all keys alike.
        arrays["bias"] = bias
    return arrays


def schedules(model):
    return str([kernel["schedule"] for kernel in model.variant["kernels"]])


@pytest.mark.parametrize("mask", [None, causal, windowed, fed, padded])
def test_any_mask_at_any_length(mask):
    sizes = (1, 1), (1, 400), (7, 193), (53, 53), (401, 401), (130, 600), (0, 5)
    model = assert_matches_reference(attention(mask), *(feeds(*x, mask) for x in sizes))
    assert "online_softmax" in schedules(model)


def test_at_each_level(level):
    model = assert_matches_reference(attention(causal, 300, 300), feeds(300, 300), target=level)
    assert "online_softmax" in schedules(model)


def test_in_bfloat16(bfloat16_level):
    options = {"target": bfloat16_level, "precision": "bf16", "tolerance": 3e-2}
    assert_matches_reference(attention(causal, size=32), feeds(290, 290, size=32), **options)


def test_a_maximum_that_rises_or_falls_from_block_to_block():
    arrays = feeds(9, 700)
    arrays["k"] *= np.linspace(0.1, 30, 700, dtype=np.float32)[:, None]
    assert_matches_reference(
        attention(None), arrays, arrays | {"k": arrays["k"][:, :, ::-1].copy()}
    )


@pytest.mark.parametrize("or_zero", [False, True])
def test_a_query_that_sees_nothing(or_zero):
    arrays = feeds(20, 500, fed)
    arrays["bias"][0, 0, 3] = -np.inf
    (y,) = run(assert_matches_reference(attention(fed, or_zero=or_zero), arrays), arrays)
    assert (y[:, :, 3] == 0 if or_zero else np.isnan(y[:, :, 3])).all()


def test_no_keys_give_zeros():
    assert not run(kilnc.compile(attention(None)), feeds(3, 0))[0].any()


def test_hidden_blocks_are_not_read():
    proto, arrays = attention(causal), feeds(100, 1000)
    (expected,) = reference(proto, arrays)
    arrays["v"][:, :, 400:] = np.nan
    assert_close(run(kilnc.compile(proto), arrays)[0], expected)


def test_a_mask_of_positions_is_never_stored():
    model = kilnc.compile(attention(windowed))
    assert launches(model) == [["formula"], ["matmul", "mul", "formula", "attend"]]


def test_weights_that_are_an_output_are_computed_whole():
    b = Builder()
    weights = b.Softmax(b.input("x", (3, 300)))
    proto = b.model(weights, b.MatMul(weights, b.input("v", (300, 8))))
    random = np.random.default_rng(0)
    model = assert_matches_reference(
        proto, {"x": normal(random, 3, 300), "v": normal(random, 300, 8)}
    )
    assert launches(model) == [["softmax"], ["matmul"]]
