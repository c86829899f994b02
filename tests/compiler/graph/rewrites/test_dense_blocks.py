import numpy as np
import pytest

from tests.support.models import Builder, assert_matches_reference, launches, normal


def dense_block(b, random, window, space):
    features = [b.Conv(b.input("x", ("n", 3, *space)), normal(random, 24, 3, 1, 1))]
    for layer in range(4):
        x = b.Concat(*features, axis=1) if layer else features[0]
        weights = normal(random, 24, 24 * len(features), window, window) / 20
        features.append(b.Relu(b.Conv(x, weights, pads=[window // 2] * 4)))
    return features


def copies(model):
    return sum(operators == ["copy"] for operators in launches(model))


@pytest.mark.parametrize("space", [("h", "w"), (37, 42)])
@pytest.mark.parametrize("window", [1, 3])
def test_layers_write_straight_into_one_buffer(window, space):
    b, random = Builder(), np.random.default_rng(0)
    first, *_, last = dense_block(b, random, window, space)
    proto = b.model(b.ReduceMean(b.Add(first, last), np.array([2, 3])))
    assert not copies(assert_matches_reference(proto, {"x": normal(random, 2, 3, 37, 42)}))


def test_pieces_that_are_outputs_or_in_another_order_stay_right():
    b, random = Builder(), np.random.default_rng(0)
    features = dense_block(b, random, 3, ("h", "w"))
    orders = [0, 1], [0, 1, 2], [0, 1, 1], [0, 2, 1], [0, 1, 2, 3]
    joined = [b.Concat(*(features[at] for at in order), axis=1) for order in orders]
    proto = b.model(*joined, b.Concat(*features[:3], axis=2), features[1])
    assert_matches_reference(proto, {"x": normal(random, 2, 3, 9, 10)})
