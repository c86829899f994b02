import math

import numpy as np

import kilnc
from kilnc import te
from kilnc.compiler.graph.rewriter import rewrite
from kilnc.compiler.graph.rewrites.idioms import RULES
from tests.support.graphs import graph_of, op, show, tensor
from tests.support.models import Builder

X = tensor("x", 4, 8)


def recognized(y):
    return show(rewrite(graph_of(y), RULES))


def spelled_gelu(divisor):
    return op.multiply(op.multiply(X, 0.5), op.add(op.erf(op.divide(X, divisor)), 1))


def test_gelu_is_recognized_but_not_a_near_miss():
    assert recognized(spelled_gelu(math.sqrt(2))) == "gelu(x)"
    assert recognized(spelled_gelu(1.5)) == show(spelled_gelu(1.5))


def test_softmax_and_its_logarithm_are_recognized():
    shifted = op.subtract(X, op.reduce(X, reducer=te.max, axes=(1,)))
    total = op.reduce(weights := op.exp(shifted), reducer=te.sum, axes=(1,))
    assert recognized(op.divide(weights, total)) == "softmax(x)"
    assert recognized(op.subtract(shifted, op.log(total))) == "log_softmax(x)"


def test_hard_swish_loses_its_division():
    def spelled(top):
        return op.divide(op.multiply(X, op.minimum(op.maximum(op.add(X, 3), 0), top)), 6)

    assert recognized(spelled(6)) == "mul(x, hard_sigmoid(x))"
    assert recognized(spelled(5)) == show(spelled(5))


def test_mish_needs_no_logarithm_and_keeps_its_digits():
    assert recognized(op.multiply(X, op.tanh(op.softplus(X)))) == "mul(x, tanh_of_softplus(x))"
    x = np.float32([*np.linspace(-80, 80, 4001), 1e-20, -1e-20, 3e38, np.inf, np.nan])
    b = Builder()
    (ours,) = kilnc.compile(b.model(b.Mish(b.input("x", x.shape)))).run({"x": x}).values()
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(ours, x * np.tanh(np.logaddexp(0, x.astype(float))), 1e-6)
