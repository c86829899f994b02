import numpy as np
import pytest

from tests.support.models import Builder, assert_matches_reference, launches, normal

RANDOM = np.random.default_rng(0)
DEPTH = 40_003


def has_depth_blocks(model):
    steps = (
        step for kernel in model.variant["kernels"] for step in kernel["schedule"][-1]["steps"]
    )
    return any(
        x["step"] == "split" and x["outer"].startswith(("k.block", "c.block")) for x in steps
    )


@pytest.mark.parametrize("is_constant", [True, False])
def test_a_deep_product_is_one_kernel_that_goes_by_blocks(is_constant, level):
    b, weights = Builder(), normal(RANDOM, DEPTH, 70)
    right = weights if is_constant else b.input("w", weights.shape)
    proto = b.model(b.Relu(b.MatMul(b.input("x", ("n", DEPTH)), right)))
    feeds = [
        {"x": normal(RANDOM, n, DEPTH)} | ({} if is_constant else {"w": weights}) for n in (1, 31)
    ]
    model = assert_matches_reference(proto, *feeds, target=level)
    assert launches(model) == [["matmul", "relu"]]
    assert has_depth_blocks(model)


def test_a_deep_convolution():
    b = Builder()
    proto = b.model(
        b.Conv(b.input("x", (1, 5000, 13, 13)), normal(RANDOM, 64, 5000, 3, 3), strides=[2, 2])
    )
    assert_matches_reference(proto, {"x": normal(RANDOM, 1, 5000, 13, 13)})
