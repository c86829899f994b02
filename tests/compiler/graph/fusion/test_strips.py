import numpy as np
import pytest

from tests.support.models import Builder, assert_matches_reference, launches, normal

RANDOM = np.random.default_rng(0)


def separable(stride=1, gated=False):
    b = Builder()
    x = b.Relu(b.input("x", ("n", 20, "h", "w")))
    y = b.HardSwish(
        b.Conv(x, normal(RANDOM, 20, 1, 3, 3), group=20, pads=[1] * 4, strides=[stride] * 2)
    )
    y = b.Mul(y, b.GlobalAveragePool(y)) if gated else y
    y = b.Conv(y, normal(RANDOM, 20, 20, 1, 1), normal(RANDOM, 20))
    return b.model(b.GlobalMaxPool(b.Relu(y)))


def convolutions(proto, side, **options):
    feeds = [{"x": normal(RANDOM, 2, 20, *size)} for size in ((1, 1), (5, 61), (14, 9))]
    model = assert_matches_reference(
        proto, *feeds, at={"x": (1, 20, side, side)}, threads=2, **options
    )
    return [count for ops in launches(model) if (count := ops.count("convolve"))]


@pytest.mark.parametrize("stride", [1, 2])
def test_a_large_image_goes_through_both_convolutions_in_strips(stride, level):
    assert convolutions(separable(stride), 1000, target=level) == [2]


def test_a_small_image_does_not():
    assert convolutions(separable(), 14) == [1, 1]


def test_nor_one_that_is_gated_by_its_mean():
    assert convolutions(separable(gated=True), 1000) == [1, 1]
