"""What decoder models are built from: rotary embeddings, and grouped-query attention."""

from __future__ import annotations

import math

from kilnc.base import dims, dtypes
from kilnc.base.dims import Dim
from kilnc.base.errors import ModelError, UnsupportedError
from kilnc.compiler import ops
from kilnc.compiler.graph.folding import apply
from kilnc.compiler.graph.nodes import Node, constant
from kilnc.compiler.onnx.attributes import static_size
from kilnc.compiler.onnx.builders import (
    biased,
    cast,
    conformed,
    filled,
    fitted,
    flipped,
    iota,
    move_axis,
    raveled,
    reshaped,
    scaled,
    shifted,
    size_node,
    sliced,
    widened,
)
from kilnc.compiler.onnx.context import Context
from kilnc.compiler.onnx.operators.contractions import matmul
from kilnc.compiler.onnx.operators.normalization import rms_normalization
from kilnc.compiler.onnx.table import MICROSOFT, operator


def _rotated(
    x: Node, positions: Node, tables: tuple[Node, Node], width: int, interleaved: int
) -> Node:
    """Rotates the first `width` elements of each head of `[batch, length, heads, size]`."""
    *outer, size = x.shape
    if not 0 < width <= static_size(size, "size of a head") or width % 2:
        raise ModelError(f"Cannot rotate {width} elements of a head that has {size}.")
    pairs, side = ((width // 2, 2), 4) if interleaved else ((2, width // 2), 3)

    def angles(table: Node) -> Node:
        table = conformed(fitted(table, 1, width // 2), (table.shape[0], width // 2), "table")
        rows = apply(ops.checked_position, positions, extent=table.shape[0])
        shape = ops.replaced((*positions.shape, 1, *pairs), side, 1)
        return reshaped(widened(apply(ops.gather, table, rows, axis=0)), shape)

    cosines, sines = map(angles, tables)
    signs = reshaped(constant([-1, 1], sines.dtype), (2,) if interleaved else (2, 1))
    part = reshaped(widened(sliced(x, 3, 0, width)), (*outer, *pairs))
    crossed = apply(ops.multiply, flipped(part, side), apply(ops.multiply, sines, signs))
    turned = apply(ops.add, apply(ops.multiply, part, cosines), crossed)
    turned = cast(reshaped(turned, (*outer, width)), x.dtype)
    if width == size:
        return turned
    return apply(ops.concat, turned, sliced(x, 3, width, size - width), axis=3)


def _counting_from(starts: Node, length: Dim) -> Node:
    """`[batch, length]` positions."""
    column = reshaped(starts, (dims.product(starts.shape), 1))
    return apply(ops.add, column, cast(iota((1, length), 1), starts.dtype))


@operator("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    x: Node,
    positions: Node,
    cosines: Node,
    sines: Node,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Node:
    """ONNX Runtime ignores `scale`. A single position is that of the first token."""
    width = rotary_embedding_dim or 2 * static_size(cosines.shape[1], "width of the tables")
    if x.rank == 4:
        heads = move_axis(x, 1, 2)
    else:
        size = x.shape[2] // num_heads if rotary_embedding_dim and num_heads else width
        heads = reshaped(x, (*x.shape[:2], x.shape[2] // size, size))
    if positions.rank < 2:
        positions = _counting_from(reshaped(positions, (1,)), heads.shape[1])
    else:
        positions = conformed(positions, heads.shape[:2], "positions")
    result = _rotated(heads, positions, (cosines, sines), width, interleaved)
    return move_axis(result, 2, 1) if x.rank == 4 else reshaped(result, x.shape)


def _is_visible(positions: Node, ends: Node, keys: Dim, causal: int, window: int) -> Node:
    """A `[batch, 1, queries, keys]` mask. `ends` has the position of each row's last token."""
    batch, queries = positions.shape
    own, last = reshaped(positions, (batch, 1, queries, 1)), reshaped(ends, (batch, 1, 1, 1))
    last = apply(ops.minimum, own, last) if causal else last
    key = cast(iota((1, 1, 1, keys), 3), dtypes.int32)
    visible = apply(ops.less_equal, key, last)
    if window < 0:
        return visible
    return apply(ops.and_, visible, apply(ops.less, shifted(last, -window), key))


def _softmax_with_sink(scores: Node, sink: Node) -> Node:
    """The sink is one more score for each head, whose key has no value."""
    column = apply(ops.expand, sink, shape=(*scores.shape[:3], 1))
    weights = apply(ops.softmax, apply(ops.concat, scores, column, axis=3), axes=(3,))
    return sliced(weights, 3, 0, scores.shape[3])


@operator("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    query: Node,
    key: Node | None,
    value: Node | None,
    past_key: Node | None,
    past_value: Node | None,
    ends: Node,
    total_length: Node,
    cosines: Node | None = None,
    sines: Node | None = None,
    position_ids: Node | None = None,
    score_bias: Node | None = None,
    head_sink: Node | None = None,
    key_scale: Node | None = None,
    value_scale: Node | None = None,
    query_norm: Node | None = None,
    key_norm: Node | None = None,
    query_lengths: Node | None = None,
    *,
    context: Context,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> list[Node]:
    """Each row of the batch has its own length so far, and its new keys go after that many."""
    if key_scale or value_scale or query_lengths:
        raise UnsupportedError("kilnc does not support quantized caches or `query_seqlens`.")
    if sliding_window_cache:
        raise UnsupportedError("With `sliding_window_cache`, the cache must be state: set `state`.")
    if kv_num_heads < 1 or num_heads < 1 or num_heads % kv_num_heads:
        raise ModelError(f"{num_heads} heads of queries cannot share {kv_num_heads} of keys.")
    (batch, length, _), dtype = query.shape, query.dtype
    query, key, value = _heads(query, key, value, num_heads, kv_num_heads)
    size = static_size(query.shape[3], "size of a head")
    if query_norm and key_norm:
        query = rms_normalization(query, query_norm, epsilon=q_norm_epsilon or qk_norm_epsilon)
        key = rms_normalization(key, key_norm, epsilon=k_norm_epsilon or qk_norm_epsilon)

    total = context.define_size(total_length)
    message = "The total length is {}, which is less than the {} new tokens."
    context.require(dims.at_least(total, length), message, total, length)
    ends = conformed(raveled(ends), (batch,), "`seqlens_k`")
    past_length = past_key.shape[2] if past_key else 0
    starts = _starts(ends, length, total, past_length)
    positions = _counting_from(starts, length)
    if do_rotary:
        if not (cosines and sines):
            raise ModelError("`do_rotary` needs the tables of cosines and sines.")
        width = 2 * static_size(cosines.shape[1], "width of the tables")
        places = _given_positions(position_ids, batch, length, total) if position_ids else positions
        query, key = (
            _rotated(x, places, (cosines, sines), width, rotary_interleaved) for x in (query, key)
        )

    def extended(past: Node | None, new: Node) -> Node:
        shape = batch, kv_num_heads, past_length, size
        past = conformed(past, shape, "past state") if past else filled(0, shape, dtype)
        new, extent = move_axis(new, 2, 1), dims.maximum(total, past_length)
        return apply(ops.append_ragged, past, starts, new, axis=2, length=extent)

    def for_each_query_head(cache: Node) -> Node:
        counts = 1, num_heads // kv_num_heads, 1, 1
        return apply(ops.repeat, sliced(widened(cache), 2, 0, total), counts=counts)

    present = [extended(past_key, key), extended(past_value, value)]
    keys, values = map(for_each_query_head, present)
    scores = matmul(widened(move_axis(query, 2, 1)), move_axis(keys, 3, 2))
    scores = scaled(scores, (scale or size**-0.5) / (softcap or 1))
    scores = scaled(apply(ops.tanh, scores), softcap) if softcap else scores
    scores = biased(scores, score_bias and widened(fitted(score_bias, 3, total)))
    visible = _is_visible(positions, ends, total, causal, local_window_size)
    scores = apply(ops.where, visible, scores, constant(-math.inf, scores.dtype))
    if head_sink or smooth_softmax == 1:
        sink = reshaped(widened(head_sink), (num_heads, 1, 1)) if head_sink else None
        weights = _softmax_with_sink(scores, sink or constant(0, scores.dtype))
    else:
        weights = apply(ops.softmax, scores, axes=(3,))
    mixed = move_axis(cast(matmul(weights, values), dtype), 1, 2)
    return [reshaped(mixed, (batch, length, num_heads * size)), *present]


def _heads(query: Node, key: Node | None, value: Node | None, many: int, few: int) -> list[Node]:
    """Each as `[batch, length, heads, size]`. Without `key`, all three are in `query`."""
    batch, length, width = query.shape
    if key and value:
        parts = (query, many), (key, few), (value, few)
        return [reshaped(x, (batch, length, heads, width // many)) for x, heads in parts]
    packed = reshaped(query, (batch, length, many + 2 * few, width // (many + 2 * few)))
    return [sliced(packed, 2, *part) for part in ((0, many), (many, few), (many + few, few))]


def _starts(ends: Node, length: Dim, total: Dim, past_length: Dim) -> Node:
    """Where each row's new tokens go. Those of a first prompt go first, however it is padded."""
    is_first = apply(ops.equal, size_node(length), size_node(total))
    before = apply(ops.subtract, ends, cast(size_node(length - 1), ends.dtype))
    starts = apply(ops.where, is_first, constant(0, ends.dtype), before)
    # Checked by a kernel of its own, so that a bad one stops the call before any cache changes.
    return apply(ops.checked_position, starts, extent=dims.minimum(total - length, past_length) + 1)


def _given_positions(given: Node, batch: Dim, length: Dim, total: Dim) -> Node:
    """In a first prompt, ONNX Runtime counts on from the very first."""
    given = conformed(fitted(given, 1, length), (batch, length), "positions")
    first = fitted(raveled(given), 0, 1)
    is_first = apply(ops.equal, size_node(length), size_node(total))
    return apply(ops.where, is_first, _counting_from(first, length), given)
