import json

import numpy as np
import pytest

from kilnc.base import dims
from kilnc.base.target import find_target
from kilnc.compiler import ops
from kilnc.compiler.graph.choices import GraphChoices
from kilnc.compiler.graph.rewriter import rewrite
from kilnc.compiler.graph.rewrites.winograd import winograd_rule
from kilnc.compiler.job import Job
from kilnc.compiler.records import Winners, kernel_key
from kilnc.runtime import NativeModel
from kilnc.tuning.task import TuningTask
from tests.support.graphs import convolve, graph_of, op, pad, show, tensor, weight
from tests.support.models import Builder, assert_close, assert_matches_reference, launches, normal
from tests.tuning.tasks import random_candidates

WINOGRAD = (
    "winograd_result(reshape(matmul(reshape(winograd_image(pad(x, 0))), winograd_weights(w))))"
)
DIRECT = "convolve(pad(x, 0), w)"


def rewritten(channels, choices, size=28):
    y = convolve(pad(tensor("x", 1, channels, size, size)), weight("w", channels, channels, 3, 3))
    rule = winograd_rule(find_target("x86-64-v3"), False, choices)
    return show(rewrite(graph_of(op.relu(y)), [rule]).outputs["y0"].inputs[0])


@pytest.mark.parametrize(("channels", "after"), [(128, WINOGRAD), (16, DIRECT)])
def test_only_a_wide_convolution_becomes_winograds(channels, after):
    assert rewritten(channels, GraphChoices()) == after


@pytest.mark.parametrize(
    ("channels", "after"),
    [(64, "winograd_strips(pad(x, 0), winograd_weights(w))"), (512, WINOGRAD)],
)
def test_a_large_image_goes_by_strips_unless_the_weights_are_large_too(channels, after):
    assert rewritten(channels, GraphChoices(), size=256) == after


def by_choice(proto, option, **options):
    (name,) = (x for x in Job.of(proto, **options).run().choices.by_name if "convolve (" in x)
    return {kernel_key(name): json.dumps(option)}


def convolution(shape, filters):
    b, random = Builder(), np.random.default_rng(0)
    weights = normal(random, filters, shape[1], 3, 3)
    y = b.Conv(b.input("x", shape), weights, normal(random, filters), pads=[1, 0, 1, 2])
    return b.model(b.Relu(y))


def outputs(proto, winners, feeds, **options):
    compilation = Job.of(proto, records=Winners(winners), **options).run()
    model = NativeModel(compilation.artifact)
    return [y for x in feeds for y in model.run({"x": x}).values()], compilation


@pytest.mark.parametrize(
    "shape", [("n", 27, "h", "w"), (2, 27, 9, 203), (1, 27, 3, 3), (1, 1100, 5, 50)]
)
def test_strips_give_the_same_result_as_three_kernels(shape, level):
    proto, random = convolution(shape, 41), np.random.default_rng(1)
    sizes = [(1, 27, 1, 1), (3, 27, 6, 150), (1, 27, 33, 7)] if "n" in shape else [shape]
    feeds = [normal(random, *size) for size in sizes]
    ours, compilation = outputs(proto, by_choice(proto, "strips"), feeds, target=level)
    assert "winograd_strips" in str(compilation.graph)
    for mine, theirs in zip(ours, outputs(proto, by_choice(proto, 4), feeds)[0], strict=True):
        assert_close(mine, theirs, 1e-5)


def test_the_tuners_schedules_of_strips_are_right():
    proto, x = convolution((2, 27, 9, 203), 41), normal(np.random.default_rng(1), 2, 27, 9, 203)
    (expected,), compilation = outputs(proto, strips := by_choice(proto, "strips"), [x])
    (task,) = (
        TuningTask.of(x.kernel, [{}]) for x in compilation.calls if "half" in x.kernel.show("te")
    )
    candidates = random_candidates(task, 5)
    assert len(candidates) > 2
    for candidate in candidates:
        assert_close(
            outputs(proto, strips | {task.key: candidate.schedule}, [x])[0][0], expected, 1e-5
        )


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


@pytest.mark.parametrize("size", [32, "size"])
def test_the_planes_of_the_points_fall_into_different_cache_sets(size):
    b, random = Builder(), np.random.default_rng(0)
    x = b.input("x", (1, 64, size, size))
    proto = b.model(b.Conv(x, normal(random, 64, 64, 3, 3), pads=[1] * 4))
    job = Job.of(proto, at={"x": (1, 64, 32, 32)})
    (product,) = (call for call in job.run().calls if call.result.is_a(ops.matmul))
    for layout in product.layouts[0], product.layouts[-1]:
        zeros = [0] * (len(layout.extents) - 2)
        starts = (layout.offset([p, q, *zeros]) for p in range(4) for q in range(4))
        assert len({dims.typical(start) * 4 // 64 % 64 for start in starts}) == 16
    assert_matches_reference(proto, {"x": normal(random, 1, 64, 32, 32)}, at=job.at, tolerance=1e-4)
