"""A CPU kernel as an LLVM module: its entry, and a task function for each parallel loop."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from kilnc import te
from kilnc.base import dims
from kilnc.base.dims import Dim
from kilnc.base.target import Target
from kilnc.compiler import costs
from kilnc.compiler.codegen.amx import AmxEmitter
from kilnc.compiler.codegen.architectures import floating_point_mode
from kilnc.compiler.codegen.builder import Builder, Module, Value
from kilnc.compiler.codegen.conversions import register_type
from kilnc.compiler.codegen.machine import new_module
from kilnc.compiler.codegen.statements import StatementEmitter
from kilnc.ir.loops import Function, ir
from kilnc.ir.loops.ir import Block, Buffer, Scope
from kilnc.runtime import abi
from kilnc.runtime.artifacts.manifest import GridEntry

_Offsets = dict[Buffer, Dim]  # Of scratch buffers, in bytes.


@dataclass(frozen=True)
class KernelResources:
    """What a kernel needs from its caller."""

    shared_bytes: Dim  # Of scratch memory that all threads see.
    thread_bytes: Dim  # Of scratch memory for each thread.
    can_fault: bool  # It checks indices read from data.
    grids: Sequence[GridEntry] = ()  # On a GPU, its launches.

    def scratch_bytes(self, threads: Dim) -> Dim:
        return self.shared_bytes + threads * self.thread_bytes


def emit_kernel(function: Function, symbol: str, target: Target) -> tuple[Module, KernelResources]:
    offsets: _Offsets = {}
    resources = KernelResources(
        place_buffers(function.body, Scope.SHARED, 0, offsets),
        place_buffers(function.body, Scope.THREAD, 0, offsets),
        checks_indices(function),
    )
    module = new_module(target)
    with module.function(symbol, "void", ["ptr", "ptr"], linkage="") as builder:
        emitter = _CpuEmitter(builder, function, offsets, resources)
        # A worker that is started here would inherit the mode, so tasks set their own.
        has_tasks = any(isinstance(one, ir.Parallel) for one in ir.walk(function.body))
        with nullcontext() if has_tasks else floating_point_mode(builder):
            emitter.block(function.body)
        emitter.finish()
    return module, resources


def runtime_function(builder: Builder, function: abi.Runtime) -> Value:
    """In a function whose first parameter is the call."""
    table = builder.load(builder.parameters[0].word(abi.Call.RUNTIME), "ptr")
    return builder.load(table.word(function), "ptr")


def checks_indices(function: Function) -> bool:
    stores = ir.stores(function.body)
    values = (value for store in stores for value in (store.value, te.index_value(store.offset)))
    return any(map(te.checks_indices, values))


def place_buffers(block: Block, scope: Scope, start: Dim, offsets: _Offsets) -> Dim:
    """Fill in `offsets`, stacking a scope's buffers as their allocations nest. Returns the top."""
    top = start
    for statement in block:
        inner = start
        if isinstance(statement, ir.Allocate) and statement.buffer.scope is scope:
            buffer = statement.buffer
            offsets[buffer] = start
            inner = start + dims.round_up(buffer.elements * buffer.dtype.bytes, abi.ALIGNMENT)
        if isinstance(statement, ir.If) and not any(map(dims.varies, statement.condition.margins)):
            # Of a schedule's variants, only the one that runs needs its memory.
            taken = statement.condition.flag
            for body, flag in (statement.body, taken), (statement.otherwise, 1 - taken):
                needed = place_buffers(body, scope, start, offsets)
                is_small = isinstance(needed - start, int)
                top = dims.maximum(top, needed if is_small else start + flag * (needed - start))
        else:
            top = dims.maximum(top, place_buffers(ir.children(statement), scope, inner, offsets))
    return top


class _CpuEmitter(StatementEmitter):
    """Emits a kernel's entry function or one of its task functions. `abi` has their signatures."""

    def __init__(
        self, builder: Builder, kernel: Function, scratch: _Offsets, needs: KernelResources
    ) -> None:
        call, self.arguments, *self.task_parameters = builder.parameters
        super().__init__(builder, call, scratch)
        self.kernel, self.needs = kernel, needs
        self.amx: AmxEmitter | None = None
        for number, buffer in enumerate(kernel.arguments):
            self.memory.pointers[buffer] = builder.load(self.arguments.word(number), "ptr")
        for number, size in enumerate(kernel.sizes, len(kernel.arguments)):
            self.indices.bind(size, builder.load(self.arguments.word(number)))
        shared = builder.load(call.word(abi.Call.SCRATCH), "ptr")
        own = self.indices(needs.shared_bytes)
        if self.task_parameters:
            own = own + self.task_parameters[2] * self.indices(needs.thread_bytes)
        self.bases = {Scope.SHARED: shared, Scope.THREAD: builder.gep(shared, "i8", own)}

    def finish(self) -> None:
        """Emit what must precede any other kernel's or task's code on this thread."""
        if self.amx:
            self.amx.release()
        if self.memory.has_streamed:  # Non-temporal stores are weakly ordered.
            self.builder.emit("fence seq_cst")

    def statement(self, statement: ir.Statement) -> None:
        builder = self.builder
        match statement:
            case ir.Prefetch(buffer, byte):
                address = self.memory.addresses(self.memory.pointers[buffer], byte, 1)
                read, into_level2, data = map(builder.i32, (0, 2, 1))
                builder.call("@llvm.prefetch.p0", "void", [address, read, into_level2, data])
            case ir.Transpose(buffer, lanes):
                self.transpose(buffer, lanes)
            case ir.AmxAccumulate(body=body):
                self.amx = self.amx or AmxEmitter(builder, self.memory)
                self.amx.accumulate(statement, lambda: self.block(body))
            case ir.AmxProduct():
                assert self.amx is not None
                self.amx.product(statement)
            case ir.Parallel():
                self.finish()
                self.parallel(statement)
            case _:
                super().statement(statement)

    def transpose(self, buffer: Buffer, lanes: int) -> None:
        """Each round swaps one bit of the row number with the same bit of the lane number."""
        slots = [self.memory.register(buffer, row * lanes, lanes) for row in range(lanes)]
        rows = [self.builder.read_slot(slot, register_type(buffer.dtype), lanes) for slot in slots]
        for bit in (1 << shift for shift in range(lanes.bit_length() - 1)):
            rows = [
                self.builder.shuffle(
                    rows[row & ~bit],
                    rows[row | bit],
                    [(lane & ~bit | row & bit) + lanes * bool(lane & bit) for lane in range(lanes)],
                )
                for row in range(lanes)
            ]
        for row, slot in zip(rows, slots, strict=True):
            self.builder.write_slot(row, slot)

    def parallel(self, statement: ir.Parallel) -> None:
        """Outline the body as a task function, and hand that to the thread pool."""
        builder, module = self.builder, self.builder.module
        name = f"task{len(module.defined)}"
        with module.function(name, "void", ["ptr", "ptr", "i64", "i64", "i64"]) as task:
            emitter = _CpuEmitter(task, self.kernel, self.scratch, self.needs)
            for buffer in self.memory.pointers:
                if buffer.scope is Scope.SHARED:
                    emitter.allocate(buffer)
            with floating_point_mode(task):
                emitter.tasks(statement)
            emitter.finish()
        count = self.indices(dims.product(variable.extent for variable in statement.variables))
        most = dims.maximum(statement.divisible.extent, 1) if statement.divisible else 1
        launch = [builder.symbol(name), self.arguments, count, self.useful_threads(statement)]
        function = runtime_function(builder, abi.Runtime.LAUNCH)
        builder.call(function, "void", [self.call, *launch, self.indices(most)])

    def useful_threads(self, statement: ir.Parallel) -> Value:
        """With static sizes, a schedule has a parallel loop only where two threads pay."""
        if statement.work is None:
            return self.builder.constant(abi.MAX_THREADS)
        least = 2 * costs.THREAD_WORK * isinstance(statement.work, int)
        return self.indices(dims.maximum(statement.work, least) // costs.THREAD_WORK)

    def tasks(self, statement: ir.Parallel) -> None:
        """The variables count like an odometer, so that only the first task needs divisions."""
        builder, (first, end, _) = self.builder, self.task_parameters
        if statement.parts:  # Then those two count parts.
            total = builder.load(self.call.word(abi.Call.PARTS))
            first, end = first // total, (end + total - 1) // total
        outermost, *inner = statement.variables
        number, slots = first, {}
        for variable in reversed(inner):
            quotient = number // (extent := self.indices(dims.maximum(variable.extent, 1)))
            slots[variable], number = builder.local(number - quotient * extent), quotient
        slots[outermost] = builder.local(number)
        with self.indices.scope(), builder.loop(first, end) as task:
            values = {variable: builder.load(slot) for variable, slot in slots.items()}
            carry = builder.constant(1)
            for variable, value in values.items():
                self.indices.bind(variable, value)
                wraps = (following := value + carry).equals(self.indices(variable.extent))
                builder.store(builder.select(wraps, 0, following), slots[variable])
                carry = wraps.to("zext", "i64")
            if statement.parts:
                low, high = (bound - task * total for bound in self.task_parameters[:2])
                own = low.intrinsic("smax", 0), high.intrinsic("smin", total), total
                for variable, value in zip(statement.parts, own, strict=True):
                    self.indices.bind(variable, value)
            self.block(statement.body)
