import numpy as np
import pytest

from tests.support.models import Builder, assert_matches_reference, launches, normal


@pytest.mark.parametrize("channels", [3, 12])
@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("MaxPool", {}),
        ("MaxPool", {"strides": [2, 1], "ceil_mode": 1}),
        ("MaxPool", {"dilations": [1, 2]}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1, "strides": [1, 2]}),
    ],
)
def test_a_large_window_goes_one_axis_at_a_time(operator, attributes, channels):
    b, random = Builder(), np.random.default_rng(0)
    x = b.input("x", (1, channels, "h", "w"))
    y = getattr(b, operator)(x, kernel_shape=[13, 9], pads=[6, 4, 5, 4], **attributes)
    feeds = [{"x": normal(random, 1, channels, *size)} for size in ((3, 10), (40, 75))]
    model = assert_matches_reference(b.model(y), *feeds)
    assert sum("pool" in name for ops in launches(model) for name in ops) == 2
