import numpy as np
import pytest

from tests.support.models import Builder, assert_matches_reference, launches, normal

RANDOM = np.random.default_rng(0)
SIZES = (2, 5, 7), (1, 33, 70), (1, 200, 3), (1, 1, 1), (0, 4, 4)


def images(channels, sizes=SIZES):
    return [{"x": normal(RANDOM, batch, channels, *space) - 3} for batch, *space in sizes]


def names(model):
    return [name for operators in launches(model) for name in operators]


@pytest.mark.parametrize(
    ("operator", "channels", "attributes"),
    [
        ("MaxPool", 12, {}),
        ("MaxPool", 3, {"strides": [2, 3], "ceil_mode": 1}),
        ("MaxPool", 12, {"dilations": [2, 1], "pads": [2, 2, 2, 0]}),
        ("AveragePool", 12, {}),
        ("AveragePool", 1, {"strides": [2, 2]}),
        ("AveragePool", 3, {"strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1}),
        ("AveragePool", 12, {"strides": [3, 1], "count_include_pad": 1, "pads": [0, 2, 2, 1]}),
        ("LpPool", 12, {}),
    ],
)
def test_a_lone_pool_reads_a_padded_copy(operator, channels, attributes):
    b, window = Builder(), {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]} | attributes
    y = getattr(b, operator)(b.input("x", ("n", channels, "h", "w")), **window)
    assert "pad" in names(assert_matches_reference(b.model(y), *images(channels, SIZES[:-1])))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.float16, np.float64])
def test_the_margins_never_win_a_maximum(dtype):
    b, x = Builder(), RANDOM.integers(-128, -100, (1, 2, 9, 40)).astype(dtype)
    y = b.MaxPool(b.input("x", x.shape, dtype), kernel_shape=[3, 3], pads=[1, 1, 1, 1])
    assert "pad" in names(assert_matches_reference(b.model(y), {"x": x}))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_pool_of_a_channels_last_image_does_not(is_transposed):
    b = Builder()
    x, weights = b.input("x", (1, 12, 12, 12)), normal(RANDOM, 12, 12, 1, 1)
    x = b.Transpose(x, perm=[0, 3, 1, 2]) if is_transposed else b.Conv(x, weights)
    y = b.MaxPool(b.Relu(x), kernel_shape=[3, 3], pads=[1, 1, 1, 1])
    assert "pad" not in names(assert_matches_reference(b.model(y), *images(12, [(1, 12, 12)])))


@pytest.mark.parametrize(("layers", "expected"), [(1, "matmul"), (2, "convolve")])
def test_a_lone_pointwise_convolution_is_a_product_of_planes(layers, expected):
    b = Builder()
    y = b.input("x", ("n", 12, "h", "w"))
    for _ in range(layers):
        y = b.Relu(b.Conv(y, normal(RANDOM, 12, 12, 1, 1), normal(RANDOM, 12)))
    model = assert_matches_reference(b.model(y), *images(12))
    assert {"matmul", "convolve"} & set(names(model)) == {expected}


@pytest.mark.parametrize("attributes", [{}, {"strides": [3, 2]}, {"dilations": [2, 3]}])
def test_a_separable_blur_stays_in_planes(attributes):
    b = Builder()
    y = b.input("x", ("n", 3, "h", "w"))
    for window in (5, 1), (1, 5):
        weights, bias = normal(RANDOM, 3, 1, *window), normal(RANDOM, 3)
        y = b.Relu(b.Conv(y, weights, bias, group=3, pads=[6] * 4, **attributes))
    used = names(assert_matches_reference(b.model(y), *images(3, SIZES[:-1])))
    assert used.count("convolve_planes") == 2 and "convolve" not in used


@pytest.mark.parametrize(("width", "expected"), [(70, "convolve_planes"), ("w", "convolve")])
def test_a_filter_of_many_channels_needs_a_width_that_is_known_to_be_large(width, expected):
    b = Builder()
    x = b.input("x", (1, 12, 33, width))
    y = b.Conv(x, normal(RANDOM, 12, 1, 3, 3), group=12, pads=[1] * 4)
    assert expected in names(assert_matches_reference(b.model(y), *images(12, SIZES[1:2])))


def test_a_filter_before_another_convolution_keeps_its_channels_last():
    b = Builder()
    y = b.Conv(b.input("x", ("n", 3, "h", "w")), normal(RANDOM, 3, 1, 3, 3), group=3, pads=[1] * 4)
    y = b.Conv(b.Relu(y), normal(RANDOM, 12, 3, 1, 1))
    assert "convolve_planes" not in names(assert_matches_reference(b.model(y), *images(3)))
