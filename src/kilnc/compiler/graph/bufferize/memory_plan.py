"""Buffer liveness and memory planning: which buffers share which part of the arena.

Buffers whose sizes are multiples of one unit, as all static ones are, are packed by offset: the
largest first, each at the lowest place that is free throughout its live range. Other dynamic sizes
cannot be compared, so such buffers share *slots*, each as large as its largest buffer.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate

from kilnc.base import dims
from kilnc.base.dims import Dim
from kilnc.compiler.graph.bufferize.calls import Procedure
from kilnc.compiler.graph.nodes import Node
from kilnc.runtime import abi


@dataclass(frozen=True)
class LiveRange:
    """A buffer, and the first and last calls that touch it."""

    buffer: Hashable
    bytes: Dim
    first: int
    last: int

    @property
    def calls(self) -> range:
        return range(self.first, self.last + 1)


def live_ranges(procedure: Procedure, placed: Container[Hashable] = ()) -> list[LiveRange]:
    """The live range of each buffer but the `placed` ones, in the order of first use."""
    layouts, spans = procedure.layouts, dict[Node, tuple[int, int]]()
    for number, call in enumerate(procedure.calls):
        for node in map(layouts.owner, call.arguments):
            if not (node.is_constant or node in placed):
                spans[node] = spans.get(node, (number,))[0], number
    return [LiveRange(x, layouts.layout(x).bytes(x.dtype), *span) for x, span in spans.items()]


Plan = tuple[dict[Hashable, Dim], Dim]  # The offset of each buffer, and the bytes of all.


def plan_block(ranges: Sequence[LiveRange]) -> Plan:
    """Whichever plan is smaller at typical sizes."""
    ranges = sorted(ranges, key=lambda live: (-dims.typical(live.bytes), live.first))
    return min(_by_offset(ranges), _in_slots(ranges), key=lambda plan: dims.typical(plan[1]))


def least_bytes(ranges: Sequence[LiveRange]) -> int:
    """The lower bound for any plan, at typical sizes: the most that is live at once."""
    changes = Counter[int]()
    for live in ranges:
        changes[live.first] += (size := dims.typical(live.bytes))
        changes[live.last + 1] -= size
    return max(accumulate(changes[call] for call in sorted(changes)), default=0)


def _by_offset(ranges: Sequence[LiveRange]) -> Plan:
    """Each unit's buffers get a part of the block to themselves."""
    factors: dict[Dim, dict[LiveRange, int]] = defaultdict(dict)
    for live in ranges:
        size = (
            dims.round_up(live.bytes, abi.ALIGNMENT) if isinstance(live.bytes, int) else live.bytes
        )
        factor = math.gcd(*dims.terms(size).values()) or 1
        factors[size // factor][live] = factor
    offsets: dict[Hashable, Dim] = {}
    total: Dim = 0
    for unit, own in factors.items():
        common = math.gcd(*own.values())
        step = dims.round_up(unit * common, abi.ALIGNMENT)
        starts, end = _first_fit({live: factor // common for live, factor in own.items()})
        offsets |= {buffer: total + step * start for buffer, start in starts.items()}
        total += step * end
    return offsets, total


def _first_fit(lengths: dict[LiveRange, int]) -> tuple[dict[Hashable, int], int]:
    taken: dict[int, list[tuple[int, int]]] = defaultdict(list)  # By call.
    starts, top = dict[Hashable, int](), 0
    for live, length in lengths.items():
        start = 0
        for low, high in sorted({span for call in live.calls for span in taken[call]}):
            if low >= start + length:
                break
            start = max(start, high)
        for call in live.calls:
            taken[call].append((start, start + length))
        starts[live.buffer], top = start, max(top, start + length)
    return starts, top


def _in_slots(ranges: Sequence[LiveRange]) -> Plan:
    slots, _ = _first_fit(dict.fromkeys(ranges, 1))
    sizes: dict[int, dict[Dim, None]] = defaultdict(dict)
    for live in ranges:
        sizes[slots[live.buffer]][live.bytes] = None
    largest = (reduce(dims.maximum, sizes[slot]) for slot in sorted(sizes))
    starts: list[Dim] = list(
        accumulate((dims.round_up(x, abi.ALIGNMENT) for x in largest), initial=0)
    )
    return {buffer: starts[slot] for buffer, slot in slots.items()}, starts[-1]
