"""Kernels that take another path at some sizes or values, on each side of where it changes."""

import numpy as np
import onnx
import pytest

import kilnc
from tests.support.models import assert_matches_reference, normal, run

random = np.random.default_rng(0)


def parsed(signature, nodes):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> case ({signature}) => (y) {{{nodes}}}'
    )


@pytest.mark.parametrize("dtype", ["float", "double"])
def test_a_cast_to_int64_is_exact_on_both_sides_of_int32(dtype, level):
    x = (normal(random, 8, 64) * 1000).astype("f" if dtype == "float" else "d")
    expected = np.trunc(x).astype(np.int64)
    edges = 2.0**31, -(2.0**31), 2.0**31 - 128, -(2.0**40), np.nan, np.inf, -1e30
    x[1:, 5], expected[1:, 5] = (
        edges,
        [2**31, -(2**31), 2**31 - 128, -(2**40), 0, 2**63 - 1, -(2**63)],
    )
    model = kilnc.compile(parsed(f"{dtype}[8,64] x", "y = Cast<to=7>(x)"), target=level)
    np.testing.assert_array_equal(*run(model, {"x": x}), expected)


@pytest.mark.parametrize("length", [1, 2, 5, 6, 7, 100])
def test_reflection_folds_as_often_as_its_margins_need(length):
    nodes = 'p = Constant<value_ints=[0,5,0,3]>() y = Pad<mode="reflect">(x, p)'
    model, x = kilnc.compile(parsed("float[r,c] x", nodes)), normal(random, 3, length)
    np.testing.assert_array_equal(*run(model, {"x": x}), np.pad(x, [(0, 0), (5, 3)], "reflect"))


def test_a_product_of_few_terms():
    sizes = (130, 2, 200), (9, 8, 128), (9, 9, 128), (9, 1, 127)
    feeds = ({"x": normal(random, r, k), "z": normal(random, k, c)} for r, k, c in sizes)
    assert_matches_reference(parsed("float[r,k] x, float[k,c] z", "y = MatMul(x, z)"), *feeds)


def test_a_softmax_of_long_rows():
    feeds = ({"x": normal(random, 3, length)} for length in (8191, 8192, 20001))
    assert_matches_reference(parsed("float[r,c] x", "y = LogSoftmax(x)"), *feeds)


@pytest.mark.parametrize("keep", [[1, 0, 1], [0, 0, 0], [1, 1, 1]])
def test_selecting_from_short_rows(keep):
    model = parsed("float[r,3] x, bool[3] keep", "y = Compress<axis=1>(x, keep)")
    feeds = ({"x": normal(random, rows, 3), "keep": np.bool_(keep)} for rows in (5, 1000))
    assert_matches_reference(model, *feeds)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_padded_maximum_of_any_size(stride):
    nodes = f"y = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[{stride},{stride}]>(x)"
    feeds = ({"x": normal(random, 2, 16, *size) - 9} for size in ((1, 1), (2, 9), (17, 1), (9, 20)))
    assert_matches_reference(parsed("float[n,16,h,w] x", nodes), *feeds)


def test_sampling_clips_positions_that_are_far_outside():
    model = parsed(
        "float[1,8,h,w] x, float[1,5,9,2] g", 'y = GridSample<padding_mode="border">(x, g)'
    )
    grid = normal(random, 1, 5, 9, 2) * np.float32([1, 1e6])
    assert_matches_reference(model, *({"x": normal(random, 1, 8, n, 7), "g": grid} for n in (1, 6)))


def test_a_long_chain_of_softmaxes_is_cut_into_kernels():
    nodes = " ".join(f"x{n + 1} = Softmax<axis=1>(x{n})" for n in range(60)) + " y = Neg(x60)"
    assert_matches_reference(parsed("float[8,32] x0", nodes), {"x0": normal(random, 8, 32)})
