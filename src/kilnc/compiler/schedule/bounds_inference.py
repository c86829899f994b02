"""Bounds inference: which part of a stage one iteration of a loop needs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from kilnc import te
from kilnc.base import dims
from kilnc.base.dims import Atom, Dim, Variable
from kilnc.compiler.schedule.nest import Loop, Nest, Stage

_LARGEST_BOUND = 1024  # Beyond this, a bound may be a slice's "to the end".


@dataclass(frozen=True)
class Span:
    start: Dim
    extent: Dim

    @property
    def last(self) -> Dim:
        return self.start + self.extent - 1


Spans = Mapping[Variable, Span]
Correspondence = dict[Stage, dict[Variable, Variable]]  # For each stage: output's axis -> its own.


def allocated_extent(extent: Dim) -> Dim:
    """The extent to allocate: a constant bound, for constant strides, unless that is very loose."""
    is_loose = not dims.varies(extent) and dims.limits(extent)[1] > _LARGEST_BOUND
    return dims.maximum(extent if is_loose else dims.upper_bound(extent), 0)


def whole(axes: list[Variable]) -> dict[Variable, Span]:
    return {axis: Span(0, axis.extent) for axis in axes}


@dataclass(frozen=True)
class Region:
    """A box of a stage. Behind a guard, readers may range beyond the tensor: that part is stored
    but neither computed nor read."""

    stored: Spans
    computed: Spans


def summed_spans(stage: Stage, windows: Mapping[Loop, Span]) -> Spans:
    """Of the reduction axes: all of each, unless the stage is inside the loop of its window."""
    if stage.window and stage.window in windows:
        return dict.fromkeys(stage.reduce_axes, windows[stage.window])
    return whole(stage.reduce_axes)


def needed_region(
    nest: Nest, stage: Stage, known: dict[Stage, Spans], windows: Mapping[Loop, Span]
) -> Region:
    """What is read of `stage` while the stages in `known` cover their spans."""
    boxes: list[list[Span | None]] = []
    guarded = False
    for consumer in nest.consumers(stage):
        if consumer not in known:
            computed = needed_region(nest, consumer, known, windows).computed
            known[consumer] = {**computed, **summed_spans(consumer, windows)}
        under_guards = {x for part in consumer.expressions for x in te.guarded_loads(part)}
        for load in consumer.loads(stage.tensor):
            boxes.append([span_of(index, known[consumer]) for index in load.indices])
            if load in under_guards:
                guarded = guarded or not dims.inside(load.indices, stage.tensor.shape).always
    is_tiled = any(one.padded for one in nest.stages)
    stored = {
        axis: _union([box[position] for box in boxes], axis, is_tiled) if boxes else Span(0, 0)
        for position, axis in enumerate(stage.axes)
    }
    stored |= {axis: _in_whole_tiles(stored[axis], x.multiple) for axis, x in stage.padded.items()}
    if not guarded:
        return Region(stored, stored)
    return Region(stored, {axis: _clamp(span, axis.extent) for axis, span in stored.items()})


def span_of(index: Dim, spans: Spans) -> Span | None:
    """The values that `index` takes, or None where it is not monotonic."""
    if any(isinstance(atom, te.Lookup) for atom in dims.atoms(index)):
        return None
    first: dict[Atom, Dim] = {}
    last: dict[Atom, Dim] = {}
    for axis, span in spans.items():
        direction = 1 if span.extent == 1 else dims.direction(index, axis)
        if direction is None:
            return None
        first[axis], last[axis] = (span.start, span.last)[:: direction or 1]
    start = dims.substitute(index, first)
    return Span(start, dims.substitute(index, last) - start + 1)


def _union(spans: list[Span | None], axis: Variable, is_tiled: bool) -> Span:
    """A span that covers `spans`. Readers may end apart if some stage `is_tiled` by padding."""
    everything = Span(0, axis.extent)
    known = [span for span in spans if span is not None]
    if len(known) < len(spans) or axis.extent == 1:
        return everything
    result = known[0]
    for span in known[1:]:
        before, after = span.start - result.start, span.last - result.last
        if isinstance(before, int) and isinstance(after, int):
            earlier = min(before, 0)
            result = Span(result.start + earlier, result.extent - earlier + max(after, 0))
        elif before == 0 and is_tiled:
            result = Span(result.start, dims.maximum(result.extent, span.extent))
        else:
            return everything
    return everything if dims.bounds(result.extent)[1] is None else result


def _in_whole_tiles(span: Span, size: int) -> Span:
    if not dims.is_multiple(span.start, size):
        return span
    is_one = dims.limits(span.extent)[1] <= size
    return Span(span.start, size if is_one else dims.round_up(span.extent, size))


def _clamp(span: Span, extent: Dim) -> Span:
    start = dims.maximum(span.start, 0)
    if start == span.start:  # In this form, the tile's own bound still shows.
        return Span(start, dims.maximum(dims.minimum(span.extent, extent - start), 0))
    length = dims.maximum(dims.minimum(span.last + 1, extent) - start, 0)
    return Span(start, dims.minimum(length, dims.upper_bound(span.extent)))


def corresponding_axes(nest: Nest, output: Stage, producers: list[Stage]) -> Correspondence:
    """An axis carries over to a producer if every load of it has that axis alone as an index."""
    same: Correspondence = {output: {loop.axis: loop.axis for loop in output.loops}}
    for stage in reversed(producers):
        views = [
            {
                root: stage.axes[load.indices.index(own.dim)]
                for root, own in same[reader].items()
                if own.dim in load.indices
            }
            for reader in nest.consumers(stage)
            for load in reader.loads(stage.tensor)
        ]
        same[stage] = {
            root: own
            for root, own in (views[0].items() if views else ())
            if all(view.get(root) is own for view in views)
        }
    return same
