"""Products with so few columns that the lanes run along the sum."""

import numpy as np
import pytest

from kilnc.compiler.job import Job
from tests.support.models import Builder, assert_matches_reference, normal


def sums_along_lanes(proto, target):
    kernels = Job.of(proto, target=target).run().program.kernels.values()
    return any("rfactor" in kernel.show("schedule") for kernel in kernels)


@pytest.mark.parametrize(
    ("channels", "window", "attributes"),
    [
        (37, (3, 3), {"pads": [1] * 4}),
        (24, (2, 5), {"strides": [1, 2], "dilations": [2, 2]}),
        (131, (1, 1), {}),
    ],
)
def test_a_convolution_to_two_channels(channels, window, attributes, level):
    b, random = Builder(), np.random.default_rng(0)
    x = b.Conv(b.input("x", ("n", 1, "h", "w")), normal(random, channels, 1, 1, 1))
    y = b.Conv(x, normal(random, 2, channels, *window) / 9, normal(random, 2), **attributes)
    feeds = [{"x": normal(random, n, 1, 3, width)} for n, width in ((1, 9), (2, 16), (1, 301))]
    assert_matches_reference(proto := b.model(b.Tanh(y)), *feeds, target=level)
    assert sums_along_lanes(proto, level)


@pytest.mark.parametrize(
    ("depth", "columns", "expected"),
    [(300, 3, True), (301, 4, True), (300, 5, False), (9, 2, False)],
)
def test_only_a_deep_and_narrow_matrix_product(depth, columns, expected):
    b, random = Builder(), np.random.default_rng(0)
    proto = b.model(b.MatMul(b.input("x", (2, "rows", depth)), normal(random, depth, columns)))
    assert_matches_reference(proto, *({"x": normal(random, 2, n, depth)} for n in (0, 1, 5, 130)))
    assert sums_along_lanes(proto, "x86-64-v3") == expected
