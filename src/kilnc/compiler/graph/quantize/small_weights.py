"""Which int8 weights x86 can multiply as bytes without VNNI.

`pmaddubsw` adds neighbouring products in 16 bits, which is exact for weights of 7 bits. Adding two
of its results before they are widened saves a quarter of the multiplications. Of every eight
terms, one 16-bit sum then has terms 0, 1, 4 and 5, and another has the rest. That is exact if
neither the positive nor the negative weights of any such four add up to more than `MAX_SUM`.
Trained weights seldom do, since few are near their channel's largest.
"""

from __future__ import annotations

import numpy as np

from kilnc.base import dtypes
from kilnc.base.dtypes import Array, DType
from kilnc.compiler import ops
from kilnc.compiler.graph.nodes import Constant, Node, Operation

MAX_SUM = int(dtypes.int16.highest) // int(dtypes.uint8.highest)


def largest_sums(weights: Array, axis: int) -> Array:
    """The most that four weights of one sign add up to, along an `axis` of whole runs."""
    terms = np.moveaxis(weights, axis, -1)
    runs = terms.reshape(*terms.shape[:-1], terms.shape[-1] // dtypes.SUMMABLE_RUN, 2, 2, 2)
    wide = np.promote_types(weights.dtype, np.int16)

    def largest(part: Array) -> Array:
        words = np.add(part[..., 0, :, :], part[..., 1, :, :], dtype=wide)
        return np.asarray(abs(words[..., 0] + words[..., 1]).max((-2, -1), initial=0))

    return np.expand_dims(np.maximum(largest(runs.clip(min=0)), largest(runs.clip(max=0))), axis)


def small_type(weights: Node, summed_axes: tuple[int, ...]) -> DType | None:
    """The strictest of `int7` and `summable_int7` that the weights are."""
    stored = weights
    while isinstance(stored, Operation) and stored.is_simple_view:
        stored = stored.inputs[0]
    if not isinstance(stored, Constant) or stored.dtype is not dtypes.int8:
        return None
    values = stored.read()
    if values.min(initial=0) < -dtypes.INT7_BOUND or values.max(initial=0) > dtypes.INT7_BOUND:
        return None
    if (viewed := _viewed(weights, values)) is None:
        return dtypes.int7
    # A window's taps must be too few for a run, so that runs can only lie along the channels.
    channels, *taps = (viewed.shape[axis] for axis in summed_axes)
    has_runs = channels % dtypes.SUMMABLE_RUN == 0 and max(taps, default=1) < dtypes.SUMMABLE_RUN
    is_summable = has_runs and largest_sums(viewed, summed_axes[0]).max(initial=0) <= MAX_SUM
    return dtypes.summable_int7 if is_summable else dtypes.int7


def _viewed(view: Node, stored: Array) -> Array | None:
    """What transposes and reshapes make of a constant. None for any other view."""
    if not isinstance(view, Operation):
        return stored
    if (inner := _viewed(view.inputs[0], stored)) is None:
        return None
    if view.is_a(ops.transpose):
        return inner.transpose(view["order"])
    sizes = [size for size in view.shape if isinstance(size, int)]
    return inner.reshape(sizes) if view.is_a(ops.reshape) and len(sizes) == view.rank else None
