import numpy as np
import pytest

from kilnc.base.target import find_target
from kilnc.compiler.graph.choices import GraphChoices
from kilnc.compiler.graph.rewriter import rewrite
from kilnc.compiler.graph.rewrites.winograd import winograd_rule
from kilnc.compiler.records import Winners, kernel_key
from tests.support.graphs import convolve, graph_of, op, pad, show, tensor, weight
from tests.support.models import Builder, assert_matches_reference, launches, normal

WINOGRAD = (
    "winograd_result(reshape(matmul(reshape(winograd_image(pad(x, 0))), winograd_weights(w))))"
)
DIRECT = "convolve(pad(x, 0), w)"


def rewritten(channels, choices):
    y = convolve(pad(tensor("x", 1, channels, 28, 28)), weight("w", channels, channels, 3, 3))
    rule = winograd_rule(find_target("x86-64-v3"), False, choices)
    return show(rewrite(graph_of(op.relu(y)), [rule]).outputs["y0"].inputs[0])


@pytest.mark.parametrize(("channels", "after"), [(128, WINOGRAD), (16, DIRECT)])
def test_only_a_wide_convolution_becomes_winograds(channels, after):
    assert rewritten(channels, GraphChoices()) == after


def test_a_tuning_record_overrides_the_estimate():
    rewritten(128, untuned := GraphChoices())
    (name,) = untuned.by_name
    assert rewritten(128, GraphChoices(Winners({kernel_key(name): "0"}))) == DIRECT


@pytest.mark.parametrize(
    ("window", "attributes"),
    [
        *(((taps,), {"pads": [taps - 1, 0]}) for taps in (2, 3, 4, 5, 6, 7, 11)),
        ((3,), {"dilations": [5], "pads": [5, 5]}),
        ((7,), {"dilations": [3], "pads": [9, 9]}),
        ((5, 1), {"pads": [2, 0, 2, 0]}),
        ((3, 7), {"strides": [2, 1], "pads": [1, 3, 1, 3]}),
        ((3, 3), {"dilations": [2, 2], "pads": [2, 2, 2, 2]}),
        ((3, 3, 3), {"pads": [1] * 6}),
    ],
)
def test_any_window_is_transformed_along_one_axis(window, attributes):
    b, random = Builder(), np.random.default_rng(0)
    x = b.input("x", ("n", 136, *"uvw"[: len(window)]))
    proto = b.model(
        b.Relu(b.Conv(x, normal(random, 140, 136, *window), normal(random, 140), **attributes))
    )
    feeds = [
        {"x": normal(random, 2, 136, *[size] * len(window))} for size in (1, 6, 41 // len(window))
    ]
    model = assert_matches_reference(proto, *feeds, tolerance=1e-5)
    assert ["line_products"] in launches(model)
