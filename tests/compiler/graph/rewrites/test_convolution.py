import numpy as np
import pytest

from kilnc.compiler import ops
from kilnc.compiler.job import Job
from tests.support.models import Builder, assert_matches_reference, launches, normal

RANDOM = np.random.default_rng(0)


def weights_of(proto, **options):
    """The shape of each convolution's weights, after the rewrites."""
    nodes = Job.of(proto, **options).run().graph.nodes
    return [node.inputs[1].shape for node in nodes if node.is_a(ops.convolve)]


def squeeze_and_excite(shape, window=1, strides=(1, 1), is_shared=False):
    b = Builder()
    x = b.Relu(b.input("x", shape))
    gate = b.Sigmoid(b.Conv(b.GlobalAveragePool(x), normal(RANDOM, 20, 20, 1, 1)))
    gated = b.Mul(gate, x)
    weights = normal(RANDOM, 11, 20, window, window)
    y = b.Conv(gated, weights, normal(RANDOM, 11), strides=strides)
    return b.model(y, *[gated] * is_shared)


@pytest.mark.parametrize("strides", [(1, 1), (2, 1)])
def test_a_gate_goes_into_each_images_weights(strides):
    proto = squeeze_and_excite(("n", 20, "h", "w"), strides=strides)
    assert weights_of(proto)[-1][1:] == (11, 20, 1, 1)
    sizes = (3, 20, 9, 13), (1, 20, 1, 1), (2, 20, 40, 3), (0, 20, 4, 4)
    assert_matches_reference(proto, *({"x": normal(RANDOM, *size)} for size in sizes))


@pytest.mark.parametrize(
    ("side", "options", "rank"),
    [(12, {}, 5), (4, {}, 4), (12, {"window": 3}, 4), (12, {"is_shared": True}, 4)],
)
def test_a_gate_stays_on_a_small_or_shared_image(side, options, rank):
    proto = squeeze_and_excite(shape := (2, 20, side, side), **options)
    assert len(weights_of(proto)[-1]) == rank
    assert_matches_reference(proto, {"x": normal(RANDOM, *shape)})


def test_scalar_affine_steps_and_hard_swish_are_a_convolutions_epilogue():
    b = Builder()
    y = b.Conv(b.input("x", (1, 3, 9, 9)), normal(RANDOM, 4, 3, 3, 3), normal(RANDOM, 4))
    y = b.Add(b.Mul(y, 1.5), -0.25)
    y = b.Div(b.Mul(y, b.Clip(b.Add(y, 3.0), 0.0, 6.0)), 6.0)
    proto = b.model(b.Conv(b.Add(b.Mul(y, 0.7), 0.1), normal(RANDOM, 4, 4, 1, 1)))
    kernel, *_ = launches(assert_matches_reference(proto, {"x": normal(RANDOM, 1, 3, 9, 9)}))
    assert sorted(kernel) == ["add", "add", "convolve", "hard_sigmoid", "mul", "mul"]


@pytest.mark.parametrize(
    ("height", "taps", "attributes", "kept"),
    [
        (2, 5, {"pads": [2, 2, 2, 2]}, 3),
        (1, 3, {"pads": [1, 1, 1, 1]}, 1),
        (4, 3, {"pads": [6, 6, 6, 6], "dilations": [6, 1]}, 1),
        (4, 3, {"pads": [3, 1, 3, 1], "dilations": [3, 1]}, 3),
        (3, 3, {"pads": [3, 1, 6, 1], "dilations": [5, 1]}, 1),
        (2, 7, {"pads": [6, 3, 0, 3], "strides": [2, 2]}, 1),
        (3, 2, {"pads": [4, 0, 2, 0], "dilations": [6, 1]}, 1),
        (1, 2, {"pads": [2, 0, 2, 0], "dilations": [4, 1]}, 2),
    ],
)
def test_taps_that_meet_only_padding_are_dropped(height, taps, attributes, kept):
    b, shape = Builder(), (2, 3, height, 9)
    proto = b.model(b.Conv(b.input("x", shape), normal(RANDOM, 4, 3, taps, taps), **attributes))
    assert weights_of(proto) == [(4, 3, kept, taps)]
    assert_matches_reference(proto, {"x": normal(RANDOM, *shape)})


def test_padding_that_is_not_zero_keeps_its_taps():
    b = Builder()
    x = b.Pad(b.input("x", (1, 3, 1, 9)), [0, 0, 1, 0, 0, 0, 1, 0], 2.0)
    proto = b.model(b.Conv(x, normal(RANDOM, 4, 3, 3, 3)))
    assert_matches_reference(proto, {"x": normal(RANDOM, 1, 3, 1, 9)})


def test_the_weights_of_one_filter_are_stored_as_the_image_lies():
    b = Builder()
    proto = b.model(b.Conv(b.input("x", ("n", 24, "h", "w")), normal(RANDOM, 1, 24, 3, 3)))
    *_, kernel = Job.of(proto).run().program.kernels.values()
    assert "store_as('w', 'acdb')" in kernel.show("schedule")
    sizes = (2, 24, 9, 13), (1, 24, 200, 3)
    assert_matches_reference(proto, *({"x": normal(RANDOM, *size)} for size in sizes))


def test_one_column_of_weights_serves_a_variant_that_splits_its_sum():
    b = Builder()
    proto = b.model(b.MatMul(b.input("x", ("n", 8200)), normal(RANDOM, 8200, 1)))
    assert_matches_reference(proto, *({"x": normal(RANDOM, n, 8200)} for n in (1, 40, 1100)))
