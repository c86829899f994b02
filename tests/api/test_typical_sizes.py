"""`at=` and the guesses without it choose schedules, and leave the dimensions dynamic."""

import numpy as np
import pytest

import kilnc
from kilnc.compiler.onnx.typical_sizes import typical_sizes
from tests.support.models import Builder, assert_matches_reference, launches, normal

RANDOM = np.random.default_rng(0)


def convolution():
    b = Builder()
    return b.model(b.Relu(b.Conv(b.input("x", ("n", 256, "t")), normal(RANDOM, 256, 256, 3))))


def test_the_algorithm_follows_the_hint_and_serves_any_size():
    feeds = [{"x": normal(RANDOM, 2, 256, length)} for length in (3, 70)]
    small, large = (
        assert_matches_reference(convolution(), *feeds, at={"x": (1, 256, length)})
        for length in (4, 900)
    )
    assert small.inputs[0].shape == ("n", 256, "t")
    assert "line_products" in str(launches(large))
    assert "line_products" not in str(launches(small))


def test_several_points_give_their_geometric_mean():
    points = [{"x": (1, 256, 10)}, {"x": (16, 256, 1000)}]
    assert typical_sizes(convolution().graph, points) == {"n": 4, "t": 100}


@pytest.mark.parametrize(
    ("shape", "guessed"),
    [
        (("n", 3, "h", "w"), {"h": 320, "w": 320}),
        (("n", "h", "w", 3), {"h": 320, "w": 320}),
        (("n", "t"), {"t": 16384}),
        (("n", 1, "t"), {"t": 16384}),
        (("n", 80, "t"), {}),
        (("n", 12, "t", 64), {}),
    ],
)
def test_guesses_go_by_role(shape, guessed):
    b = Builder()
    assert typical_sizes(b.model(b.Conv(b.input("x", shape), 1.0)).graph, []) == guessed


@pytest.mark.parametrize(
    ("at", "message"),
    [
        ({"y": (1, 256, 9)}, "Cannot apply `at`"),
        ({"x": (1, 255, 9)}, r"so it cannot be \(1, 255, 9\)"),
        ({"x": (1, 256, -9)}, "whole numbers"),
        ((1, 256, 9), "`at` must be a dictionary"),
    ],
)
def test_a_bad_hint(at, message):
    with pytest.raises(kilnc.InputError, match=message):
        kilnc.compile(convolution(), at=at)
