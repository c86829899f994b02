"""The variant for a dynamic last axis that is short, and results that need no division."""

import numpy as np
import pytest

from kilnc.compiler.job import Job
from tests.support.models import Builder, assert_matches_reference, normal

LAYERS = {
    "softmax": lambda b, x: b.Softmax(x),
    "softmax down": lambda b, x: b.Softmax(x, axis=0),
    "argmax": lambda b, x: b.ArgMax(x, axis=1),
    "argmax down": lambda b, x: b.ArgMax(x, axis=0),
    "concat": lambda b, x: b.Concat(x, b.Neg(x), axis=1),
    "concat down": lambda b, x: b.Concat(x, b.Neg(x), axis=0),
    "transpose": lambda b, x: b.Transpose(b.Relu(b.Transpose(x))),
    "pad": lambda b, x: b.Pad(x, [1, 2, 0, 1]),
    "tile": lambda b, x: b.Tile(x, [2, 3]),
    "flatten": lambda b, x: b.Reshape(b.Transpose(x), [-1]),
}


def model_of(layer):
    b = Builder()
    return b.model(layer(b, b.input("x", ("rows", "columns"))))


@pytest.mark.parametrize("name", LAYERS)
def test_each_side_of_the_variants_condition(name):
    shapes = (301, 1), (128, 3), (9001, 4), (127, 3), (200, 5), (2, 300)
    feeds = ({"x": normal(np.random.default_rng(0), *shape)} for shape in shapes)
    assert_matches_reference(model_of(LAYERS[name]), *feeds, backends=["native"])


@pytest.mark.parametrize(("at", "variants"), [(None, 3), ({"x": (8, 500)}, 1)])
def test_an_axis_that_is_known_to_be_long_gets_none(at, variants):
    (kernel,) = Job.of(model_of(LAYERS["softmax"]), at=at).run().program.kernels.values()
    assert len(kernel.schedule.variants) == variants


def test_rows_that_are_walked_as_one_get_none():
    b = Builder()
    proto = b.model(b.Transpose(b.input("x", ("rows", "columns", 16)), perm=[2, 0, 1]))
    (kernel,) = Job.of(proto).run().program.kernels.values()
    assert len(kernel.schedule.variants) == 1


def test_a_result_is_stored_in_its_shape_before_a_dynamic_reshape():
    (kernel,) = Job.of(model_of(LAYERS["tile"])).run().program.kernels.values()
    assert "% columns" not in kernel.show("loops")
