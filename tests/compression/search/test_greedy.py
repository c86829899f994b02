"""The search for densities and precisions."""

import numpy as np
import pytest

import kilnc
from kilnc.compression.search import greedy
from tests.compression.helpers import DATA, PERCEPTRON, perceptron
from tests.support.models import (
    Builder,
)
from tests.support.networks import reseed, weight

pytestmark = pytest.mark.filterwarnings("ignore:The compressed model's outputs")


def test_the_path_takes_the_least_error_per_saving_first():
    errors = {"dear": {4: 0, 2: 9}, "cheap": {4: 0, 3: 1, 1: 50}}
    costs = [greedy.NodeCost("a", 8, 2, ["dear"]), greedy.NodeCost("b", 8, 8, ["cheap"])]
    path = greedy.SearchSpace({"dear": 4, "cheap": 4}, errors, {"a": 6, "b": 0}, costs).path()
    assert [(*x.counts.values(), *x.quantized, cost) for x, cost in path] == [
        (4, 4, 16), (4, 3, 14), (4, 3, "a", 8), (2, 3, "a", 7), (2, 1, "a", 3)
    ]  # fmt: skip


def test_a_block_is_not_charged_again_for_the_channels_that_it_has_lost():
    errors = {"inside": {4: 0, 1: 6}, "other": {4: 0, 2: 20}}
    costs = [greedy.NodeCost("a", 8, 8, ["inside"], 0), greedy.NodeCost("b", 8, 8, ["other"])]
    path = greedy.SearchSpace({"inside": 4, "other": 4}, errors, {}, costs, [12]).path()
    assert [(*x.counts.values(), x.dropped, cost) for x, cost in path] == [
        (4, 4, 0, 16), (1, 4, 0, 10), (1, 4, 1, 8), (1, 2, 1, 4)
    ]  # fmt: skip


def test_a_search_meets_a_size_and_spares_the_sensitive_group():
    reseed()
    b = Builder()
    x = b.input("x", ("n", 6))
    sides = (
        b.MatMul(b.Relu(b.MatMul(x, weight(6, 256), name=name)), weight(256, 5) * np.float32(scale))
        for name, scale in (("loud", 1), ("quiet", 1e-3))
    )
    result = kilnc.compress(b.model(b.Add(*sides)), DATA, quantize=False, max_size=14_000)
    report = result.report
    assert report["bytes"]["after"] <= 14_000
    assert report["pruned_groups"]["quiet"][0] < report["pruned_groups"].get("loud", [256])[0]
    assert sum(one["chosen"] for one in report["trials"]) == 1


def test_a_search_spares_features_that_its_few_samples_never_fire():
    """As a classifier's last channels, for the classes that the data lacks."""
    reseed()
    b, classes = Builder(), np.eye(64, dtype=np.float32)
    x = b.input("x", ("n", 64))
    rare = b.MatMul(b.Relu(b.MatMul(x, classes, name="rare")), classes)
    faint = b.MatMul(b.Relu(b.MatMul(x, weight(64, 128), name="faint")), weight(128, 64) / 50)
    model, seen = b.model(b.Add(rare, faint)), {"x": classes[:32]}
    result = kilnc.compress(model, seen, quantize=False, max_size=80_000, score_data={"x": classes})
    assert list(result.report["pruned_groups"]) == ["faint"]
    assert result.report["agreement"] == 1


def test_a_search_keeps_an_accuracy_budget_or_says_that_it_cannot():
    report = kilnc.compress(perceptron(128), DATA, prune="auto", max_drop=8).report
    assert report["accuracy"]["drop"] <= 8 and report["pruned_groups"]
    with pytest.raises(kilnc.BudgetError, match="nearest model takes") as caught:
        kilnc.compress(PERCEPTRON, DATA, max_latency=1e-9)
    assert caught.value.result.plan["pruner"]["groups"]
    with pytest.raises(kilnc.BudgetError, match="times as fast"):
        kilnc.compress(PERCEPTRON, DATA, min_speedup=1e9)
    with pytest.raises(kilnc.ConfigurationError, match="needs a budget"):
        kilnc.compress(PERCEPTRON, DATA, prune="auto")
