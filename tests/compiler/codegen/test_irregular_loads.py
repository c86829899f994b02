"""Loads that are no single stride: in runs, in a fixed pattern, or through a copy."""

import numpy as np
import pytest

from tests.support.models import Builder, assert_matches_reference, normal

RANDOM = np.random.default_rng(0)
WIDTHS = (3, 7, 8, 15, 33, 100)


@pytest.mark.parametrize(
    "make",
    [
        lambda b, x: b.Tile(x, np.array([2, 5])),
        *(
            lambda b, x, m=m: b.Pad(x, np.array([1, 2, 2, 1]), mode=m)
            for m in ("reflect", "edge", "wrap")
        ),
        lambda b, x: b.Reshape(b.Slice(x, *np.array([[1], [999], [1]])), np.array([-1])),
    ],
)
def test_runs_that_end_inside_a_vector(make, level):
    b = Builder()
    proto = b.model(make(b, b.input("x", ("r", "c"))))
    assert_matches_reference(proto, *({"x": normal(RANDOM, 4, c)} for c in WIDTHS), target=level)


@pytest.mark.parametrize(("channels", "filters"), [(4, 4), (1, 2), (2, 2), (3, 1), (8, 2)])
def test_groups_narrower_than_a_vector(channels, filters, level):
    b, weights = Builder(), normal(RANDOM, 11 * filters, channels, 3, 3)
    proto = b.model(b.Conv(b.input("x", (1, 11 * channels, 5, 9)), weights, group=11))
    assert_matches_reference(proto, {"x": normal(RANDOM, 1, 11 * channels, 5, 9)}, target=level)


def test_a_product_whose_rows_are_a_transposed_image():
    b = Builder()
    rows = b.Reshape(b.Transpose(b.input("x", ("n", "h", 24)), perm=[0, 2, 1]), np.array([-1, 24]))
    proto = b.model(b.MatMul(rows, normal(RANDOM, 24, 70)))
    model = assert_matches_reference(proto, *({"x": normal(RANDOM, 2, h, 24)} for h in (1, 13)))
    assert "x.rows" in str(model.variant["kernels"])


@pytest.mark.parametrize("transposed", [0, 1])
def test_a_dynamic_product_with_one_column(transposed):
    b = Builder()
    y = b.Gemm(b.input("x", "kr" if transposed else "rk"), b.input("z", "kc"), transA=transposed)
    shape = (45, 70) if transposed else (70, 45)
    feeds = ({"x": normal(RANDOM, *shape), "z": normal(RANDOM, 45, c)} for c in (0, 1, 2))
    assert_matches_reference(b.model(y), *feeds)
