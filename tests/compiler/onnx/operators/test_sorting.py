"""TopK, Unique and NonMaxSuppression, against ONNX Runtime."""

import numpy as np
import pytest

from tests.compiler.onnx.operators.cases import Fed, case, comparison_of, integers, random, reseed
from tests.support.models import Builder, assert_matches_reference, normal

reseed()
CORNERS = random.uniform(0, 9, (2, 40, 4)).astype(np.float32)
SCORES = Fed(random.random((2, 3, 40), np.float32).round(1))
CASES = [
    case("TopK", integers(6, 30, low=0, high=3), [4], axis=0, outputs=2),
    *(
        case("TopK", Fed(normal(random, 2, 5000).round(1)), [k], largest=k % 2, outputs=2)
        for k in (1, 20, 333)
    ),
    case("TopK", Fed(np.arange(70, dtype=np.float32)), [70], outputs=2),
    case("TopK", Fed(np.arange(700.0)), [3], outputs=2),
    case("TopK", integers(3, 9), [0], outputs=2),
    case("TopK", integers(200, low=-(2**63), high=2**63 - 1), [200], largest=0, outputs=2),
    case("TopK", Fed(np.int32([2**31 - 1, -(2**31)] * 40)), [7], outputs=2),
    case("TopK", Fed(np.float32([0.0, -0.0, np.inf, -np.inf, 1e-45] * 20)), [90], outputs=2),
    *(case("Unique", integers(7, 9), sorted=order, outputs=4) for order in (0, 1)),
    case("Unique", Fed(normal(random, 300).round()), outputs=4),
    case("Unique", integers(2, 30, 2, low=0, high=2), axis=1, sorted=0, outputs=4),
    case("Unique", integers(30, 3, low=-1, high=1), axis=0, outputs=4),
    case("NonMaxSuppression", Fed(CORNERS), SCORES, [2**63 - 1], np.float32([0.3])),
    case("NonMaxSuppression", Fed(CORNERS), SCORES, [4], np.float32([0.1]), np.float32([0.7])),
    case("NonMaxSuppression", Fed(CORNERS), SCORES, [9], np.float32([0.2]), center_point_box=1),
    case("NonMaxSuppression", Fed(CORNERS), SCORES, [9], np.float32([0.2]), np.float32([2])),
]

test_operator = comparison_of(CASES)


@pytest.mark.parametrize("target", ["host", "cuda-emulated"])
def test_a_count_from_data_and_empty_inputs(target):
    b = Builder()
    x = b.input("x", ("rows", "n"))
    count = b.ReduceSum(b.Cast(b.Greater(b.ReduceMin(x, [0], keepdims=0), 0.0), to=7))
    proto = b.model(*b.TopK(x, count, outputs=2), *b.Unique(x, outputs=4))
    shapes = (1, 1), (1, 100), (3, 33), (2, 0)
    feeds = ({"x": normal(random, *shape).round(1)} for shape in shapes)
    assert_matches_reference(proto, *feeds, backends=["native"], target=target)


@pytest.mark.parametrize("levels", [3, 10**6])
@pytest.mark.parametrize("overlap", [0.01, 0.6])
def test_boxes_are_sorted_in_as_many_batches_as_the_quota_needs(overlap, levels):
    b, own = Builder(), np.random.default_rng(0)
    boxes, scores = b.input("boxes", (1, "n", 4)), b.input("scores", (1, 2, "n"))
    model = b.model(b.NonMaxSuppression(boxes, scores, [30], np.float32([overlap])))
    feeds = {"boxes": own.random((1, 3000, 4), np.float32)}
    feeds["scores"] = np.float32(own.integers(levels, size=(1, 2, 3000)))
    assert_matches_reference(model, feeds, backends=["native"])
