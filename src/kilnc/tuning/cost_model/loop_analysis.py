"""The loop IR as plain numbers: each store, its enclosing loops, and its accesses' strides."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kilnc import te
from kilnc.base import dims
from kilnc.base.dims import Atom, Dim, Variable
from kilnc.ir.loops import ir
from kilnc.ir.loops.ir import Buffer, Kind

_MAX_GRID = 1 << 16  # Among more tiles than this, a partial tile changes no average.
_VECTORIZED: dict[type, Any] = {
    dims.FloorDiv: lambda value, divisor: value // (divisor + (divisor == 0)),
    dims.Mod: lambda value, divisor: value % (divisor + (divisor == 0)),
    dims.Minimum: lambda a, b: a + (b - a) * (b < a),
    dims.Maximum: lambda a, b: a + (b - a) * (b > a),
    dims.Broadcast: lambda a, b: a + (b - a) * (a == 1),
}


@dataclass(eq=False)
class LoopInfo:
    """A loop, and the memory that the stores analyzed so far touch in one run of the loop."""

    variable: Variable
    kind: Kind
    extent: int  # In a full tile.
    mean: float  # The mean extent over all tiles.
    prefetches: int = 0
    touched: dict[Buffer, list[float]] = field(default_factory=lambda: defaultdict(list))
    touched_bytes: float = 0


@dataclass(frozen=True)
class Access:
    """All of one store's accesses to a buffer. Lists have an entry for each loop, inner first."""

    buffer: Buffer
    reads: bool
    writes: bool
    strides: list[float]
    elements: list[float]  # Distinct elements touched by one run of the loop.
    contiguous: float  # How many adjacent elements the whole nest covers.


@dataclass(frozen=True)
class StoreNest:
    """A store and its enclosing loops."""

    store: ir.Store
    loops: list[LoopInfo]  # The innermost first.
    accesses: list[Access]
    allocation_depth: int  # How many loops lie outside the buffer's allocation.
    elements: int  # Of the buffer stored to.
    share: float  # The share of iterations in which the enclosing branches are taken.

    @property
    def count(self) -> float:
        return self.share * math.prod(loop.mean for loop in self.loops)


def analyze_stores(function: ir.Function, sizes: Mapping[str, int]) -> Iterator[StoreNest]:
    """In program order. Each `LoopInfo.touched` grows as the iteration goes on."""
    return _Analyzer({x: sizes[x.name] for x in function.sizes}).block(function.body, [], 1)


def _value(dim: Dim, known: Mapping[Atom, Any]) -> Any:
    """Evaluates over integers or arrays. Other variables and indices read from data are zero."""
    if isinstance(dim, int):
        return dim
    total = 0
    for monomial, term in dim.terms.items():
        for atom in monomial:
            if evaluate := _VECTORIZED.get(type(atom)):
                term = term * evaluate(*[_value(operand, known) for operand in atom.operands])
            else:
                term = term * known.get(atom, 0)
        total = total + term
    return total


@dataclass
class _Analyzer:
    sizes: dict[Atom, int]
    allocations: dict[Buffer, int] = field(default_factory=dict)

    def block(self, block: ir.Block, loops: list[LoopInfo], share: float) -> Iterator[StoreNest]:
        for statement in block:
            match statement:
                case ir.Store():
                    yield self.nest(statement, loops, share)
                case ir.For(variable, extent, kind, body):
                    loop = self.loop(variable, extent, kind, loops)
                    yield from self.block(body, [loop, *loops], share) if loop.mean else ()
                case ir.Parallel(variables, body):
                    tasks = [self.loop(x, x.extent, Kind.PARALLEL, []) for x in variables]
                    yield from self.block(body, tasks[::-1] + loops, share)
                case ir.If(condition, body, otherwise):
                    holds = (self.over_iterations(x, loops) >= 0 for x in condition.margins)
                    taken = math.prod(float(np.mean(where)) for where in holds)
                    for side, part in (body, taken), (otherwise, 1 - taken):
                        yield from self.block(side, loops, share * part) if part else ()
                case ir.Allocate(buffer, body):
                    self.allocations[buffer] = len(loops)
                    yield from self.block(body, loops, share)
                case ir.AsyncCopies(body) | ir.When(_, body):
                    yield from self.block(body, loops, share)
                case ir.Prefetch() if loops:
                    next((x for x in loops if not x.kind.is_static), loops[0]).prefetches += 1

    def over_iterations(self, dim: Dim, loops: list[LoopInfo]) -> Any:
        """The value of `dim` in each iteration of the loops that it depends on."""
        used = [loop for loop in loops if loop.variable in dims.atoms(dim)]
        if not used or math.prod(loop.extent for loop in used) > _MAX_GRID:
            return _value(dim, self.sizes)
        grids = np.indices([loop.extent for loop in used], sparse=True)
        return _value(dim, self.sizes | {x.variable: at for x, at in zip(used, grids, strict=True)})

    def loop(self, variable: Variable, extent: Dim, kind: Kind, outer: list[LoopInfo]) -> LoopInfo:
        extents = self.over_iterations(extent, outer)
        if isinstance(extents, int):
            return LoopInfo(variable, kind, max(extents, 0), max(extents, 0))
        real = extents[extents > 0]
        mean = int(real.sum()) / max(real.size, 1)
        return LoopInfo(variable, kind, int(real.max(initial=0)), mean)

    def nest(self, store: ir.Store, loops: list[LoopInfo], share: float) -> StoreNest:
        offsets: dict[Any, list[Dim]] = defaultdict(list)
        for load in store.value.loads:
            offsets[load.source].append(load.indices[0])
        read = {*offsets, *[store.buffer] * bool(store.combine)}
        offsets[store.buffer].append(store.offset)
        accesses = [
            self.access(buffer, used, buffer in read, buffer is store.buffer, loops)
            for buffer, used in offsets.items()
        ]
        for access in accesses:
            for loop, elements in zip(loops, access.elements, strict=True):
                loop.touched[access.buffer].append(elements)
                loop.touched_bytes += elements * access.buffer.dtype.bytes
        elements = _value(store.buffer.elements, self.sizes)
        depth = self.allocations.get(store.buffer, 0)
        return StoreNest(store, loops, accesses, depth, elements, share)

    def access(
        self, buffer: Buffer, offsets: list[Dim], reads: bool, writes: bool, loops: list[LoopInfo]
    ) -> Access:
        """Accesses with equal strides, as in a stencil, count as one with an extra short loop."""
        size = max(_value(buffer.elements, self.sizes), 1)
        starts: dict[tuple[float, ...], set[int]] = defaultdict(set)
        for offset in offsets:
            starts[self.strides(offset, loops)].add(_value(offset, self.sizes))
        elements, run = [0.0] * len(loops), 1.0
        for strides, taps in starts.items():
            count = float(len(taps))
            moves = [((max(taps) - min(taps)) / (count - 1), len(taps))] if count > 1 else []
            for depth, (stride, loop) in enumerate(zip(strides, loops, strict=True)):
                if stride:
                    moves.append((stride, loop.extent))
                    count, run = _footprint(moves)
                elements[depth] = min(elements[depth] + count, size)
        steps = [min(filter(None, each), default=0) for each in zip(*starts, strict=True)]
        return Access(buffer, reads, writes, steps, elements, min(run, size))

    def strides(self, offset: Dim, loops: list[LoopInfo]) -> tuple[float, ...]:
        """The mean stride, where a division makes it uneven. A gather counts as sequential."""
        plain: dict[Atom, float] = {}
        uneven: dict[Atom, list[tuple[tuple[Atom, ...], int]]] = defaultdict(list)
        for monomial, coefficient in dims.terms(offset).items():
            if len(monomial) == 1 and isinstance(monomial[0], Variable):
                plain[monomial[0]] = coefficient
            else:
                for atom in frozenset().union(*(factor.atoms for factor in monomial)):
                    uneven[atom].append((monomial, coefficient))
        for loop in loops:
            if (variable := loop.variable) in uneven and loop.extent > 1:
                part, last = dims.from_terms(dict(uneven[variable])), loop.extent - 1
                lookups = (x for x in dims.atoms(part) if isinstance(x, te.Lookup))
                moved: dict[Atom, int] = {x: last for x in lookups if variable in x.atoms}
                end = _value(part, {**self.sizes, **moved, variable: last})
                plain[variable] = plain.get(variable, 0) + (end - _value(part, self.sizes)) / last
        return tuple([abs(plain.get(loop.variable, 0)) for loop in loops])


def _footprint(moves: list[tuple[float, int]]) -> tuple[float, float]:
    """The elements that loops of these strides and extents touch, and how many are adjacent.

    Offsets are flat, so axes are recovered: a stride that leaves no gap lengthens the last axis.
    """
    lengths, unit = [1.0], 1.0
    for stride, extent in sorted(moves):
        if stride <= unit * lengths[-1]:
            lengths[-1] += stride / unit * (extent - 1)
        else:
            lengths.append(extent)
            unit = stride
    return math.prod(lengths), lengths[0]
