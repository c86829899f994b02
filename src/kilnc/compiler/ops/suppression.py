"""Non-maximum suppression, as a sequential kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import or_

from kilnc import te
from kilnc.base import dims, dtypes
from kilnc.base.dims import Dim
from kilnc.compiler.ops.opaque import sequential
from kilnc.compiler.ops.sorting import KeyIndexPairs, key_of
from kilnc.ir.loops.builder import Array, LoopBuilder
from kilnc.te import Expr

_SIDES = 4
_BLOCK_BITS = 3
_BLOCK = 1 << _BLOCK_BITS
_FALSE = te.const(False, dtypes.bool_)


@sequential(lambda boxes, scores, *_, has_threshold: (*scores.shape[:2], 1 + scores.shape[2]))
def suppress_overlaps(
    loops: LoopBuilder,
    result: Array,
    boxes: Array,
    scores: Array,
    max_count: Array,
    max_overlap: Array,
    threshold: Array,
    *,
    has_threshold: bool,
) -> None:
    """Non-maximum suppression. A box is its lower corner and then its upper corner.

    For each image and class, the result has how many boxes are kept, and then their indices, best
    first. The rest of that row is not written.
    """
    images, classes, length = scores.shape
    with loops.parallel(images * classes) as task:
        image, label = task // classes, task % classes
        candidates = KeyIndexPairs(loops, length, dtypes.uint32)
        keys, indices = (
            loops.array("keys", length, dtypes.uint32),
            loops.array("indices", length, dtypes.int64),
        )
        waiting, kept = loops.variable("waiting", 0), loops.variable("kept", 0)
        with loops.count_to("i", length) as i:
            score = scores[image, label, i]
            with loops.when(score > threshold.value if has_threshold else ~_FALSE):
                keys[waiting.value] = key_of(score, descending=True)
                indices[waiting.value] = te.index_value(i)
                waiting.set(waiting.value + 1)

        rivals = _KeptBoxes(loops, length)
        # The best few usually fill the quota, so the candidates are sorted in growing batches.
        batch = loops.variable("batch", te.clip(max_count.value, 16, 1 << 30) * 4)
        has_room = kept.value < max_count.value
        with loops.repeat_while((waiting.value > 0) & has_room):
            _take_best(loops, keys, indices, waiting, batch.value, candidates)
            batch.set(te.minimum(batch.value * 8, 1 << 40))
            candidates.sort()
            rank = loops.variable("rank", 0)
            with loops.repeat_while((rank.value < candidates.count.value) & has_room):
                index = loops.variable("box", candidates.index(rank.value)).value
                box = [loops.variable("side", boxes[image, index, x]).value for x in range(_SIDES)]
                with loops.when(~rivals.any_overlaps(box, kept.value, max_overlap.value)):
                    rivals.put(kept.value, box)
                    kept.set(kept.value + 1)
                    result[image, label, kept.value] = index
                rank.set(rank.value + 1)
        result[image, label, 0] = kept.value


class _KeptBoxes:
    """In blocks of `[side, box]`, so that a candidate meets a vector of them at once."""

    def __init__(self, loops: LoopBuilder, capacity: Dim) -> None:
        shape = (capacity // _BLOCK + 1, _SIDES, _BLOCK)
        sides = loops.array("sides", dims.product(shape), dtypes.float32)
        self._loops, self._sides = loops, replace(sides, shape=shape)
        self._flags = loops.array("flags", _BLOCK, dtypes.int32)

    def put(self, position: Expr, box: Sequence[Expr]) -> None:
        """The rest of a new block gets empty boxes, which overlap nothing."""
        loops, block, place = self._loops, position >> _BLOCK_BITS, position & _BLOCK - 1
        with loops.when(te.equal(place, 0)), loops.lanes(_BLOCK, _BLOCK) as lane:
            for side in range(_SIDES):
                self._sides[block, side, lane] = 0
        for side, value in enumerate(box):
            self._sides[block, side, place] = value

    def any_overlaps(self, box: Sequence[Expr], count: Expr, limit: Expr) -> Expr:
        loops = self._loops
        block, found = loops.variable("block", 0), loops.variable("found", _FALSE)
        with loops.repeat_while((block.value * _BLOCK < count) & ~found.value):
            with loops.lanes(_BLOCK, _BLOCK) as lane:
                kept = [self._sides[block.value, side, lane] for side in range(_SIDES)]
                self._flags[lane] = _exceeds_overlap(box, kept, limit).astype(dtypes.int32)
            found.set(reduce(or_, (self._flags[lane] for lane in range(_BLOCK))) > 0)
            block.set(block.value + 1)
        return found.value


def _take_best(
    loops: LoopBuilder,
    keys: Array,
    indices: Array,
    count: Array,
    wanted: Expr,
    taken: KeyIndexPairs,
) -> None:
    """Moves about the `wanted` least keys to `taken`: those up to the least of a sample."""
    limit, at = (
        loops.variable("limit", te.const(dtypes.uint32.highest, dtypes.uint32)),
        loops.variable("at", wanted),
    )
    with loops.repeat_while(at.value < count.value):
        limit.set(te.minimum(limit.value, keys[at.value]))
        at.set(at.value + wanted)
    left = loops.variable("left", 0)
    at.set(0)
    taken.count.set(0)
    with loops.repeat_while(at.value < count.value):
        key, index = (loops.variable("own", x[at.value]).value for x in (keys, indices))
        with loops.when(key <= limit.value):
            taken.append(key, index)
        keys[left.value], indices[left.value] = key, index
        left.set(left.value + (key > limit.value).astype(dtypes.int64))
        at.set(at.value + 1)
    count.set(left.value)


def _exceeds_overlap(first: Sequence[Expr], second: Sequence[Expr], limit: Expr) -> Expr:
    """Whether the intersection over the union is above `limit`. Empty boxes overlap nothing."""
    height, width = (
        te.minimum(first[axis + 2], second[axis + 2]) - te.maximum(first[axis], second[axis])
        for axis in range(2)
    )
    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (first, second)]
    ratio = te.strict(height * width / (areas[0] + areas[1] - height * width))
    return (height > 0) & (width > 0) & (ratio > limit)
