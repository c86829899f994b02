"""Pruning that is followed by distillation counts errors by how far they move the outputs."""

import numpy as np
import pytest

import kilnc
from kilnc.compiler.onnx import read_source
from kilnc.compression.data.samples import Batch, Samples
from kilnc.compression.distill.gradients import measure_influence
from kilnc.compression.graph.moments import Moments
from kilnc.compression.graph.network import Network
from kilnc.measure.accuracy import relative_error
from tests.compression.helpers import distiller
from tests.support.models import Builder, normal, reference

pytestmark = pytest.mark.filterwarnings("ignore:The compressed model's outputs")

RANDOM = np.random.default_rng(0)
TOKENS, UNSEEN = ({"x": normal(RANDOM, 200, 6, 16)} for _ in range(2))


def classifier(final=1.0):
    """Only feature 0 of token 0 is read, and only 16 quiet units of 64 write that feature."""
    b, random = Builder(), np.random.default_rng(1)
    second, last = normal(random, 64, 16), np.zeros((16, 2), np.float32)
    second[:16, 1:], second[16:, 0], last[0] = 0, 0, (final, -final)
    second[:16] = np.sign(second[:16]) / 2
    x = b.input("x", ("n", 6, 16))
    branch = b.MatMul(b.Relu(b.MatMul(x, normal(random, 16, 64), name="wide")), second)
    return b.model(b.MatMul(b.Gather(b.Add(x, branch), 0, axis=1), last)), branch


def influence(final):
    proto, branch = classifier(final)
    samples = Samples(lambda: iter([Batch(TOKENS, None, 200)]), 1, {})
    network = Network(read_source(proto), 1)
    return measure_influence(network, [branch], samples, lambda *_: None).get(branch)


def test_only_the_token_and_the_feature_that_are_read_count_in_full():
    found = influence(1.0)
    tokens = found.tokens[0].reshape(200, 6)
    np.testing.assert_allclose(tokens, np.sqrt(np.eye(1, 6).repeat(200, 0) * 6 + 0.01), 1e-4)
    expected = np.diag(np.eye(1, 16)[0] * 16 + 0.02)
    np.testing.assert_allclose(found.directions @ found.directions.T, expected, atol=1e-5)


def test_a_tensor_without_gradients_is_left_out():
    assert influence(0.0) is None


def test_the_units_that_reach_the_output_are_kept(tmp_path):
    proto, _ = classifier()
    options = {"prune": 0.25, "quantize": False, "checkpoints": tmp_path}
    plain, guided = (
        kilnc.compress(proto, TOKENS, x, **options) for x in (None, distiller(epochs=1))
    )
    assert guided.plan["pruner"]["groups"]["wide"]["kept"] == list(range(16))
    exact = reference(proto, UNSEEN)
    assert relative_error(reference(guided.model, UNSEEN), exact) < 0.02
    assert relative_error(reference(plain.model, UNSEEN), exact) > 0.1


def test_a_row_of_weight_two_counts_as_two_rows():
    rows, weights = normal(RANDOM, 1500, 3) + 5, RANDOM.integers(1, 4, 1500)
    moments = Moments("x", 3)
    for part in np.split(np.arange(1500), 5):
        moments.add(rows[part], np.float32(weights[part]))
    np.testing.assert_allclose(moments.mean, np.average(rows, 0, weights), 1e-5)
    expected = np.cov(rows.T, fweights=weights, bias=True)
    np.testing.assert_allclose(moments.covariance, expected, atol=1e-5)
    assert moments.count == pytest.approx(weights.sum() ** 2 / np.square(weights).sum())
