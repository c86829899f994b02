"""Meeting an accuracy budget by keeping nodes in float."""

import numpy as np
import pytest

import kilnc
from kilnc.compression.data.samples import Samples
from kilnc.compression.search.mixed_precision import fewest_in_float
from tests.support.models import (
    Builder,
    normal,
    reference,
)
from tests.support.networks import reseed, weight


def fragile_network():
    """The second layer reads a small signal on a large offset, which 8 bits cannot hold."""
    b, weights = Builder(), weight(32, 32)
    x = b.Add(b.MatMul(b.input("x", ("n", 32)), weight(32, 32), name="first"), 2000.0)
    x = b.MatMul(x, weights - weights.mean(0), name="fragile")
    return b.model(b.MatMul(b.Tanh(x), weight(32, 4), name="last"))


reseed()
NETWORK = fragile_network()
DATA = {"x": normal(np.random.default_rng(0), 400, 32)}
LABELS = reference(NETWORK, DATA)[0].argmax(1)
HELD_OUT = np.isin(range(400), list(Samples(range(400).__iter__, 400, {}).halves()[1]))

pytestmark = pytest.mark.filterwarnings("ignore:The compressed model's outputs")


def hits(outputs, labels):
    return (outputs["last.0"].argmax(1) == labels).mean()


@pytest.mark.parametrize(
    ("labels", "metric", "measure"),
    [
        ({"labels": LABELS}, None, "labels"),
        ({"labels": LABELS}, hits, "metric"),
        ({}, None, "agree"),
    ],
)
def test_only_the_sensitive_layer_stays_in_float(labels, metric, measure):
    result = kilnc.compress(NETWORK, DATA | labels, max_drop=5, metric=metric)
    accuracy = result.report["accuracy"]
    assert result.report["kept_in_float"] == ["fragile"]
    assert list(result.plan["quantizer"]["nodes"]) == ["first", "last"]
    assert measure in accuracy["measure"] and accuracy["samples"] == 200 and accuracy["drop"] <= 5
    outputs = kilnc.compile(result.model).run({"x": DATA["x"][HELD_OUT]})
    assert accuracy["after"] == pytest.approx(100 * hits(outputs, LABELS[HELD_OUT]))


def test_a_layer_that_stands_out_stays_in_float_with_no_budget():
    assert kilnc.compress(NETWORK, DATA).report["kept_in_float"] == ["fragile"]


def test_both_halves_have_both_kinds_of_alternating_data():
    assert 80 < HELD_OUT[::2].sum() < 120 and HELD_OUT.sum() == 200


def test_what_scores_does_not_calibrate():
    louder = {"x": DATA["x"] * np.float32(1 + 50 * HELD_OUT)[:, None]}
    plans = (kilnc.compress(NETWORK, data, max_drop=100).plan for data in (DATA, louder))
    assert next(plans) == next(plans)


def test_a_budget_that_cannot_be_met_says_what_was_reached():
    with pytest.raises(kilnc.BudgetError, match="least drop reached was") as raised:
        kilnc.compress(NETWORK, DATA, max_drop=-1, score_data=DATA | {"labels": LABELS})
    accuracy = raised.value.result.report["accuracy"]
    assert not accuracy["met"] and 0 <= accuracy["drop"] < 5 and accuracy["samples"] == 400


def test_labels_that_are_no_classes_are_refused():
    with pytest.raises(kilnc.InputError, match="up to 4"):
        kilnc.compress(NETWORK, DATA | {"labels": LABELS * 0 + 4}, max_drop=1)


@pytest.mark.parametrize("needed", ["a", "c", "bf", "adg", "abcdefg"])
def test_the_search_keeps_no_layer_that_it_can_do_without(needed):
    assert fewest_in_float("abcdefgh", lambda kept: set(needed) <= set(kept)) == list(needed)
    assert fewest_in_float("abcdefgh", lambda kept: len(kept) == 8) is None
