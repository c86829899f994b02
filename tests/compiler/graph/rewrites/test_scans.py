"""Running sums and `NonZero`, across the ends of their chunks and strips."""

import numpy as np
import pytest

import kilnc
from tests.support.models import Builder, assert_close, assert_matches_reference, run

SHAPES = [(5000,), (3, 4099), (4099, 3), (2, 7, 521), (6, 1, 5, 80), (0, 9), (9, 0)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("is_fixed", [True, False])
def test_nonzero(shape, is_fixed):
    b, random = Builder(), np.random.default_rng(0)
    proto = b.model(b.NonZero(b.input("x", shape if is_fixed else "abcd"[: len(shape)], bool)))
    assert_matches_reference(proto, *({"x": random.random(shape) < x} for x in (0, 0.001, 0.5, 1)))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("axis", "exclusive"), [(0, 0), (-1, 1)])
def test_running_sums(shape, axis, exclusive):
    b = Builder()
    x = b.input("x", "abcd"[: len(shape)], np.int32)
    proto = b.model(b.CumSum(x, np.int64(axis), exclusive=exclusive))
    assert_matches_reference(
        proto, {"x": np.random.default_rng(0).integers(-9, 9, shape, np.int32)}
    )


def test_a_long_sum_of_floats_keeps_its_digits():
    b, x = Builder(), np.full(3_000_000, 0.1, np.float32)
    model = kilnc.compile(b.model(b.CumSum(b.input("x", ("n",)), np.int64(0))))
    assert_close(run(model, {"x": x})[0], np.cumsum(x, dtype=np.float64), 1e-7)
