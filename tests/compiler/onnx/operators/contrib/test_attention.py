"""ONNX Runtime's attention operators, against its own kernels."""

import numpy as np
import pytest

import kilnc
from tests.compiler.onnx.operators.cases import Fed, comparison_of, floats, random, reseed
from tests.compiler.onnx.operators.contrib.cases import (
    MICROSOFT,
    assert_same_outputs,
    case,
    rows,
    weights,
)
from tests.support.models import Builder, assert_matches_reference, launches

reseed()


def mask(*shape):
    """The first key is visible: where none is, the penalty leaves few bits of the scores."""
    return Fed(((random.random(shape) < 0.6) | (np.arange(shape[-1]) == 0)).astype(np.int32))


def bounds(*values):
    return Fed(np.int32(values))


def heads(length):
    return Fed(weights(3, 2, length, 4), static=[1, 3])


def attention(*operands, **attributes):
    return case("Attention", X, *PROJECTION, *operands, num_heads=2, **attributes)


def multi_head(*operands, **attributes):
    return case("MultiHeadAttention", *operands, num_heads=2, **attributes)


X, KEYS, PROJECTION = rows(3, 5, 8), rows(3, 7, 8), (weights(8, 24), weights(24))
CASES = [
    attention(bounds(5, 2, 4), scale=0.3, mask_filter_value=-3.0),
    attention(bounds(5, 3, 4, 0, 2, 1)),
    attention(mask(3, 5, 5), None, Fed(weights(1, 2, 5, 5), static=[1])),
    attention(
        mask(3, 11), Fed(weights(2, 3, 2, 6, 4), static=[0, 2, 4]), unidirectional=1, outputs=2
    ),
    case("Attention", X, weights(8, 20), weights(20), num_heads=2, qkv_hidden_sizes=[4, 4, 12]),
    multi_head(X, KEYS, floats(3, 7, 12), weights(28), mask(3, 7), floats(3, 1, 5, 7)),
    multi_head(X, heads(7), heads(7), weights(24), bounds(7, 2, 4, *range(8))),
    multi_head(
        *(X, X, X, weights(24), None, None, heads(6), heads(6)),
        unidirectional=1,
        outputs=3,
    ),
]

test_operator = comparison_of(CASES)


def test_a_causal_mask_with_more_keys_than_queries():
    b = Builder()
    query, key = b.input("query", (1, "n", 8)), b.input("key", (1, "m", 8))
    y = b.MultiHeadAttention(query, key, key, num_heads=2, unidirectional=1, **MICROSOFT)
    feeds = ({"query": weights(1, n, 8), "key": weights(1, 4, 8)} for n in (1, 2, 4))
    assert_matches_reference(b.model(y), *feeds, backends=["native"])


def test_a_row_that_is_all_padding_attends_to_all_keys():
    b = Builder()
    x, lengths = b.input("x", (3, 5, 8)), b.input("lengths", (3,), np.int32)
    proto = b.model(b.Attention(x, *PROJECTION, lengths, num_heads=2, **MICROSOFT))
    feeds = {"x": X.array, "lengths": np.int32([0, 9, 1])}
    assert_matches_reference(proto, feeds, tolerance=2e-3, backends=["native"])


def test_a_mask_for_the_longest_sequence_is_cut_to_size():
    def model(visible):
        b = Builder()
        return b.model(
            b.Attention(b.input("x", (3, "n", 8)), *PROJECTION, visible, num_heads=2, **MICROSOFT)
        )

    square = mask(3, 1, 9, 9).array
    compiled = kilnc.compile(model(square), backends=["native"])
    assert_same_outputs(compiled, model(square[:, 0, :5, :5]), {"x": X.array})
    with pytest.raises(kilnc.InputError, match="covers 9 positions, but there are 10"):
        compiled.run({"x": weights(3, 10, 8)})


@pytest.mark.parametrize("count", [2, 3])
def test_packed_operands(count):
    def model(is_packed):
        b = Builder()
        x = b.input("x", (3, 5, 2, 3, 4))
        operands = [b.Reshape(b.Gather(x, index, axis=3), [3, 5, 8]) for index in range(3)]
        if is_packed:
            operands[3 - count :] = [b.Slice(x, [3 - count], [3], [3])]
        return b.model(b.MultiHeadAttention(*operands, num_heads=2, **MICROSOFT))

    compiled = kilnc.compile(model(True), backends=["native"])
    assert_same_outputs(compiled, model(False), {"x": weights(3, 5, 2, 3, 4)})


def test_scores_stay_in_one_kernel():
    b = Builder()
    x, lengths = b.input("x", ("b", "n", 64)), b.input("lengths", ("b",), np.int32)
    y = b.Attention(x, weights(64, 192), weights(192), lengths, num_heads=2, **MICROSOFT)
    kernels = launches(kilnc.compile(b.model(y), backends=["native"]))
    assert [x.count("matmul") for x in kernels if "attend" in x] == [1]


@pytest.mark.parametrize("attribute", ["do_rotary", "added_in_a_later_release"])
def test_what_is_not_supported_is_left_to_the_fallback(attribute):
    b = Builder()
    x = b.input("x", (3, 5, 8))
    y = b.Attention(x, *PROJECTION, num_heads=2, **{attribute: 1}, **MICROSOFT)
    with pytest.raises(kilnc.UnsupportedError, match=attribute):
        kilnc.compile(b.model(y), backends=["native"])
