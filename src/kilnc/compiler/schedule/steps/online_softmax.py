"""Online softmax, as in FlashAttention: a weighted mean in one pass over blocks of keys.

peak = max(x);  w = exp(x - peak)            for each block:
total = sum(w);  mixed = sum(w * v)    ->      old = peak;  peak = max(peak, max(x[block]))
                                               rescale = exp(old - peak);  w = exp(x[block] - peak)
                                               total = total * rescale + sum(w)
                                               mixed = mixed * rescale + sum(w * v[block])
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from kilnc import te
from kilnc.base import dims
from kilnc.base.dims import Atom, Dim
from kilnc.base.errors import ScheduleError
from kilnc.compiler.schedule.nest import Nest, Stage
from kilnc.compiler.schedule.steps.stages import insert_stage
from kilnc.compiler.schedule.steps.step import Step


@dataclass(frozen=True)
class Softmax:
    """The stages around a weighted sum. `peak` and `total` each copy a reduction."""

    weights: Stage
    peak: Stage
    total: Stage
    visible: te.Load | None  # In the axes of `weights`, which are zero where this is false.


def match_softmax(nest: Nest, mixed: Stage) -> Softmax | None:
    if not mixed.factors or len(mixed.reduce_axes) != 1:
        return None
    reader, share = _original(nest, mixed, mixed.factors[0])
    if (weights := nest.producer(share.source)) is None or weights.reduction:
        return None
    value, visible = _uncast(weights.value), None
    match value:
        case te.Apply("select", (te.Load(), inner, te.Const(0))):
            value, visible = inner, value.loads[0]
    match value:
        case te.Apply("exp_negative", (te.Apply("sub", (scores, te.Load() as shift)),)):
            peak = nest.producer(shift.source)
        case _:
            return None
    sums = [stage for stage in nest.consumers(weights) if stage is not reader]
    if peak is None or len(sums) != 1 or nest.consumers(peak) != [weights]:
        return None
    total, own = nest.consumers(sums[0])[0], weights.tensor[weights.indices]
    is_match = (
        _is_row_reduction(nest, peak, "larger", weights, scores)
        and _is_row_reduction(nest, total, "add", weights, own)
        and nest.stages.index(total) < nest.stages.index(mixed)
        and shift.indices == weights.indices[:-1]
        and share.indices == (*mixed.indices[:-1], mixed.reduce_axes[0].dim)
    )
    return Softmax(weights, peak, total, visible) if is_match else None


def _original(nest: Nest, reader: Stage, load: te.Load) -> tuple[Stage, te.Load]:
    """Sees through a copy, which may be padded: the stage that reads the original, and where."""
    copy = nest.producer(load.source)
    value = copy.value if copy else None
    while isinstance(value, te.Guard):
        value = value.then
    if copy and not copy.reduction and isinstance(value, te.Load):
        return copy, _at(copy, value, load.indices).loads[-1]
    return reader, load


def from_lowest(larger: te.Combiner) -> te.Combiner:
    """From minus infinity, a block that is all masked would give NaN."""
    lowest = te.const(np.finfo(larger.identity.dtype.numpy).min, larger.identity.dtype)
    return te.Combiner(larger.name, larger.left, larger.right, larger.body, lowest)


def _uncast(value: te.Expr) -> te.Expr:
    return value.operands[0] if isinstance(value, te.Apply) and value.operation == "cast" else value


def reduction_under(nest: Nest, copy: Stage) -> Stage | None:
    is_copy = isinstance(copy.value, te.Load) and copy.value.indices == copy.indices
    source = nest.producer(copy.value.loads[0].source) if is_copy else None
    return source if source and nest.consumers(source) == [copy] else None


def _is_row_reduction(
    nest: Nest, copy: Stage, combiner: str, weights: Stage, term: te.Expr
) -> bool:
    """Whether `copy` reduces `term` along the last axis of `weights`."""
    stage = reduction_under(nest, copy)
    if not (stage and stage.reduction and stage.reduction.combiner.name == combiner):
        return False
    indices = (*stage.indices, *(axis.dim for axis in stage.reduce_axes))
    return len(indices) == len(weights.axes) and _uncast(stage.value) is _at(weights, term, indices)


def _at(stage: Stage, value: te.Expr, indices: tuple[Dim, ...]) -> te.Expr:
    mapping: dict[Atom, Dim] = dict(zip(stage.axes, indices, strict=True))
    return te.substitute(value, mapping)


@dataclass(frozen=True)
class OnlineSoftmax(Step, verb="online_softmax"):
    """The softmax whose weights `stage` sums is computed block by block, in `loop`.

    `loop` is the outermost of `stage`, and the softmax's stages must be computed at it. The new
    stages `<stage>.old` and `<stage>.rescale` correct the sums when a block raises the maximum.
    """

    stage: str
    loop: str

    def apply(self, nest: Nest) -> None:
        mixed = nest.stage(self.stage)
        loop, found = mixed.loop(self.loop), match_softmax(nest, mixed)
        where = f"Cannot compute a softmax online in loop {loop.name!r} of {mixed.name!r}"
        if found is None:
            raise ScheduleError(f"{where}: that stage is not the weighted sum of `attend`.")
        weights, peak, total = found.weights, found.peak, found.total
        is_placed = all(stage.site is loop for stage in (weights, peak, total))
        if not (is_placed and loop is mixed.loops[0] and mixed.reduces(loop) and mixed.site):
            raise ScheduleError(
                f"{where}: it must be an outermost reduction loop, with {weights.name!r}, "
                f"{peak.name!r} and {total.name!r} computed at it."
            )
        shape = peak.tensor.shape
        old = te.tabulate(shape, lambda *at: peak.tensor[at], f"{mixed.name}.old")
        rescale = te.tabulate(
            shape, lambda *at: te.exp_negative(old[at] - peak.tensor[at]), f"{mixed.name}.rescale"
        )
        for tensor, before in ((old, peak), (rescale, weights)):
            insert_stage(nest, replace(Stage.of(tensor), site=loop), before)
        for copy in (peak, total):
            terms = reduction_under(nest, copy)
            assert terms is not None and terms.reduction is not None
            terms.window, copy.carry = loop, terms.reduction.combiner
        loop.window = weights.tensor.shape[-1], loop.step
        larger = peak.carry
        assert larger is not None
        peak.carry = from_lowest(larger)
        total.rescale = te.Load(rescale, total.indices, rescale.dtype)
        row = mixed.indices[:-1]  # If it is padding, its sums are zero.
        mixed.rescale = te.guard(dims.inside(row, shape), te.Load(rescale, row, rescale.dtype), 0)
        if found.visible is not None:
            visible = _at(weights, found.visible, (*mixed.indices[:-1], loop.axis.dim))
            loop.only_where = visible.loads[0]
