import json

import numpy as np
import pytest

from kilnc.compiler.job import Job
from kilnc.compiler.records import Winners, kernel_key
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


def convolutions(proto, option, **options):
    names = Job.of(proto).run().choices.by_name
    records = Winners({kernel_key(x): json.dumps(option) for x in names if x.startswith("strips")})
    feeds = [{"x": normal(RANDOM, 2, 20, *size)} for size in ((1, 1), (5, 61), (14, 9))]
    model = assert_matches_reference(proto, *feeds, records=records, **options)
    return [count for ops in launches(model) if (count := ops.count("convolve"))]


@pytest.mark.parametrize("stride", [1, 2])
def test_a_record_runs_both_convolutions_in_one_kernel(stride, level):
    assert convolutions(separable(stride), "strips", target=level) == [2]


def test_or_apart():
    assert convolutions(separable(), "whole") == [1, 1]


def test_an_image_that_is_gated_by_its_mean_has_no_strips():
    assert convolutions(separable(gated=True), "strips") == [1, 1]
