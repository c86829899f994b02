"""Distillation."""

import numpy as np
import onnx
import pytest

import kilnc
from kilnc.measure.accuracy import relative_error
from tests.compression.helpers import DATA, PERCEPTRON, UNSEEN, distilled, distiller
from tests.support.models import (
    Builder,
    normal,
    reference,
)
from tests.support.networks import reseed, weight

pytestmark = pytest.mark.filterwarnings("ignore:The compressed model's outputs")


def error(result):
    return relative_error(reference(result.model, UNSEEN), reference(PERCEPTRON, UNSEEN))


@pytest.mark.parametrize(
    "config",
    [
        distiller(),
        distiller({"methods": {"mark": {"method_name": "kl", "temperature": 2}}, "marks": "loss"}),
        distiller({"methods": {"output": {"method_name": "lp", "power": 1}}, "op_names": "second"}),
        distiller(optimizer="sgd", learning_rate=1e-3),
    ],
)
def test_distillation_improves_on_the_refit(config):
    result = distilled(config)
    training = result.report["stages"][-1]["training"]
    assert training["after"] < 0.95 * training["before"]
    if not config["distiller"]["strategies"]:
        assert error(result) < 0.95 * error(distilled(None))


def test_gradients_pass_through_roundings_and_the_weights_stay_integers():
    coarse = {"quantizer": [{"methods": {"weight": {"method_name": "static", "nbits": 3}}}]}
    plain, trained = (
        kilnc.compress(PERCEPTRON, DATA, coarse | more) for more in ({}, distiller(epochs=20))
    )
    assert error(trained) < 0.9 * error(plain)
    pairs = zip(plain.model.graph.initializer, trained.model.graph.initializer, strict=True)
    changed = [onnx.numpy_helper.to_array(new) for old, new in pairs if old != new]
    assert {abs(x).max() for x in changed if x.dtype == np.int8} == {3}


def test_gradients_pass_through_upsampling():
    reseed()
    b, data = Builder(), {"x": normal(np.random.default_rng(0), 32, 2, 4, 4)}
    wide = b.Relu(b.Conv(b.input("x", ("n", 2, 4, 4)), weight(32, 2, 3, 3), auto_pad="SAME_UPPER"))
    larger = b.Resize(
        b.Conv(wide, weight(4, 32, 1, 1)), None, np.float32([1, 1, 2, 2]), mode="linear"
    )
    proto = b.model(b.ConvTranspose(larger, weight(4, 1, 2, 2), strides=[2, 2]))
    result = kilnc.compress(proto, data, distiller(epochs=20), prune=0.5, quantize=False)
    training = result.report["stages"][-1]["training"]
    assert training["after"] < training["before"]


def test_a_loss_that_turns_nan_keeps_the_last_good_weights():
    with pytest.warns(kilnc.KilnWarning, match="turned NaN.*last good weights"):
        result = distilled(distiller(optimizer="sgd", learning_rate=1e20))
    *_, pruned, trained = result.report["stages"]
    assert trained["output_error"] == pruned["output_error"] < 1
    # Pruned with the same gradients, and then trained too slowly to change.
    untrained = distilled(distiller(optimizer="sgd", learning_rate=1e-30, epochs=1))
    assert result.model == untrained.model


def test_what_cannot_be_trained_is_said_at_once(monkeypatch):
    with pytest.raises(kilnc.ConfigurationError, match=r"options.*Did you mean 'epochs'"):
        distilled(distiller(epoch=3))
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    with pytest.raises(kilnc.KilnError, match=r"pip install .kilnc\[torch\]"):
        distilled(distiller())
