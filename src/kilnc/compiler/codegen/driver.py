"""The driver: the generated function that runs a whole model in one native call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack

from kilnc.base import dims
from kilnc.base.dims import Condition, Dim, Symbol
from kilnc.base.target import Target
from kilnc.compiler.codegen.builder import Builder, Module, Value
from kilnc.compiler.codegen.indices import IndexEmitter
from kilnc.compiler.codegen.kernel import runtime_function
from kilnc.compiler.codegen.machine import new_module
from kilnc.ir import program
from kilnc.runtime import abi

_MAX_READ_SIZE = 1 << 31  # So that checks, which multiply two sizes, stay exact.
_Steps = Sequence[program.Instruction]


def emit_driver(steps: _Steps, sizes: Sequence[Symbol], target: Target) -> Module:
    """`sizes` lists the dynamic dimensions in the order of `abi.Call.SIZES`."""
    module = new_module(target)
    with module.function("run_steps", "i32", ["ptr"]) as builder:
        _DriverEmitter(builder, steps, sizes).run()
    with module.function(abi.ENTRY_SYMBOL, "i32", ["ptr"], linkage="") as builder:
        builder.store(0, builder.parameters[0].word(abi.Call.FAULT))
        builder.call(runtime_function(builder, abi.Runtime.ENTER), "void", builder.parameters)
        status = builder.call("@run_steps", "i32", builder.parameters)
        builder.call(runtime_function(builder, abi.Runtime.LEAVE), "void", builder.parameters)
        builder.ret(status)
    with module.function("record_time", "void", ["ptr", "ptr", "i64"]) as builder:
        _record_time(builder)
    with module.function("is_cancelled", "i1", ["ptr"]) as builder:
        polls = ~builder.load(builder.parameters[0].word(abi.Call.POLL)).equals(0)
        builder.return_if(~polls, polls)
        ask = runtime_function(builder, abi.Runtime.IS_CANCELLED)
        builder.ret(builder.call(ask, "i64", builder.parameters) > 0)
    return module


def _record_time(builder: Builder) -> None:
    """When profiling, add to a step's duration. `run` turns the durations into end times."""
    call, last_time, step = builder.parameters
    with builder.when(~(clocks := builder.load(call.word(abi.Call.CLOCKS), "ptr")).equals(0)):
        now = builder.call(runtime_function(builder, abi.Runtime.NOW), "i64", [])
        spent = builder.load(clocks.word(step)) + now - builder.load(last_time)
        builder.store(spent, clocks.word(step))
        builder.store(now, last_time)


class _SizeEmitter(IndexEmitter):
    """The driver is straight code, so a value serves until a branch ends or a size changes."""

    def __init__(self, builder: Builder) -> None:
        super().__init__(builder, saturate=True)
        self.evaluated: dict[Hashable, Value] = {}

    def hoisted(self, key: Hashable, dim: Dim, compute: Callable[[], Value]) -> Value:
        if key not in self.evaluated:
            self.evaluated[key] = compute()
        return self.evaluated[key]


class _DriverEmitter:
    def __init__(self, builder: Builder, steps: _Steps, sizes: Sequence[Symbol]) -> None:
        self.builder, self.steps = builder, steps
        (self.call,) = builder.parameters
        self.indices = _SizeEmitter(builder)
        self.slots = {size: self.field(abi.Call.SIZES).word(at) for at, size in enumerate(sizes)}
        launches = (step for step in steps if isinstance(step, program.Launch))
        words = max((len(launch.buffers) + len(launch.sizes) for launch in launches), default=1)
        self.arguments = builder.alloca("i64", count=words)
        self.argument_words = [self.arguments.word(number) for number in range(words)]
        spaces = abi.Call.WEIGHTS, abi.Call.TENSORS, abi.Call.BLOCKS
        self.weights, self.tensors, self.blocks = map(self.field, spaces)
        assignments = (step.values for step in steps if isinstance(step, program.Assign))
        self.mutable = {size for values in assignments for size, _ in values}
        self.constructs: list[ExitStack] = []  # The open branches and loops.
        self.last_time = builder.alloca("i64")  # When the previous step ended.

    def field(self, word: abi.Call) -> Value:
        return self.builder.load(self.call.word(word), "ptr")

    def stop_if_cancelled(self) -> None:
        cancelled = self.builder.call("@is_cancelled", "i1", [self.call])
        self.builder.return_if(cancelled, self.builder.i32(abi.CANCELLED))

    def run(self) -> None:
        builder = self.builder
        (threads,) = dims.symbols([program.THREADS])
        self.indices.bind(threads, builder.load(self.call.word(abi.Call.THREADS)))
        for size, slot in self.slots.items():
            self.indices.bind(size, builder.load(slot))
        builder.store(0, self.last_time)
        self.record_time(0)
        for number, instruction in enumerate(self.steps, 1):
            if (failed := self.execute(instruction, number)) is not None:
                builder.return_if(failed, builder.i32(number))
            self.record_time(number)
        with (
            builder.when(~(clocks := self.field(abi.Call.CLOCKS)).equals(0)),
            builder.loop(0, len(self.steps)) as at,
        ):
            ended = builder.load(clocks.word(at)) + builder.load(clocks.word(at + 1))
            builder.store(ended, clocks.word(at + 1))
        builder.ret(builder.i32(0))

    def record_time(self, number: int) -> None:
        self.builder.call("@record_time", "void", [self.call, self.last_time, number])

    def size(self, dim: Dim) -> Value:
        self.reload([dim])
        return self.indices(dim)

    def holds(self, condition: Condition) -> Value:
        self.reload(condition.margins)
        return self.indices.condition(condition)

    def reload(self, used: Sequence[Dim]) -> None:
        for size in dims.symbols(used) if self.mutable else ():
            if size in self.mutable:
                self.indices.bind(size, self.builder.load(self.slots[size]))

    def block(self, number: int) -> Value:
        """A pointer to the block's address, which its capacity follows."""
        return self.blocks.word(2 * number)

    def reserve(self, block: Value, size: Value) -> Value:
        return self.builder.call(
            runtime_function(self.builder, abi.Runtime.RESERVE), "ptr", [block, size]
        )

    def demand(self, size: Value) -> Value:
        word = self.call.word(abi.Call.DEMAND)
        self.builder.store(self.builder.load(word).intrinsic("smax", size), word)
        return size

    def swap(self, first: int, second: int) -> None:
        for word in range(2):
            left, right = (self.block(number).word(word) for number in (first, second))
            held = self.builder.load(left)
            self.builder.store(self.builder.load(right), left)
            self.builder.store(held, right)

    def grow(self, growth: program.Reserve, step: int) -> None:
        """The capacity doubles, so that appending in a loop takes linear time."""
        builder, block = self.builder, self.block(growth.block)
        size, kept = self.demand(self.size(growth.bytes)), self.size(growth.kept)
        with builder.when(size >= builder.load(block.word(1))):
            larger = self.reserve(self.block(growth.spare), size.intrinsic("sadd.sat", size))
            builder.return_if(larger.equals(0), builder.i32(step))
            copy = [larger, builder.load(block, "ptr"), kept, builder.constant(0, "i1")]
            builder.call("@llvm.memcpy.p0.p0.i64", "void", copy)
            self.swap(growth.block, growth.spare)

    def address(self, address: program.Address) -> Value:
        base = self.weights
        if address.space == "tensor":
            base = self.builder.load(self.tensors.word(address.number), "ptr")
        elif address.space == "block":
            base = self.builder.load(self.block(address.number), "ptr")
        return self.builder.gep(base, "i8", self.size(address.offset))

    def execute(self, instruction: program.Instruction, step: int) -> Value | None:
        """Emit one step. If the step can fail, returns the flag that says it has."""
        builder = self.builder
        match instruction:
            case program.Check(condition):
                return ~self.holds(condition)
            case program.Reserve(number, size, 0):
                return self.reserve(self.block(number), self.demand(self.size(size))).equals(0)
            case program.Reserve():
                self.grow(instruction, step)
            case program.ReadSize(size, source):
                value = builder.load(self.address(source))
                builder.store(value, self.slots[size])
                self.indices.bind(size, value)
                return builder.compare("uge", value, _MAX_READ_SIZE)
            case program.Assign(values):
                for size, value in [(size, self.size(value)) for size, value in values]:
                    builder.store(value, self.slots[size])
                self.indices.evaluated.clear()
            case program.Swap(first, second):
                self.swap(first, second)
            case program.If(condition):
                self.constructs.append(branch := ExitStack())
                branch.enter_context(builder.when(self.holds(condition)))
            case program.While(condition):
                self.constructs.append(loop := ExitStack())
                self.indices.evaluated.clear()
                loop.enter_context(builder.forever())(~self.holds(condition))
                self.stop_if_cancelled()
            case program.End():
                self.constructs.pop().close()
                self.indices.evaluated.clear()  # The code that computed these may not have run.
            case program.Launch(symbol, buffers, sizes, scratch, can_fault):
                self.stop_if_cancelled()
                words = [*map(self.address, buffers), *map(self.size, sizes)]
                for word, slot in zip(words, self.argument_words, strict=False):
                    builder.store(word, slot)
                if scratch is not None:
                    builder.store(self.address(scratch), self.call.word(abi.Call.SCRATCH))
                builder.call(f"@{symbol}", "void", [self.call, self.arguments])
                return builder.load(self.call.word(abi.Call.FAULT)) > 0 if can_fault else None
        return None
