"""Calls that differ only in offsets, extents or sizes' names share a kernel, and are right."""

import numpy as np
import pytest

from kilnc.compiler.job import Job
from kilnc.compiler.kernel import Kernel
from tests.support.models import Builder, assert_matches_reference, launches, normal
from tests.support.networks import weight

random = np.random.default_rng(0)
pytestmark = pytest.mark.parametrize("target", ["host", "cuda-emulated"])


def checked(b, outputs, target, *shapes):
    feeds = ({x.name: normal(random, *shape) for x in b.inputs} for shape in shapes)
    return assert_matches_reference(b.model(*outputs), *feeds, tolerance=1e-4, target=target)


@pytest.mark.parametrize("axis", [0, 1])
def test_the_parts_of_a_wide_split(axis, target):
    b = Builder()
    parts = b.Split(b.input("x", (36, 60)), axis=axis, num_outputs=12, outputs=12)
    model = checked(b, map(b.Neg, parts), target, (36, 60))
    assert (len(launches(model)), len(model.variant["kernels"])) == (12, 1)


@pytest.mark.parametrize("axis", [0, 1])
def test_the_operands_of_a_wide_concatenation(axis, target):
    b = Builder()
    pieces = [b.input(f"x{at}", ("n", "m")) for at in range(9)]
    model = checked(b, [b.Concat(*pieces, axis=axis)], target, (3, 13), (40, 1))
    assert (len(launches(model)), len(model.variant["kernels"])) == (9, 1)


def test_the_steps_of_an_unrolled_recurrence(target):
    b = Builder()
    x, state, weights = b.input("x", ("n", 10, 7)), None, weight(7, 7)
    for step in range(10):
        product = b.MatMul(b.Gather(x, step, axis=1), weights)
        state = b.Tanh(b.Add(product, state) if state else product)
    assert len(checked(b, [state], target, (1, 10, 7), (11, 10, 7)).variant["kernels"]) == 2


def test_layers_whose_dimensions_depend_on_other_data(target):
    b = Builder()
    x = b.input("x", ("n",))
    picked = [b.Gather(x, b.Reshape(b.NonZero(b.Relu(y)), [-1])) for y in (x, b.Neg(x))]
    model = checked(b, [b.Softmax(y) for y in picked], target, (50,), (7,))
    assert sum("softmax" in operators for operators in launches(model)) == 2
    assert sum("softmax" in kernel["operators"] for kernel in model.variant["kernels"]) == 1


def convolutions(channels):
    b = Builder()
    y, before = b.input("x", ("n", 8, "height", "width")), 8
    for count in channels:
        y = b.Conv(y, weight(count, before, 3, 3), pads=[1] * 4, strides=[2, 1])
        norm = (np.abs(weight(count)) + 1 for _ in range(4))
        y, before = b.Relu(b.BatchNormalization(y, *norm, epsilon=count / 100)), count
    return b, y


def test_the_halos_of_dynamic_images(target):
    b, y = convolutions([16, 24, 16, 24])
    model = checked(b, [y], target, (2, 8, 20, 9), (1, 8, 1, 3))
    assert launches(model).count(["pad"]) >= 4
    assert sum(kernel["operators"] == ["pad"] for kernel in model.variant["kernels"]) <= 2


def test_small_weights_of_any_shape_are_packed_by_a_few_kernels(target, monkeypatch):
    linked, link = set(), Kernel.link
    monkeypatch.setattr(Kernel, "link", lambda kernel: linked.add(kernel.key) or link(kernel))
    b, y = convolutions(range(9, 25))
    Job.of(b.model(y), target=target).run()
    assert 0 < len(linked) <= 8, "there are 32 weights, all of different shapes"


def beside_a_hot_product(b, x):
    """Makes every other kernel cold."""
    return b.MatMul(b.Reshape(x, [-1, 8]), weight(8, 20000))


def assert_shared_if_cold(model, operator, calls, target):
    assert sum(operator in operators for operators in launches(model)) == calls
    kernels = sum(operator in kernel["operators"] for kernel in model.variant["kernels"])
    assert kernels == (1 if target == "host" else calls)


@pytest.mark.parametrize("lengths", [(16, 32, 40), (17, 24, 39)])
def test_cold_kernels_that_differ_in_extents_and_weights(lengths, target):
    b = Builder()
    x = b.input("x", ("n", 20, 40))
    parts = [b.Concat(*[b.Slice(x, [0], [n], [2])] * 2, axis=1) for n in lengths]
    scaled = [b.Mul(b.Softmax(y), weight(n)) for y, n in zip(parts, lengths, strict=True)]
    model = checked(
        b, [*parts, *scaled, beside_a_hot_product(b, x)], target, (1, 20, 40), (9, 20, 40)
    )
    assert_shared_if_cold(model, "softmax", 3, target)


def test_cold_copies_into_different_paddings(target):
    b = Builder()
    x = b.input("x", ("n", 16, "length"))
    padded = [b.Pad(b.Neg(x), [0, 0, n, 0, 0, 2 * n]) for n in (1, 2, 3, 11)]
    model = checked(b, [*padded, beside_a_hot_product(b, x)], target, (2, 16, 1), (1, 16, 30))
    assert_shared_if_cold(model, "copy", 3, target)


def test_shared_kernels_broadcast_as_each_call_does(target):
    b = Builder()
    x, y = b.input("x", (64, "n")), b.input("y", (64, "m"))
    sums = [b.Sub(x, x2) for x2 in (y, b.input("z", (64, "n")))]
    shapes = [((64, 5), (64, 1)), ((64, 9), (64, 9))]
    feeds = [
        {"x": normal(random, *n), "y": normal(random, *m), "z": normal(random, *n)}
        for n, m in shapes
    ]
    outputs = [*sums, beside_a_hot_product(b, x)]
    model = assert_matches_reference(b.model(*outputs), *feeds, tolerance=1e-4, target=target)
    assert_shared_if_cold(model, "sub", 2, target)


def test_an_axis_shorter_than_a_vector_stays_static(target):
    b = Builder()
    x, y = b.input("x", (64, 2)), b.input("y", (64, 3))
    outputs = [b.Softmax(x), b.Softmax(y), beside_a_hot_product(b, x)]
    feeds = {"x": normal(random, 64, 2), "y": normal(random, 64, 3)}
    model = assert_matches_reference(b.model(*outputs), feeds, tolerance=1e-4, target=target)
    assert sum("softmax" in kernel["operators"] for kernel in model.variant["kernels"]) == 2
