"""The report's error and agreement."""

import numpy as np
import pytest

import kilnc
from kilnc.compression.evaluate.agreement import default_agreement
from kilnc.measure.accuracy import relative_error
from tests.compression.helpers import DATA, PERCEPTRON
from tests.support.models import run

COARSE = [{"methods": {"input": {"method_name": "static", "nbits": 3}}}]
pytestmark = pytest.mark.filterwarnings("ignore:The compressed model")


def test_the_figures_are_those_of_all_the_samples():
    data = {"x": DATA["x"] * np.float32([1, 9] * 200)[:, None]}
    with pytest.warns(kilnc.KilnWarning, match="agreement with the original's is only"):
        result = kilnc.compress(PERCEPTRON, data, COARSE)
    (ours,), (exact,) = (run(kilnc.compile(x), data) for x in (result.model, PERCEPTRON))
    errors = np.linalg.norm(ours - exact, axis=1) / np.linalg.norm(exact, axis=1)
    report = result.report
    assert report["output_error"] == pytest.approx(relative_error([ours], [exact]), rel=1e-3)
    assert report["agreement"] == pytest.approx(np.mean(ours.argmax(1) == exact.argmax(1)))
    assert report["worst_sample"]["name"] == f"sample {errors.argmax()}"
    assert (report["samples"], report["samples_calibrated"]) == (400, True)


def test_a_subset_of_much_data_has_its_size_stated():
    report = kilnc.compress(PERCEPTRON, DATA, score_data={"x": np.tile(DATA["x"], (3, 1))}).report
    assert (report["samples"], report["available_samples"]) == (1024, 1200)
    assert not report["samples_calibrated"]


def test_a_result_that_is_no_faster_gets_a_warning(monkeypatch):
    monkeypatch.setattr("kilnc.measure.timer.time_calls", lambda *_: 1.0)
    result = kilnc.compress(PERCEPTRON, DATA)
    with pytest.warns(kilnc.KilnWarning, match="no faster"):
        assert result.report["speedup"] == 1


@pytest.mark.parametrize(
    ("name", "output", "method"),
    [
        ("y", np.ones((1, 4)), "top1"),
        ("sentence_embedding", np.ones((1, 4)), "similarity"),
        ("y", np.ones((1, 3, 4)), "similarity"),
        ("y", np.ones((1, 3, 4)) / 4, "top1"),
        ("logits", np.ones((1, 3, 4)), "top1"),
    ],
)
def test_only_class_scores_are_compared_by_their_argmax(name, output, method):
    assert str(default_agreement({name: output})) == method
