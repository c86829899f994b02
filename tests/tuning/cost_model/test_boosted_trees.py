"""The default cost model and its pretrained priors."""

import json

import numpy as np

from kilnc.tuning import BoostedTrees
from kilnc.tuning.cost_model import boosted_trees
from tests.tuning.tasks import matmul, random_candidates, task_of


def test_the_cost_model_learns_an_order_that_it_was_not_shipped_with():
    found = random_candidates(task_of(matmul(64, 256, 128)), 80)
    features = [one.features for one in found]
    throughputs = np.float32([1 / one.choices[":c.sums.tile"][0] for one in found])
    model, held_out = BoostedTrees(), slice(60, None)
    model.update(features[:60], throughputs[:60], np.zeros(60, int))
    assert np.corrcoef(model.predict(features[held_out]), throughputs[held_out])[0, 1] > 0.6


def test_a_cpu_with_no_model_of_its_own_gets_the_mean_of_those_shipped(monkeypatch):
    features = [one.features for one in random_candidates(task_of(matmul(64, 256, 128)), 8)]

    def scores(design):
        monkeypatch.setattr(boosted_trees.llvm, "get_host_cpu_name", lambda: design)
        return BoostedTrees().predict(features)

    each = [
        scores(path.name.removesuffix(".json.gz")) for path in boosted_trees.PRETRAINED.iterdir()
    ]
    assert not np.allclose(each[0], each[1])
    assert np.allclose(scores("abacus"), np.mean(each, axis=0))


def test_every_release_of_xgboost_reads_the_shipped_base_score_as_zero():
    for prior in BoostedTrees()._priors:
        score = json.loads(prior.save_config())["learner"]["learner_model_param"]["base_score"]
        assert float(score.strip("[]")) == 0
