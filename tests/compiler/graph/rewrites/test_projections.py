import numpy as np
import pytest

from tests.support.models import Builder, assert_matches_reference, launches, normal

RANDOM = np.random.default_rng(0)


def projections(biased):
    b = Builder()
    x, heads = b.input("x", ("n", 64)), []
    for width, has_bias in zip((32, 8, 16), biased, strict=True):
        y = b.MatMul(x, normal(RANDOM, 64, width))
        y = b.Add(normal(RANDOM, width), y) if has_bias else y
        heads.append(b.Tanh(b.Reshape(y, np.array([0, -1, 8]))))
    return b.model(*heads)


@pytest.mark.parametrize(
    ("biased", "rows", "products"),
    [((1, 1, 1), 1, 1), ((0, 0, 0), 1, 1), ((1, 0, 1), 1, 2), ((1, 1, 1), 10**6, 3)],
)
def test_brief_projections_of_one_tensor_are_one_product(biased, rows, products):
    feeds = {"x": normal(RANDOM, 5, 64)}
    model = assert_matches_reference(projections(biased), feeds, at={"x": (rows, 64)})
    assert sum(ops.count("matmul") for ops in launches(model)) == products
