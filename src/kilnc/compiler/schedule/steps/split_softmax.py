"""A softmax's weighted sum in parts that threads can share, as in Flash-Decoding.

peak = max(x);  w = exp(x - peak)            for each part, of its own keys:
total = sum(w);  mixed = sum(w * v)    ->      parts[part] = mixed, peak, total
                                             share = exp(parts.peak - max(parts.peak))
                                             total = sum(share * parts.total), and mixed likewise
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from kilnc import te
from kilnc.base import dims
from kilnc.base.dims import Dim, Shape
from kilnc.base.errors import ScheduleError
from kilnc.compiler.schedule.nest import Nest, Stage
from kilnc.compiler.schedule.steps.online_softmax import from_lowest, match_softmax, reduction_under
from kilnc.compiler.schedule.steps.stages import insert_stage
from kilnc.compiler.schedule.steps.step import Step


def may_split_softmax(nest: Nest, mixed: Stage) -> bool:
    found = match_softmax(nest, mixed)
    if found is None or nest.is_output(mixed) or not dims.symbols([mixed.reduce_axes[0].extent]):
        return False
    later = nest.stages[nest.stages.index(mixed) + 1 :]
    is_same = found.total.tensor.shape == mixed.tensor.shape[:-1]
    return is_same and all(reader in later for reader in nest.consumers(found.total))


@dataclass(frozen=True)
class SplitSoftmax(Step, verb="split_softmax"):
    """The softmax whose weights `stage` sums is computed apart for each run of `keys` keys.

    The new stage `<stage>.parts` collects the results, and the softmax's stages must be computed
    inside its loop `part`. Further new stages combine the parts.
    """

    stage: str
    keys: int

    def apply(self, nest: Nest) -> None:
        mixed = nest.stage(self.stage)
        found = match_softmax(nest, mixed)
        if found is None or not may_split_softmax(nest, mixed) or self.keys < 1:
            raise ScheduleError(
                f"Cannot split a softmax at {mixed.name!r} into runs of {self.keys}: that stage "
                "must be the weighted sum of `attend`, over a dynamic number of keys."
            )
        peak, total, length = found.peak.tensor, found.total.tensor, mixed.reduce_axes[0].extent
        (*rows, width), count = mixed.tensor.shape, dims.ceil_div(length, self.keys)

        def collect(part: Dim, *at: Dim) -> te.Expr:
            statistic = te.guard(dims.at_least(width, at[-1]), peak[at[:-1]], total[at[:-1]])
            return te.guard(dims.at_least(width - 1, at[-1]), mixed.tensor[at], statistic)

        shape = (count, *rows, width + 2)
        axes = tuple(dims.Variable(f"i{at - 1}" if at else "part", x) for at, x in enumerate(shape))
        body = collect(*(axis.index for axis in axes))
        parts = te.Tensor(f"{mixed.name}.parts", shape, body.dtype, axes, body)

        def over_parts(
            role: str, shape: Shape, reducer: te.Reducer, column: Dim | None
        ) -> te.Tensor:
            part = te.summed_index((0, count), "part")

            def element(*at: Dim) -> te.Expr:
                row = at[: len(rows)]
                value = parts[[part, *row, at[-1] if column is None else column]]
                return reducer(value * share[[part, *row]] if reducer is te.sum else value, part)

            return te.tabulate(shape, element, f"{mixed.name}.{role}")

        top = over_parts("peak", peak.shape, te.largest, width)
        share = te.tabulate(
            shape[:-1],
            lambda *at: te.exp_negative(parts[[*at, width]] - top[at[1:]]),
            f"{mixed.name}.share",
        )
        totals = over_parts("total", total.shape, te.sum, width + 1)
        sums = over_parts("joined", mixed.tensor.shape, te.sum, None)
        nest.redirect(total, totals.__getitem__)
        nest.redirect(mixed.tensor, sums.__getitem__)
        following = nest.stages[nest.stages.index(mixed) + 1]
        for tensor in parts, top, share, totals, sums:
            insert_stage(nest, Stage.of(tensor), following)
        (loop := nest.stage(parts.name).loop("part")).window = length, self.keys
        largest, summed = (reduction_under(nest, copy) for copy in (found.peak, found.total))
        assert largest and largest.reduction and summed
        largest.window = summed.window = mixed.window = loop
        largest.reduction = replace(
            largest.reduction, combiner=from_lowest(largest.reduction.combiner)
        )
