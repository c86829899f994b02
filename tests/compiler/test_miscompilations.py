"""Graphs of the kinds that other compilers have got wrong, mostly by a rewrite that is too eager.

Faults of a single operator are tested in `onnx/operators/`.
"""

import math

import numpy as np
import pytest

import kilnc
from kilnc.base import dims
from kilnc.compiler.job import Job
from kilnc.ir.program import Reserve
from tests.support.models import (
    Builder,
    assert_close,
    assert_matches_reference,
    launches,
    normal,
    run,
)

random = np.random.default_rng(0)
IMAGE = normal(random, 2, 5, 5, 5)  # Equal sizes, so that a wrong axis still fits.
FILTERS, MATRIX, FIVE = normal(random, 5, 5, 3, 3), normal(random, 5, 5), normal(random, 5)
NO_KEYS = np.where(np.arange(5)[:, None] == 3, -math.inf, 0).astype(np.float32)
SAME = {"pads": [1] * 4}


def attention(b, x, guarded):
    shares = b.Softmax(b.Add(b.MatMul(x, b.Transpose(x, perm=[0, 1, 3, 2])), NO_KEYS))
    return b.MatMul(b.Where(b.IsNaN(shares), 0.0, shares) if guarded else shares, x)


def spelled_softmax(b, x, peak_axis=-1, logarithm=False):
    shifted = b.Sub(x, b.ReduceMax(x, [peak_axis]))
    total = b.ReduceSum(weights := b.Exp(shifted), [-1])
    return b.Sub(shifted, b.Log(total)) if logarithm else b.Div(weights, total)


GRAPHS = {
    "a masked row is NaN": lambda b, x: attention(b, x, False),
    "a guarded row is zero": lambda b, x: attention(b, x, True),
    "a fused value is an output": lambda b, x: [y := b.Add(b.MatMul(x, MATRIX), FIVE), b.Relu(y)],
    "a relaid value is an output": lambda b, x: [y := b.Conv(x, FILTERS), b.Conv(y, FILTERS)],
    "a residual is read again": lambda b, x: b.Mul(
        b.Add(b.Conv(y := b.Conv(x, FILTERS, **SAME), FILTERS, **SAME), y), y
    ),
    "a sum along the width": lambda b, x: b.Add(b.Conv(x, FILTERS, FIVE, **SAME), FIVE),
    "a factor along the width": lambda b, x: b.Mul(b.Conv(x, FILTERS, **SAME), FIVE),
    "zeros padded before a pool": lambda b, x: b.MaxPool(
        b.Pad(b.Neg(b.Abs(x)), [0, 0, 1, 2, 0, 0, 2, 1]), kernel_shape=[2, 2]
    ),
    "a pool pads with nothing": lambda b, x: b.MaxPool(
        b.Neg(b.Abs(x)), kernel_shape=[4, 4], auto_pad="SAME_LOWER"
    ),
    "no window starts in padding": lambda b, x: b.MaxPool(
        x, kernel_shape=[2, 2], strides=[3, 3], pads=[1] * 4, ceil_mode=1
    ),
    "a transpose that is none": lambda b, x: b.Gemm(
        b.Transpose(b.ReduceSum(x, [0, 1], keepdims=0), perm=[0, 1]), MATRIX
    ),
    "a sum wider than its product": lambda b, x: b.Add(
        b.MatMul(b.ReduceSum(x, [0, 1, 2]), MATRIX), IMAGE
    ),
    "a neutral operand widens": lambda b, x: [
        b.Mul(x, np.ones((3, 1, 1, 1, 1), np.float32)),
        b.Add(x, np.zeros((1,) * 6, np.float32)),
    ],
    "casts truncate": lambda b, x: [b.Cast(b.Cast(x, to=6), to=code) for code in (1, 9)],
    "zero copies the nearest shape": lambda b, x: b.Reshape(
        b.Reshape(x, [-1, 25, 5]), [0, 0, 5, 1]
    ),
    "allowzero with a minus one": lambda b, x: b.Reshape(x, [-1, 25], allowzero=1),
    "integers beyond 32 bits": lambda b, x: b.Div(
        b.Add(b.Mul(b.Cast(x, to=7), 2**55 + 1), 2**53 + 1), -3
    ),
    "a negative base": lambda b, x: [b.Pow(x, power) for power in (5.0, -2.0, 0.0)],
    "a large mean": lambda b, x: b.LayerNormalization(b.Add(b.Round(b.Mul(x, 99.0)), 8192.0), FIVE),
    "softmax spelled out": spelled_softmax,
    "its logarithm spelled out": lambda b, x: spelled_softmax(b, x, logarithm=True),
    "what only looks like softmax": lambda b, x: spelled_softmax(b, x, peak_axis=2),
}


@pytest.mark.parametrize("batch", [2, "n"])
@pytest.mark.parametrize("name", GRAPHS)
def test_graph(name, batch):
    b = Builder()
    outputs = np.atleast_1d(GRAPHS[name](b, b.input("x", (batch, 5, 5, 5)))).tolist()
    assert_matches_reference(b.model(*outputs), {"x": IMAGE}, backends=["native"], tolerance=5e-5)


def test_a_softmax_that_is_spelled_out_becomes_one():
    b = Builder()
    assert launches(kilnc.compile(b.model(spelled_softmax(b, b.input("x", (3, 9)))))) == [
        ["softmax"]
    ]


def test_float16_weights_are_widened_and_a_cast_still_rounds():
    b, x, weights = Builder(), IMAGE.astype(np.float16), MATRIX.astype(np.float16)
    large = b.Mul(b.MatMul(b.input("x", ("n", 5, 5, 5), np.float16), weights), np.float16(6e4))
    rounded = b.Cast(b.Add(b.Cast("x", to=1), 2000.0), to=10)
    proto = b.model(b.Div(large, np.float16(6e4)), b.Sub(rounded, np.float16(2000)), "x")
    product, steps, same = run(kilnc.compile(proto), {"x": x})
    assert {product.dtype, steps.dtype} == {x.dtype} and (same == x).all()
    assert_close(product, np.float32(x) @ np.float32(weights), 1e-3)
    assert (steps == np.float16(np.float32(x) + 2000) - 2000).all()


FLOAT16_OVERFLOWS = {
    "sum": lambda b, x: b.Div(x, b.ReduceSum(b.Abs(x), [-1])),
    "norm": lambda b, x: b.Div(x, b.Sqrt(b.ReduceMean(b.Mul(x, x), [-1]))),
    "squares": lambda b, x: b.Div(x, b.Sqrt(b.ReduceSumSquare(x, [-1]))),
    "clip": lambda b, x: b.Sqrt(b.Clip(b.Mul(x, x), np.float16(0))),
}


@pytest.mark.parametrize("has_weights", [False, True])
@pytest.mark.parametrize("name", FLOAT16_OVERFLOWS)
def test_float16_intermediates_do_not_overflow(name, has_weights):
    b, x = Builder(), (normal(random, 3, 64) * 3e3).astype(np.float16)
    y = FLOAT16_OVERFLOWS[name](b, b.input("x", ("n", 64), np.float16))
    y = b.MatMul(y, np.eye(64, dtype=np.float16)) if has_weights else y
    assert_matches_reference(b.model(y), {"x": x}, tolerance=2e-3, backends=["native"])


def test_a_variant_that_is_not_taken_reserves_nothing():
    """The variant for long sums keeps 64 partial results."""
    b = Builder()
    proto = b.model(b.MatMul(b.input("a", ("m", "k")), b.input("b", ("k", "n"))))
    reserved = (x.bytes for x in Job.of(proto).run().program.instructions if isinstance(x, Reserve))
    sizes = {"m": 11000, "k": 8, "n": 11000, "#threads": 2}
    assert dims.evaluate(dims.total(reserved), sizes) < 1 << 20


def test_a_slice_to_a_far_end_takes_no_more_memory_than_it_has_elements():
    """The slices' ends bound the fused stages' extents, but far too loosely to allocate by."""
    b = Builder()
    rows = b.Slice(b.input("x", ("n", 6, "height", "width")), [2], [2**30], [2])
    softmax = b.Softmax(b.Slice(rows, [1], [2**30], [3]), axis=1)
    proto = b.model(b.Mul(b.CumSum(softmax, np.array(3)), 0.5))
    assert_matches_reference(proto, {"x": normal(random, 3, 6, 17, 17)})


def test_an_index_that_wraps_only_after_a_few_iterations_of_its_loop(level):
    b, random = Builder(), np.random.default_rng(0)
    half = b.Split(b.input("x", (1, 5, 64, 10)), [32, 32], axis=2, outputs=2)[1]
    proto = b.model(b.MatMul(b.Reshape(half, [1, 32, 5, 10]), normal(random, 10, 10)))
    assert_matches_reference(proto, {"x": normal(random, 1, 5, 64, 10)}, target=level)
