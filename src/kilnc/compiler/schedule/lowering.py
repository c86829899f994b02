"""Lowering: from scheduled stages to the loop IR.

`_Lowering.descend` walks down a stage's loops, narrowing the span of one axis at each. Stages
computed at a loop come first in its body, in buffers just large enough for what it reads.

A reduction accumulates in registers: one for each iteration of the unrolled and vector loops that
end its nest, kept across all the reduction loops directly around those. On a GPU, a tile of sums
spread over a block's threads is updated in place, and a later pass moves it to their registers.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache

from kilnc import te
from kilnc.base import dims
from kilnc.base.dims import Dim, Shape, Variable
from kilnc.base.errors import ScheduleError
from kilnc.base.target import CACHE_LINE, WARP, WORD
from kilnc.compiler.schedule.bounds_inference import (
    Region,
    Span,
    Spans,
    allocated_extent,
    needed_region,
    span_of,
    summed_spans,
    whole,
)
from kilnc.compiler.schedule.legality import (
    check_nest,
    check_whole_runs,
    divisible_loops,
    parallel_loops,
)
from kilnc.compiler.schedule.nest import Loop, Nest, Stage
from kilnc.ir.layout import Layout
from kilnc.ir.loops import ir
from kilnc.ir.loops.gpu.software_pipelining import pipelined
from kilnc.ir.loops.ir import Block, Buffer, Kind, Scope
from kilnc.ir.loops.unrolling import register_width

_MAX_STACK_BYTES = 4096  # Bytes.
_WIDEST_ACCESS = 16  # Bytes, by a GPU's thread.
_MAX_PREFETCHED = 1024  # Bytes per iteration. A core has only so many fill buffers.
_MAX_STATIC = 1024  # Iterations of an unrolled or vector loop.
_MAX_COPIES = 2048  # Of one statement, in all. LLVM would take minutes over many more.

# Similar schedules share their counters, and so find most of their index arithmetic already done.
_counter = lru_cache(maxsize=1 << 12)(Variable)


@dataclass(frozen=True)
class _Storage:
    """Where a tensor, or its live region, is stored."""

    buffer: Buffer
    layout: Layout
    region: Region | None = None  # Of an intermediate.
    start: Dim = 0  # A software pipeline rotates through several copies in one buffer.


@dataclass(frozen=True)
class _Counter:
    variable: Variable
    count: Dim
    is_needed: bool  # False for a single iteration, unless the loop helps to number threads.

    @property
    def index(self) -> Dim:
        return self.variable.dim if self.is_needed else 0

    def around(self, body: Block, kind: Kind) -> Block:
        return ir.loop(self.variable, self.count, kind, body) if self.is_needed else body


@dataclass(frozen=True)
class _Position:
    """A place in the loop nest."""

    storage: Mapping[str, _Storage]
    spans: Spans = field(default_factory=dict)  # Of the current stage's axes.
    counters: Mapping[Loop, _Counter] = field(default_factory=dict)  # Outermost first.
    accumulators: Buffer | None = None
    resumed: bool = False  # Inside a reduction loop, so that the result so far is in memory.

    @property
    def windows(self) -> dict[Loop, Span]:
        """What the current iteration covers, of each loop that is some stage's window."""
        return {
            loop: _step_into(0, loop.window[0], counter.variable, loop.window[1], False)[1]
            for loop, counter in self.counters.items()
            if loop.window
        }

    def at_start(self, value: te.Expr) -> te.Expr:
        return te.substitute(value, {axis: span.start for axis, span in self.spans.items()})

    def flatten(self, value: te.Expr) -> te.Expr:
        """`value` at the start of the spans, reading from buffers."""

        def load(source: te.Source, indices: Shape) -> te.Expr:
            stored = self.storage[source.name]
            return stored.buffer[stored.layout.offset(indices) + stored.start]

        return te.replace_loads(self.at_start(value), load)

    def place(self, access: te.Expr | None) -> tuple[Buffer, Dim]:
        load = None if access is None else self.flatten(access)
        assert isinstance(load, te.Load) and isinstance(load.source, Buffer)
        return load.source, load.indices[0]

    def element(self, stage: Stage) -> tuple[Buffer, Dim]:
        return self.place(stage.tensor[stage.indices])

    def so_far(self, stage: Stage) -> te.Expr:
        """What earlier iterations have left in the stage's element."""
        stored = stage.tensor[stage.indices]
        return self.flatten(stored if stage.rescale is None else stored * stage.rescale)


def lower(nest: Nest, arguments: Mapping[str, Buffer], lanes: int) -> Block:
    check_nest(nest)
    storage = {name: _Storage(buffer, nest.layouts[name]) for name, buffer in arguments.items()}
    return _Lowering(nest, lanes).run(_Position(storage))


@dataclass
class _Lowering:
    nest: Nest
    lanes: int
    variables: dict[Loop, Variable] = field(default_factory=dict)

    def run(self, position: _Position) -> Block:
        roots = [stage for stage in self.nest.stages if stage.site is None]
        regions = {stage: Region(whole(stage.axes), whole(stage.axes)) for stage in roots}
        position, buffers = self.allocate_stages(regions, position, None)
        return _allocate(buffers, self.produce(regions, position))

    def allocate_stages(
        self, regions: Mapping[Stage, Region], position: _Position, site: Loop | None
    ) -> tuple[_Position, list[Buffer]]:
        """Give each intermediate a buffer."""
        copies = site.depth if site else 1
        copy = position.counters[site].index % copies if site else 0
        storage: dict[str, _Storage] = {}
        for stage, region in regions.items():
            if self.nest.is_output(stage):
                continue
            spans = [region.stored[axis] for axis in stage.axes]
            extents = [allocated_extent(span.extent) for span in spans]
            tag, scope = stage.storage_tag, self.scope(stage)
            is_padded = False
            if stage.loops and stage.loops[-1].kind is Kind.VECTOR and not stage.loops[-1].factored:
                is_padded = scope is Scope.THREAD and self.stores_whole_vectors(stage, region)
                extents[tag.order[-1]] = self.pitch(stage, extents[tag.order[-1]], is_padded)
            if scope is Scope.BLOCK and sum(extent != 1 for extent in extents) > 1:
                last = next(axis for axis in reversed(tag.order) if extents[axis] != 1)
                extents[last] = self.bank_padded(stage, extents[last])
            layout = Layout(tag, tuple(extents), tuple(-span.start for span in spans))
            size = layout.bytes(stage.tensor.dtype)
            small = scope is Scope.THREAD and dims.limits(size)[1] <= _MAX_STACK_BYTES
            place = Scope.STACK if small and isinstance(size, int) else scope
            elements = (layout.elements * copies,)
            buffer = Buffer(stage.name, elements, stage.tensor.dtype, place, is_padded)
            storage[stage.name] = _Storage(buffer, layout, region, layout.elements * copy)
        inside = replace(position, storage={**position.storage, **storage})
        return inside, [stored.buffer for stored in storage.values()]

    def scope(self, stage: Stage) -> Scope:
        if stage.site is None:
            return Scope.SHARED
        has_threads = any(one.thread_loops for one in self.nest.stages)
        return Scope.BLOCK if has_threads and not self.nest.is_private(stage) else Scope.THREAD

    def bank_padded(self, stage: Stage, extent: Dim) -> Dim:
        """Avoids bank conflicts: with an odd pitch, neighbouring rows start in different banks."""
        loops = (loop for one in (stage, *self.nest.consumers(stage)) for loop in one.loops)
        is_wide = any(loop.kind is Kind.VECTOR for loop in loops)
        access = max((_WIDEST_ACCESS if is_wide else WORD) // stage.tensor.dtype.bytes, 1)
        return dims.round_up(extent - access, 2 * access) + access

    def stores_whole_vectors(self, stage: Stage, region: Region) -> bool:
        """Whether only the end of a row can cut a vector short. Masked stores are slow on AMD."""
        *outer, lanes = stage.loops
        tag, span = stage.storage_tag, region.stored[lanes.axis]
        is_innermost = stage.axes[tag.order[-1]] is lanes.axis and not tag.blocks
        steps = (loop.step for loop in outer if loop.axis is lanes.axis)
        is_plain = span == region.computed[lanes.axis] and allocated_extent(span.extent) != 1
        is_cpu = not any(one.thread_loops for one in self.nest.stages)
        return is_innermost and is_plain and is_cpu and all(x % self.lanes == 0 for x in steps)

    def pitch(self, stage: Stage, extent: Dim, is_padded: bool) -> Dim:
        """Rows start on a vector boundary. A padded row also has room for its last tile."""
        *outer, lanes = stage.loops
        steps = [loop.step for loop in outer if loop.axis is lanes.axis and is_padded]
        is_one_tile = dims.limits(extent)[1] <= min(steps, default=0)
        unit = self.lanes if is_one_tile else min(steps, default=self.lanes)
        return extent if extent == 1 else dims.round_up(extent, unit)

    def produce(self, regions: Mapping[Stage, Region], position: _Position) -> Block:
        blocks = []
        for stage, region in regions.items():
            if any(axis.extent == 0 for axis in stage.axes):
                continue  # Its strides may be zero, which no vector store can have.
            spans = {**region.computed, **summed_spans(stage, position.windows)}
            inside = _Position(position.storage, spans, position.counters)
            is_before_site = stage.carry and stage.site not in position.counters
            body = (
                self.clear(stage, 0, inside) if is_before_site else self.descend(stage, 0, inside)
            )
            blocks.append(ir.branch(stage.needed, body))
        return ir.concatenate(blocks)

    def attach(
        self, stage: Stage, loop: Loop, inside: _Position
    ) -> tuple[_Position, list[Buffer], Block]:
        """The stages that are computed at `loop`. A carried one is cleared at its home."""
        stages, known = self.nest.stages, {stage: inside.spans}
        carried = {
            x: own
            for x in stages
            if x.carry and x.site is loop and (own := inside.storage[x.name].region)
        }
        known |= {other: region.computed for other, region in carried.items()}
        owned = [other for other in stages if self.nest.home(other) is loop]
        if not owned:
            return inside, [], ()
        new = {x: needed_region(self.nest, x, known, inside.windows) for x in owned}
        inside, buffers = self.allocate_stages(new, inside, loop)
        order = sorted(new | carried, key=lambda x: (not (x.carry and x in new), stages.index(x)))
        return inside, buffers, self.produce({x: (new | carried)[x] for x in order}, inside)

    def skipping(self, test: te.Load, position: _Position, body: Block) -> Block:
        """`body`, if `test` holds anywhere within the position's spans."""
        has_threads = any(one.thread_loops for one in self.nest.stages)  # They must all agree.
        flag = Buffer("is_needed", (1,), test.dtype, Scope.BLOCK if has_threads else Scope.STACK)
        indices, counters = list[Dim](), list[tuple[Variable, Dim]]()
        for index, extent in zip(test.indices, test.source.shape, strict=True):
            span = span_of(index, position.spans) or Span(0, extent)
            indices.append(span.start)
            if span.extent != 1:
                counters.append((counter := _counter(f"tile{len(counters)}", extent), span.extent))
                indices[-1] += counter.index
        element = position.flatten(te.Load(test.source, tuple(indices), test.dtype))
        search: Block = (ir.Store(flag, 0, flag[0] | element),)
        for variable, count in reversed(counters):
            search = ir.loop(variable, count, Kind.SERIAL, search)
        start = ir.Store(flag, 0, te.const(False, test.dtype))
        return (ir.Allocate(flag, (start, *search, ir.When(flag[0], body))),)

    def descend(self, stage: Stage, depth: int, position: _Position) -> Block:
        """The loops of `stage` from `depth` inward."""
        if stage.reduction and position.accumulators is None:
            if depth == _register_depth(stage) and not _adds_in_place(stage):
                reduce = self.reduce_in_warp if stage.warp_loop else self.reduce
                return reduce(stage, depth, position)
            if not position.resumed and stage.reduces(stage.loops[depth]):
                clear = self.clear(stage, depth, position)
                return clear + self.descend(stage, depth, replace(position, resumed=True))
        if depth == len(stage.loops):
            return (self.store(stage, position),)
        loop = stage.loops[depth]
        inside = self.enter(stage, loop, position)
        inside, buffers, attached = self.attach(stage, loop, inside)
        first = self.prefetches(stage, loop, inside) + attached
        if loop.window and stage.rescale is not None and _adds_in_place(stage):
            first += self.fill(stage, depth + 1, inside, lambda at: at.so_far(stage))
        rest, own = self.descend(stage, depth + 1, inside), inside.counters[loop]
        if loop.depth > 1:
            return _allocate(buffers, pipelined(own.variable, own.count, loop.depth, first, rest))
        body = _allocate(buffers, first + rest)
        if loop.only_where is not None:
            body = self.skipping(loop.only_where, inside, body)
        if loop is stage.warp_loop:  # The loop itself goes around the whole reduction.
            return ir.branch(dims.at_least(own.count - 1, own.index), body)
        if loop.kind is not Kind.PARALLEL:
            return own.around(body, loop.kind)
        if depth > 0:  # The outermost parallel loop stands for them all.
            return body
        counters = self.enter_all(stage, parallel_loops(stage), position).counters.values()
        variables = tuple(counter.variable for counter in counters if counter.count != 1)
        divisible = self.divisible(stage)
        if divisible and not variables:
            variables = (next(iter(counters)).variable,)
        return (ir.Parallel(variables, body, self.work(stage), divisible),) if variables else body

    def work(self, root: Stage) -> Dim:
        stages = (
            x for x in self.nest.stages if x is root or root.loops[0] in self.nest.enclosing(x.site)
        )
        return dims.total(
            (1 + te.cost(x.value)) * dims.product(axis.extent for axis in x.axes + x.reduce_axes)
            for x in stages
        )

    def divisible(self, root: Stage) -> Variable | None:
        """The longest loop by which a task could be shared among threads."""
        variables = (self.variables[x] for x in divisible_loops(self.nest, root))
        longest = max(variables, key=lambda x: dims.typical(x.extent), default=None)
        return longest if longest and longest.extent != 1 else None

    def enter(self, stage: Stage, loop: Loop, position: _Position) -> _Position:
        """The position inside `loop`."""
        span = position.spans[loop.axis]
        if loop not in self.variables:
            taken = [*(variable.name for variable in self.variables.values())]
            bound = _trip_count_bound(stage, loop, span.extent)
            self.variables[loop] = _counter(te.unused_name(loop.name, taken), bound)
        if loop.kind.is_static:
            self.check_copies(stage, loop, position)
        variable, is_bound = self.variables[loop], loop.kind is Kind.THREAD
        counter, inner = _step_into(span.start, span.extent, variable, loop.step, is_bound)
        spans, counters = {**position.spans, loop.axis: inner}, {**position.counters, loop: counter}
        return _Position(position.storage, spans, counters, position.accumulators, position.resumed)

    def check_copies(self, stage: Stage, loop: Loop, position: _Position) -> None:
        loops = [
            one for one in {*position.counters, loop} if one.kind in (Kind.UNROLLED, Kind.VECTOR)
        ]
        copies = dims.typical(dims.product(self.variables[one].extent for one in loops))
        if copies > _MAX_COPIES * (self.lanes if loop.kind is Kind.VECTOR else 1):
            raise ScheduleError(
                f"Loop {loop.name!r} of {stage.name!r} and the unrolled loops around it make "
                f"{copies} copies of their body. Unroll fewer, or split them first."
            )

    def enter_all(self, stage: Stage, loops: list[Loop], position: _Position) -> _Position:
        for loop in loops:
            position = self.enter(stage, loop, position)
        return position

    def bare_nest(
        self,
        stage: Stage,
        loops: list[Loop],
        position: _Position,
        body: Callable[[_Position], Block],
    ) -> Block:
        """`loops` once more, with only `body` in them."""
        inside = self.enter_all(stage, loops, position)
        block = body(inside)
        for loop in reversed(loops):
            block = inside.counters[loop].around(block, loop.kind)
        return block

    def store(self, stage: Stage, position: _Position) -> ir.Store:
        for loop in (loop for loop in stage.loops if loop.kind is Kind.TENSOR):
            check_whole_runs(stage, loop, self.variables[loop], position.at_start(stage.value))
        value = position.flatten(stage.value)
        if isinstance(value, te.Put):  # The result lies just where the tensor that it changes does.
            return ir.Store(
                position.storage[stage.name].buffer, value.place.indices[0], value.value
            )
        if stage.carry:
            value = stage.carry(position.so_far(stage), value)
        if stage.reduction is None:
            return ir.Store(*position.element(stage), value, streams=stage.streams)
        combiner, strict = stage.reduction.combiner, stage.reduction.strict
        if position.accumulators is None:
            return ir.Store(*position.element(stage), value, combiner, strict)
        slot, partial = self.slot(stage, position), any(loop.factored for loop in stage.loops)
        return ir.Store(position.accumulators, slot, value, combiner, strict, partial)

    def clear(self, stage: Stage, depth: int, position: _Position) -> Block:
        return self.fill(stage, depth, position, lambda _: _identity(stage))

    def fill(
        self, stage: Stage, depth: int, position: _Position, value: Callable[[_Position], te.Expr]
    ) -> Block:
        """Stores `value` in each element that the loops from `depth` inward cover."""
        loops = [loop for loop in stage.loops[depth:] if not stage.reduces(loop)]
        nest = self.bare_nest(
            stage, loops, position, lambda at: (ir.Store(*at.element(stage), value(at)),)
        )
        return nest if stage.thread_loops else _rolled(nest)

    def tile_shape(self, stage: Stage) -> list[Dim]:
        shape = [self.variables[loop].extent for loop in _tile_loops(stage)]
        if shape and stage.loops[-1].kind is Kind.VECTOR:
            assert isinstance(shape[-1], int)
            shape[-1] = dims.round_up(shape[-1], register_width(shape[-1], self.lanes))
        return shape

    def slot(self, stage: Stage, position: _Position) -> Dim:
        counters = (position.counters.get(loop) for loop in _tile_loops(stage))
        indices = [counter.index if counter else 0 for counter in counters]
        return dims.flatten(indices, self.tile_shape(stage))

    def reduce(self, stage: Stage, depth: int, position: _Position) -> Block:
        """Start the accumulators, run the reduction loops, and store the results."""
        last = self.enter_all(stage, stage.loops[depth:], position)
        shape = self.tile_shape(stage)
        registers = Buffer(
            f"{stage.name}.tile", (dims.product(shape),), stage.tensor.dtype, Scope.REGISTER
        )
        tile = _tile_loops(stage)
        partials = (
            shape[-1] if tile and tile[-1].factored and last.counters[tile[-1]].count != 1 else 0
        )
        assert isinstance(partials, int)

        def start(at: _Position) -> Block:
            if partials:
                lane = Variable("lane", partials)
                store = ir.Store(registers, self.slot(stage, at) + lane.dim, _identity(stage))
                return (ir.For(lane, partials, Kind.VECTOR, (store,)),)
            value = at.so_far(stage) if at.resumed else _identity(stage)
            return (ir.Store(registers, self.slot(stage, at), value),)

        def finish(at: _Position) -> Block:
            if partials:
                return self.reduce_lanes(stage, registers, partials, at)
            return (ir.Store(*at.element(stage), registers[self.slot(stage, at)]),)

        kept = [loop for loop in tile if not loop.factored]
        body = (
            *self.bare_nest(stage, kept, position, start),
            *self.descend(stage, depth, replace(position, accumulators=registers)),
            *self.bare_nest(stage, kept, position, finish),
        )
        return (ir.Allocate(registers, body),)

    def reduce_in_warp(self, stage: Stage, depth: int, position: _Position) -> Block:
        """Each thread reduces its share of the terms, and the first stores the warp's total."""
        assert stage.reduction is not None and stage.warp_loop is not None
        own = Buffer(f"{stage.name}.own", (1,), stage.tensor.dtype, Scope.REGISTER)
        stored = _Storage(own, Layout.strided(stage.tensor.shape, (0,) * stage.tensor.rank))
        apart = replace(position, storage={**position.storage, stage.name: stored})
        body = (*self.reduce(stage, depth, apart), ir.WarpReduce(own, stage.reduction.combiner))
        lane, result = self.variables[stage.warp_loop], ir.Store(*position.element(stage), own[0])
        body += ir.branch(dims.at_least(0, lane.dim), (result,))
        return (ir.For(lane, WARP, Kind.THREAD, (ir.Allocate(own, body),)),)

    def reduce_lanes(self, stage: Stage, registers: Buffer, partials: int, at: _Position) -> Block:
        """Combine partial results register by register, and only then across lanes."""
        assert stage.reduction is not None
        width = register_width(partials, self.lanes)
        lane = Variable("lane", width)
        first = self.slot(stage, at) + lane.dim
        stores = [
            *(
                ir.Store(registers, first, registers[first + start], stage.reduction.combiner)
                for start in range(width, partials, width)
            ),
            ir.Store(*at.element(stage), registers[first], stage.reduction.combiner),
        ]
        clear = () if at.resumed else (ir.Store(*at.element(stage), _identity(stage)),)
        return (*clear, *(ir.For(lane, width, Kind.VECTOR, (store,)) for store in stores))

    def prefetches(self, stage: Stage, loop: Loop, position: _Position) -> Block:
        if not loop.prefetches:
            return ()
        inner = stage.loops[stage.loops.index(loop) + 1 :]
        return ir.concatenate(
            self.prefetch_ahead(stage, inner, stage.access(tensor), ahead, position)
            if ahead
            else self.prefetch_tile(stage, inner, stage.access(tensor), position)
            for tensor, ahead in loop.prefetches
        )

    def prefetch_tile(
        self, stage: Stage, inner: list[Loop], access: te.Expr | None, position: _Position
    ) -> Block:
        """Prefetches what this iteration will access: each cache line of each vector."""
        lanes = [loop for loop in inner if loop.kind is Kind.VECTOR]

        def lines(at: _Position) -> Block:
            buffer, offset = at.place(access)
            width = dims.upper_bound(at.spans[lanes[0].axis].extent) if lanes else 1
            size = buffer.dtype.bytes
            starts = range(0, dims.typical(width) * size, CACHE_LINE)
            return tuple(ir.Prefetch(buffer, offset * size + start) for start in starts)

        return self.bare_nest(stage, [loop for loop in inner if loop not in lanes], position, lines)

    def prefetch_ahead(
        self,
        stage: Stage,
        inner: list[Loop],
        access: te.Expr | None,
        ahead: Loop,
        position: _Position,
    ) -> Block:
        """Spread the next region's bytes evenly over the iterations that work on this one."""
        outer, depth = position.counters[ahead], list(position.counters).index(ahead) + 1
        between = list(position.counters.values())[depth:]
        deepest = self.enter_all(stage, inner, position)
        buffer, offset = deepest.place(access)
        inside = list(deepest.counters.values())[depth:]
        first = dims.substitute(offset, {counter.variable: 0 for counter in inside})
        reach = dims.bounds(offset - first)[1]
        if reach is None or outer.count == 1:
            return ()
        counts = [dims.bounds(counter.count)[1] or counter.variable.extent for counter in between]
        share = dims.ceil_div((reach + 1) * buffer.dtype.bytes, dims.product(counts))
        upcoming = dims.substitute(first, {outer.variable: outer.index + 1}) * buffer.dtype.bytes
        progress = dims.flatten([counter.index for counter in between], counts)
        lines = range(0, min(dims.typical(share), _MAX_PREFETCHED) or 1, CACHE_LINE)
        return tuple(ir.Prefetch(buffer, upcoming + progress * share + line) for line in lines)


def _trip_count_bound(stage: Stage, loop: Loop, length: Dim) -> Dim:
    where = f"Loop {loop.name!r} of {stage.name!r}"
    is_bounded = loop.kind.is_static or loop.kind is Kind.THREAD
    longest = dims.upper_bound(length) if is_bounded or dims.varies(length) else length
    if loop.kind is Kind.THREAD:  # A short tile must number its threads as a full one does.
        outer = (one for one in stage.loops[: stage.loops.index(loop)] if one.axis is loop.axis)
        longest = min((one.step for one in outer), default=longest)
    bound = dims.ceil_div(longest, loop.step)
    if is_bounded and not (isinstance(bound, int) and bound <= _MAX_STATIC):
        kind = "bound to threads" if loop.kind is Kind.THREAD else loop.kind
        raise ScheduleError(
            f"{where} is {kind}, but runs {bound} times. Split it, and use the inner part."
        )
    if loop is stage.warp_loop and bound != WARP:
        raise ScheduleError(
            f"{where} reduces across {bound} threads, and a warp has {WARP}. Split it by {WARP}, "
            "and use split_reduction for more."
        )
    return bound


@dims.memoized(1 << 12)
def _step_into(
    start: Dim, length: Dim, variable: Variable, step: int, is_bound: bool
) -> tuple[_Counter, Span]:
    count = dims.ceil_div(length, step)
    counter = _Counter(variable, count, count != 1 or (is_bound and variable.extent != 1))
    done = counter.index * step
    return counter, Span(start + done, _tile_extent(length, done, step))


def _tile_extent(length: Dim, done: Dim, step: int) -> Dim:
    if dims.is_multiple(length, step):
        return step
    extent = dims.minimum(step, length - done)
    # Even where `step` is provably never the smaller, it is the bound that static loops go by.
    return extent if dims.limits(extent)[1] <= step else dims.Minimum(step, extent).dim


def _rolled(block: Block) -> Block:
    def rule(loop: ir.Statement) -> ir.Statement | None:
        if isinstance(loop, ir.For) and loop.kind is Kind.UNROLLED:
            return replace(loop, kind=Kind.SERIAL, body=_rolled(loop.body))
        return None

    return ir.rewrite(block, rule)


def _allocate(buffers: list[Buffer], body: Block) -> Block:
    for buffer in reversed(buffers):
        body = (ir.Allocate(buffer, body),)
    return body


def _identity(stage: Stage) -> te.Expr:
    combiner = stage.reduction.combiner if stage.reduction else stage.carry
    assert combiner is not None
    return combiner.identity


def _register_depth(stage: Stage) -> int:
    """Where the final run of loops begins across which accumulators can stay in registers."""
    depth = len(stage.loops)
    while depth and (
        stage.reduces(stage.loops[depth - 1]) or stage.loops[depth - 1].kind.is_static
    ):
        depth -= 1
    reducing = (at for at in range(depth, len(stage.loops)) if stage.reduces(stage.loops[at]))
    return next(reducing, depth)


def _adds_in_place(stage: Stage) -> bool:
    """Whether threads are bound inside all its reduction loops."""
    summed = [at for at, loop in enumerate(stage.loops) if stage.reduces(loop)]
    return bool(stage.thread_loops and summed) and summed[-1] < _register_depth(stage)


def _tile_loops(stage: Stage) -> list[Loop]:
    run = stage.loops[_register_depth(stage) :]
    return [loop for loop in run if loop.factored or not stage.reduces(loop)]
