import numpy as np
import pytest

from tests.support.models import Builder, assert_matches_reference, launches, normal


def convolved(b, random, channels, space, offset=0.0):
    x = b.input("x", ("n", 3, *space))
    weights = normal(random, channels, 3, *[1] * len(space))
    return b.Conv(x, weights, normal(random, channels) + np.float32(offset))


def as_exported(b, random, x, groups, channels, rank):
    """PyTorch's GroupNorm, but with a scale and a bias for the groups too."""
    grouped = b.Reshape(x, np.array([0, groups, -1]))
    grouped = b.InstanceNormalization(grouped, normal(random, groups), normal(random, groups))
    scale = normal(random, channels, *[1] * (rank - 2))
    return b.Add(b.Mul(b.Reshape(grouped, b.Shape(x)), scale), scale)


def normalizes(model):
    return any("normalize" in operators for operators in launches(model))


@pytest.mark.parametrize("space", [("w",), ("h", "w"), (5, 6)])
@pytest.mark.parametrize("groups", [1, 4, 20])
def test_groups_are_normalized_by_their_channels_moments(groups, space):
    b, random = Builder(), np.random.default_rng(0)
    y = as_exported(b, random, convolved(b, random, 20, space), groups, 20, 2 + len(space))
    feeds = [{"x": normal(random, batch, 3, *(5, 6)[-len(space) :])} for batch in (1, 3)]
    assert not normalizes(assert_matches_reference(b.model(b.Relu(y)), *feeds))


def test_a_large_mean_does_not_cancel_the_variance():
    b, random = Builder(), np.random.default_rng(0)
    x = convolved(b, random, 16, (9, 9), offset=300)
    y = b.InstanceNormalization(b.Reshape(x, np.array([0, 2, -1])), *np.ones((2, 2), np.float32))
    feeds = {"x": normal(random, 2, 3, 9, 9)}
    assert not normalizes(assert_matches_reference(b.model(y), feeds))


@pytest.mark.parametrize("shape", [[0, 3, -1], [0, 32, -1], [1, 4, -1]])
def test_other_reshapes_keep_their_own_groups(shape):
    b, random = Builder(), np.random.default_rng(0)
    x = b.Reshape(convolved(b, random, 16, (6, 6)), np.array(shape))
    y = b.InstanceNormalization(x, normal(random, shape[1]), normal(random, shape[1]))
    assert normalizes(assert_matches_reference(b.model(y), {"x": normal(random, 2, 3, 6, 6)}))


def test_an_image_in_planes_is_normalized_in_one_kernel():
    b, random = Builder(), np.random.default_rng(0)
    y = as_exported(b, random, b.input("x", (2, 16, 6, 6)), 4, 16, 4)
    assert normalizes(assert_matches_reference(b.model(y), {"x": normal(random, 2, 16, 6, 6)}))
