"""Rotary embeddings and grouped-query attention, against ONNX Runtime."""

import numpy as np
import pytest

import kilnc
from tests.compiler.onnx.operators.cases import Fed, comparison_of, reseed
from tests.compiler.onnx.operators.contrib.cases import MICROSOFT, case, rows, weights
from tests.support.models import Builder

reseed()
TABLES, NARROW = ([weights(20, width), weights(20, width)] for width in (8, 4))
POSITIONS = Fed([[3, 1, 4], [1, 5, 9]])


def attention(length, past, ends, *more, packed=False, total=None, **attributes):
    """Four heads of 16, which share two heads of keys."""
    parts = [rows(len(ends), length, width) for width in ([128] if packed else [64, 32, 32])]
    caches = [Fed(weights(len(ends), 2, past, 16), static=[1, 3]) for _ in range(2)]
    lengths = Fed(np.int32(ends)), Fed(np.int32(total or max(ends) + 1))
    operands = *parts, *[None] * 2 * packed, *caches, *lengths, *more
    return case(
        "GroupQueryAttention", *operands, num_heads=4, kv_num_heads=2, outputs=3, **attributes
    )


CASES = [
    case("RotaryEmbedding", rows(2, 3, 32), POSITIONS, *TABLES),
    case("RotaryEmbedding", rows(2, 3, 32), Fed([6]), *TABLES, interleaved=1),
    case("RotaryEmbedding", rows(2, 5, 3, 16), POSITIONS, *TABLES, scale=2.0),
    case(
        "RotaryEmbedding",
        rows(2, 3, 32),
        POSITIONS,
        *NARROW,
        num_heads=2,
        rotary_embedding_dim=8,
    ),
    attention(5, 0, [4, 4, 4]),
    attention(1, 7, [7, 3, 5], *TABLES, do_rotary=1, packed=True),
    attention(3, 6, [8], scale=0.3, softcap=1.5),
    attention(3, 6, [8], *TABLES, do_rotary=1, rotary_interleaved=1, local_window_size=4),
    attention(1, 12, [6, 4], local_window_size=2),  # The past has room to spare.
    attention(1, 7, [7, 5], *TABLES, Fed([[9], [3]]), Fed(weights(1, 4, 1, 8)), do_rotary=1),
    attention(5, 0, [4, 4], None, None, None, None, weights(4)),
    attention(5, 0, [4], smooth_softmax=1),
    attention(5, 0, [4], causal=0),
]
test_matches_onnx_runtime = comparison_of(CASES)


def test_a_length_beyond_the_cache_is_an_error():
    b = Builder()
    x, past = b.input("x", (1, 1, 48)), b.input("past", (1, 1, "n", 16))
    ends, options = b.input("ends", (1,), np.int32), {"num_heads": 1, "kv_num_heads": 1}
    y, *_ = b.GroupQueryAttention(
        x, None, None, past, past, ends, np.int32(9), outputs=3, **options, **MICROSOFT
    )
    model, feeds = kilnc.compile(b.model(y)), {"x": weights(1, 1, 48), "past": weights(1, 1, 4, 16)}
    for end in -1, 5:
        with pytest.raises(kilnc.InputError, match=f"index {end}, from input 'ends'"):
            model.run(feeds | {"ends": np.int32([end])})
