"""Building the driver's program: kernel launches, with their shape checks and their memory.

The arena comes in *blocks*. A graph's intermediates share one, and a new one begins after each call
that defines a dimension, since later buffers cannot be sized any earlier. A value that comes out of
a region has a block to itself, which the subgraph grows once it knows the size.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

from kilnc.base import dims
from kilnc.base.dims import Dim, Shape, Symbol
from kilnc.compiler import ops
from kilnc.compiler.graph.bufferize.calls import Procedure, RegionCall
from kilnc.compiler.graph.bufferize.listing import format_program
from kilnc.compiler.graph.bufferize.memory_plan import (
    LiveRange,
    least_bytes,
    live_ranges,
    plan_block,
)
from kilnc.compiler.graph.fusion.outlining import KernelCall
from kilnc.compiler.graph.nodes import Graph, Node, Operation
from kilnc.compiler.graph.regions import Branch, Control, Loop
from kilnc.compiler.kernel import Kernel
from kilnc.ir.layout import Layout
from kilnc.ir.program import (
    THREADS,
    Address,
    Assign,
    Check,
    End,
    If,
    Instruction,
    Launch,
    ReadSize,
    Reserve,
    Swap,
    While,
)
from kilnc.runtime.artifacts.manifest import (
    CALL_NUMBER,
    CAPACITY,
    ENTROPY,
    NO_MEMORY,
    CheckStep,
    LaunchStep,
    LookupEntry,
)

_SCRATCH = "scratch"


@dataclass
class Program:
    weights: Mapping[tuple[Node, Layout], int]  # The offset of each constant.
    instructions: list[Instruction] = field(default_factory=list)
    steps: list[CheckStep | LaunchStep] = field(default_factory=list)  # One for each instruction.
    kernels: dict[str, Kernel] = field(default_factory=dict)  # By symbol.
    sizes: list[Symbol] = field(default_factory=list)
    counters: list[Symbol] = field(default_factory=list)  # Those of `sizes` that count iterations.
    blocks: int = 0
    planned_bytes: int = 0  # Of intermediates and scratch, at typical sizes on one thread.
    least_bytes: int = 0  # Their lower bound.
    output_blocks: list[int | None] = field(default_factory=list)
    labels: dict[Node, str | int] = field(default_factory=dict)  # Of buffers, for reports.

    def add(self, instruction: Instruction, message: str = "", values: Shape = ()) -> None:
        """Any instruction but a launch. `message` explains its failure."""
        self.instructions.append(instruction)
        self.steps.append(
            {"kind": "check", "message": message, "values": list(map(dims.encode, values))}
        )

    def assign(self, values: Iterable[tuple[Symbol, Dim]]) -> None:
        if values := tuple(values):
            self.add(Assign(values))

    def new_block(self) -> Address:
        self.blocks += 1
        return Address("block", self.blocks - 1)

    @cached_property
    def spare_block(self) -> int:
        return self.new_block().number

    def reserve(self, start: Address, size: Dim) -> None:
        """Makes room for `size` bytes at `start`, and keeps what lies before."""
        size, spare = start.offset + size, self.spare_block if start.offset != 0 else 0
        one_thread = dims.substitute(size, {dims.symbols([THREADS])[0]: 1})
        self.add(Reserve(start.number, size, start.offset, spare), NO_MEMORY, (one_thread,))

    def __str__(self) -> str:
        return format_program(self.instructions, list(self.kernels))


def build_program(
    main: Procedure, weights: Mapping[tuple[Node, Layout], int], caches: Sequence[Node] = ()
) -> Program:
    """`caches` are the inputs that have become such. Their dimensions are still given."""
    graph, program = main.graph, Program(weights)
    program.sizes = dims.symbols(
        extent for node in (*graph.inputs, *caches) for extent in node.shape
    )
    used = dims.symbols(size for call in main.kernel_calls() for size in call.sizes)
    program.sizes += [size for size in used if size.name in (CALL_NUMBER, ENTROPY, CAPACITY)]
    program.labels = {node: name for name, node in graph.outputs.items()}
    program.labels |= {node: node.name for node in graph.inputs}
    known = set(program.sizes)
    # The caller allocates the outputs whose shapes it can know.
    addresses = [
        Address("tensor", number) if known >= {*dims.symbols(node.shape)} else program.new_block()
        for number, node in enumerate((*graph.inputs, *graph.outputs.values()))
    ]
    outputs = addresses[len(graph.inputs) :]
    program.output_blocks = [x.number if x.space == "block" else None for x in outputs]
    sources = [frozenset([node.name]) for node in graph.inputs]
    _ProcedureBuilder(program, main, addresses, sources, known).run()
    return program


class _ProcedureBuilder:
    """Appends one graph's instructions to the program."""

    def __init__(
        self,
        program: Program,
        procedure: Procedure,
        addresses: Sequence[Address],  # Of the inputs, and then of the outputs.
        sources: Sequence[frozenset[str]],  # For each input: the model's inputs that it depends on.
        known: set[Symbol],
        times: Dim = 1,  # How often a call of the model runs it, for profiles.
    ) -> None:
        graph = self.graph = procedure.graph
        self.program, self.procedure, self.layouts = program, procedure, procedure.layouts
        self.known, self.times, self.unchecked = set(known), times, list(graph.requirements)
        self.sources = _input_names(graph, dict(zip(graph.inputs, sources, strict=True)))
        placed = [*graph.inputs, *graph.outputs.values()]
        self.addresses: dict[Hashable, Address] = dict(zip(placed, addresses, strict=True))
        # These have blocks to themselves, which are reserved as soon as their shapes are known.
        self.unreserved = [x for x in graph.outputs.values() if self.addresses[x].space == "block"]
        self.results: dict[Node, list[Address]] = {}
        self.planned: list[LiveRange] = []
        for node in graph.nodes:
            if isinstance(node, Control):
                self.place_results(node)
            elif isinstance(node, Operation) and node.is_a(ops.cache):
                self.addresses[node] = Address("tensor", len(placed) + node["number"])

    def place_results(self, control: Control) -> None:
        """A result that is an output is written in place. A state ends where it began."""
        nodes = {node["index"]: node for node in self.graph.consumers[control]}
        self.results[control] = []
        for index in range(len(control.region.graphs[0].outputs)):
            address = self.addresses.get(nodes.get(index)) or self.program.new_block()
            self.results[control].append(address)
            if index in nodes:
                self.addresses[nodes[index]] = address
            if index < control.region.states:
                self.addresses[control.inputs[index]] = address
                self.unreserved.append(control.inputs[index])

    def run(self) -> None:
        calls, defines = self.procedure.calls, {x: y for y, x in self.graph.defined_sizes.items()}
        ends = [at + 1 for at, call in enumerate(calls) if call.result in defines]
        ranges = live_ranges(self.procedure, self.addresses)
        for start, end in zip([0, *ends], [*ends, len(calls) + 1], strict=True):
            self.check_shapes()
            self.begin_block([live for live in ranges if start <= live.first < end], start, end)
            for call in calls[start:end]:
                if isinstance(call, RegionCall):
                    self.region(call)
                    continue
                self.launch(call)
                if call.result in defines:
                    self.read_size(defines[call.result], call.result)
        self.program.least_bytes += least_bytes(self.planned)

    def is_known(self, sizes: Shape) -> bool:
        return self.known.issuperset(dims.symbols(sizes))

    def define(self, sizes: Iterable[Symbol]) -> None:
        self.program.sizes += (sizes := list(sizes))
        self.known.update(sizes)

    def read_size(self, size: Symbol, node: Operation) -> None:
        message = _named(node.origins[:1], "A size comes out as {}: negative, or too large.")
        self.program.add(ReadSize(size, self.addresses[node]), message, (size.dim,))
        self.define([size])

    def check_shapes(self) -> None:
        waiting, self.unchecked, seen = self.unchecked, [], set()
        for origin, needed in waiting:
            if not self.is_known(needed.condition.margins + needed.values):
                self.unchecked.append((origin, needed))
            elif needed.condition not in seen:
                seen.add(needed.condition)
                message = _named((origin,), needed.message)
                self.program.add(Check(needed.condition), message, needed.values)

    def begin_block(self, ranges: list[LiveRange], start: int, end: int) -> None:
        for node in [node for node in self.unreserved if self.is_known(node.shape)]:
            self.unreserved.remove(node)
            self.program.reserve(self.addresses[node], dims.product(node.shape) * node.dtype.bytes)
        launches = (x for x in self.procedure.calls[start:end] if isinstance(x, KernelCall))
        needs = dict.fromkeys(x.bound(x.kernel.resources.scratch_bytes(THREADS)) for x in launches)
        if (scratch := reduce(dims.maximum, [0, *needs])) != 0:
            ranges = [*ranges, LiveRange(_SCRATCH, scratch, start, end)]
        if ranges:
            offsets, size = plan_block(ranges)
            self.planned += ranges
            self.program.planned_bytes += dims.typical(size)
            self.program.reserve(block := self.program.new_block(), size)
            self.addresses |= {key: replace(block, offset=at) for key, at in offsets.items()}

    def region(self, call: RegionCall) -> None:
        if isinstance(region := call.result.region, Branch):
            self.branch(call, region)
        else:
            self.loop(call, region)

    def branch(self, call: RegionCall, branch: Branch) -> None:
        for side, flag in enumerate((branch.flag, 1 - branch.flag)):
            self.program.add(If(dims.at_least(flag, 1)))
            self.subgraph(call, side, self.results[call.result], flag)
            self.program.assign((x.size, x.second if side else x.first) for x in branch.phis)
            self.program.add(End())
        self.define(phi.size for phi in branch.phis)

    def loop(self, call: RegionCall, loop: Loop) -> None:
        program, results = self.program, self.results[call.result]
        following = [program.new_block() for _ in range(loop.states)]
        outputs = list(loop.graphs[0].outputs.values())[loop.states :]
        appended = []
        for start, offset, node in zip(results[loop.states :], loop.offsets, outputs, strict=True):
            appended.append(replace(start, offset=start.offset + offset * node.dtype.bytes))
            if start.space == "block":  # Even with no iterations, the result needs an address.
                program.reserve(start, 0)
        program.assign((phi.size, phi.first) for phi in loop.phis)
        self.define(phi.size for phi in loop.phis)
        program.counters.append(loop.phis[0].size)
        program.add(While(loop.condition))
        self.subgraph(call, 0, following + appended, loop.phis[0].size.dim)
        for state, next_state in zip(results, following, strict=False):
            program.add(Swap(state.number, next_state.number))
        program.assign((phi.size, phi.second) for phi in loop.phis)
        program.add(End())

    def subgraph(self, call: RegionCall, number: int, outputs: list[Address], times: Dim) -> None:
        body, labels = call.bodies[number], self.program.labels
        labels |= dict(zip(body.graph.inputs, map(self.label, call.arguments), strict=True))
        for result in self.graph.consumers[call.result]:
            labels[list(body.graph.outputs.values())[result["index"]]] = self.label(result)
        addresses = [*(self.addresses[node] for node in call.arguments), *outputs]
        sources, times = [self.sources[node] for node in call.arguments], self.times * times
        _ProcedureBuilder(self.program, body, addresses, sources, self.known, times).run()

    def launch(self, call: KernelCall) -> None:
        kernel, needs = call.kernel, call.kernel.resources
        self.program.kernels.setdefault(kernel.symbol, kernel)
        buffers = tuple(
            Address("weights", offset=self.program.weights[node, layout])
            if node.is_constant
            else self.addresses[self.layouts.owner(node)]
            for node, layout in zip(call.arguments, call.layouts, strict=True)
        )
        scratch = self.addresses[_SCRATCH] if needs.scratch_bytes(1) != 0 else None
        launch = Launch(kernel.symbol, buffers, call.sizes, scratch, needs.can_fault)
        self.program.instructions.append(launch)
        self.program.steps.append(
            {
                "kind": "launch",
                "kernel": list(self.program.kernels).index(kernel.symbol),
                "nodes": list(
                    dict.fromkeys(name for node in call.operations for name in node.origins)
                ),
                "shape": list(map(dims.encode, call.result.shape)),
                "operations": dims.encode(
                    2
                    * self.times
                    * dims.total(node.instance.multiply_adds for node in call.operations)
                ),
                "bytes": dims.encode(self.times * _least_bytes(call)),
                "lookups": [entry for node in call.operations for entry in self.lookups(node)],
                "reads": [self.label(node) for node in call.reads if not node.is_constant],
                "writes": self.label(call.result),
            }
        )

    def label(self, node: Node) -> str | int:
        labels = self.program.labels
        return labels.setdefault(self.layouts.owner(node), len(labels))

    def lookups(self, node: Operation) -> list[LookupEntry]:
        given = dict(zip(node.instance.inputs, node.inputs, strict=True))
        entries: list[LookupEntry] = []
        for lookup in node.instance.lookups:
            indices = [
                given[tensor]
                for tensor in given
                if any(load.source is tensor for load in lookup.value.loads)
            ]
            names = sorted({name for source in indices for name in self.sources[source]})
            origin = node.origins[0] if node.origins else node.operator.__name__
            entries.append({"node": origin, "inputs": names, "extent": dims.encode(lookup.extent)})
        return entries


def _least_bytes(call: KernelCall) -> Dim:
    """The memory traffic that the roofline assumes. Of a table, only the gathered rows count."""
    picks = {node.inputs[0]: node.shape for node in call.operations if node.is_a(ops.gather)}
    pairs = zip(call.arguments, call.kernel.definition.arguments, strict=True)
    shapes = ((picks.get(node) or map(call.bound, x.shape), x.dtype) for node, x in pairs)
    return dims.total(dims.product(shape) * dtype.bytes for shape, dtype in shapes)


def _input_names(graph: Graph, given: Mapping[Node, frozenset[str]]) -> dict[Node, frozenset[str]]:
    """For each node, the model's inputs whose values it depends on."""
    names = dict(given)
    for node in graph.nodes:
        names[node] = names.get(node, frozenset()).union(*(names[x] for x in node.inputs))
    return names


def _named(origins: tuple[str, ...], message: str) -> str:
    """Prefixes the node's name, escaped because the message is a format string."""
    prefix = f"Node {origins[0]!r}: " if origins else ""
    return prefix.replace("{", "{{").replace("}", "}}") + message
