"""The statements that one GPU thread runs, where they differ from the shared emitter's."""

from __future__ import annotations

from dataclasses import replace

from kilnc import te
from kilnc.base import dims, dtypes
from kilnc.base.dims import Dim, Variable
from kilnc.base.errors import ScheduleError
from kilnc.base.target import WARP, WORD, DotInstruction
from kilnc.compiler.codegen.builder import Builder, Value, alignment
from kilnc.compiler.codegen.gpu import nvptx
from kilnc.compiler.codegen.indices import IndexEmitter
from kilnc.compiler.codegen.memory import Lanes, MemoryEmitter
from kilnc.compiler.codegen.statements import StatementEmitter
from kilnc.ir.loops import ir
from kilnc.ir.loops.ir import Block, Buffer, Kind, Scope
from kilnc.runtime import abi
from kilnc.runtime.abi import Emulated

_MAX_ACCESS_BYTES = 16  # Buffers are aligned to this.
_MAX_PRIVATE_BYTES = 16 << 10


class _GpuIndexEmitter(IndexEmitter):
    def divide(self, value: Value, divisor: Value, largest: float) -> Value:
        """Divide in 32 bits where possible: 64 bits take several times the instructions."""
        if largest >= 1 << 31:
            return value // divisor
        return (value.to("trunc", "i32") // divisor.to("trunc", "i32")).to("zext", "i64")


class _GpuMemoryEmitter(MemoryEmitter):
    def address(self, buffer: Buffer, offset: Dim) -> Value:
        """A vector is one access only if it is known to be aligned."""
        address, size = super().address(buffer, offset), buffer.dtype.bytes
        widths = (_MAX_ACCESS_BYTES // size >> halved for halved in range(5))
        width = next(width for width in widths if width == 1 or dims.is_multiple(offset, width))
        gpu = self.builder.module.target.gpu
        if buffer.scope is Scope.ARGUMENT and gpu and not gpu.has_aligned_arguments:
            width = 1
        self.builder.alignments[address.name] = size * width
        if nvptx.is_emulated(self.builder) and width > 1 and address.lanes == 1:
            self._fail_if(
                (address.to("ptrtoint", "i64") & size * width - 1) > 0, Emulated.MISALIGNED
            )
        return address

    def load(self, access: te.Load, lanes: Lanes) -> Value:
        if (access, lanes) not in self.builder.loaded:
            self.check_bounds(access, lanes)
        return super().load(access, lanes)

    def store(
        self, access: te.Load, value: Value, lanes: Lanes, streams: ir.Streaming | None = None
    ) -> None:
        self.check_bounds(access, lanes)
        super().store(access, value, lanes, streams)

    def check_bounds(self, access: te.Load, lanes: Lanes, size: int = 0) -> None:
        """Under the emulator, for `size` bytes of shared memory, or else for an element."""
        builder, (buffer, offset) = self.builder, ir.buffer_and_offset(access)
        if buffer.scope is Scope.BLOCK and nvptx.is_emulated(builder):
            last = buffer.elements - (size or access.dtype.bytes) // buffer.dtype.bytes
            is_outside = builder.compare("ugt", self.indices(offset), self.indices(last))
            is_outside = is_outside if lanes.mask is None else is_outside & lanes.mask
            self._fail_if(builder.any(is_outside), Emulated.OUT_OF_BOUNDS)

    def _fail_if(self, condition: Value, status: Emulated) -> None:
        loaded = self.builder.loaded  # The check writes nothing.
        nvptx.intrinsic(
            self.builder, nvptx.FAIL_IF, "void", condition, self.builder.constant(status)
        )
        self.builder.loaded = loaded

    def min_alignment(self, element: str) -> int:
        return alignment(element)


class ThreadEmitter(StatementEmitter):
    memory: _GpuMemoryEmitter

    def __init__(self, builder: Builder, offsets: dict[Buffer, Dim], thread: Variable) -> None:
        super().__init__(builder, builder.parameters[0], offsets)
        self.indices = _GpuIndexEmitter(builder, self.lookup)
        self.memory = _GpuMemoryEmitter(builder, self.indices)
        self.bases = {
            Scope.SHARED: builder.parameters[1],
            Scope.BLOCK: nvptx.shared_memory(builder),
        }
        self.indices.bind(thread, nvptx.intrinsic(builder, nvptx.THREAD, "i32").to("zext", "i64"))
        self.lane = thread.dim % WARP
        self.fragments: dict[ir.MmaOperand, list[Value]] = {}  # Reused by consecutive products.

    def fault_word(self, word: abi.Call) -> Value:
        """A GPU kernel is passed only the fault words of the `Call`."""
        return self.call.word(word - abi.Call.FAULT)

    def block(self, block: Block) -> None:
        super().block(block)
        self.fragments = {}

    def statement(self, statement: ir.Statement) -> None:
        builder = self.builder
        if isinstance(statement, ir.WarpMma):
            self.product(statement)
            return
        self.fragments = {}
        match statement:
            case ir.For(kind=Kind.THREAD, body=body):
                self.block(body)
            case ir.Barrier(pending):
                if pending is not None:
                    nvptx.intrinsic(builder, nvptx.WAIT, "void", pending)
                nvptx.intrinsic(builder, nvptx.BARRIER, "void", 0)
            case ir.AsyncCopies(body):
                self.block(body)
                nvptx.intrinsic(builder, nvptx.COMMIT)
            case ir.AsyncCopy():
                self.copy(statement)
            case ir.WarpReduce(buffer, combiner):
                value = self.memory.load(buffer[0], Lanes())
                for distance in (16, 8, 4, 2, 1):
                    value = self.combine(combiner, value, nvptx.shuffle_xor(value, distance), False)
                self.memory.store(buffer[0], value, Lanes())
            case ir.Prefetch():
                pass
            case _:
                super().statement(statement)

    def allocate(self, buffer: Buffer) -> None:
        if buffer.scope is not Scope.THREAD:
            super().allocate(buffer)
            return
        size = buffer.elements * buffer.dtype.bytes
        if not isinstance(size, int) or size > _MAX_PRIVATE_BYTES:
            raise ScheduleError(
                f"{buffer.name!r} needs {size} bytes in each GPU thread, and the limit is "
                f"{_MAX_PRIVATE_BYTES}. Compute the stage at an inner loop, or at a block's loop."
            )
        super().allocate(private := replace(buffer, scope=Scope.STACK))
        self.memory.pointers[buffer] = self.memory.pointers[private]

    def copy(self, copy: ir.AsyncCopy) -> None:
        builder, size = self.builder, copy.count * copy.source.dtype.bytes
        destination, source = (
            self.memory.address(*ir.buffer_and_offset(x)) for x in (copy.destination, copy.source)
        )
        self.memory.check_bounds(copy.destination, Lanes(), size)
        # An address that is not read should still be valid.
        holds, start = self.indices.condition(copy.when), ir.buffer_and_offset(copy.source)[0]
        source = builder.select(holds, source, self.memory.pointers[start])
        nvptx.copy(destination, source, size, builder.select(holds, builder.i32(size), 0))

    def product(self, product: ir.WarpMma) -> None:
        for operand, halves in zip(product.operands, (2, 1), strict=True):
            if operand not in self.fragments:
                self.fragments[operand] = self.fragment(operand, halves, product.dot)
        firsts = map(ir.buffer_and_offset, product.sums)
        elements = [buffer[first + at] for buffer, first in firsts for at in range(2)]
        sums = [self.memory.load(element, Lanes()) for element in elements]
        words = [word for operand in product.operands for word in self.fragments[operand]]
        for element, value in zip(elements, nvptx.mma(product.dot, words, sums), strict=True):
            self.memory.store(element, value, Lanes())

    def fragment(self, operand: ir.MmaOperand, halves: int, dot: DotInstruction) -> list[Value]:
        """This thread's words of an operand that has `8 * halves` lines of eight words."""
        (buffer, first), count = ir.buffer_and_offset(operand.first), 2 * halves
        across, along = operand.line_stride, operand.term_stride

        def corner(number: Dim) -> Dim:
            return first + number % halves * 8 * across + number // halves * 4 * dot.group * along

        is_aligned = dims.is_multiple(first, 8) and dims.is_multiple(across * along, 8)
        if dot.group == 2 and buffer.scope is Scope.BLOCK and 1 in (across, along) and is_aligned:
            row = corner(self.lane // 8 % count) + self.lane % 8 * across * along
            self.memory.check_bounds(buffer[row], Lanes(), _MAX_ACCESS_BYTES)
            return nvptx.ldmatrix(self.memory.address(buffer, row), count, along != 1)
        own = self.lane // 4 * across + self.lane % 4 * dot.group * along
        return [self.word(buffer, corner(number) + own, along) for number in range(count)]

    def word(self, buffer: Buffer, offset: Dim, step: Dim) -> Value:
        self.computed = {}
        if buffer.dtype.bytes == WORD:
            return nvptx.intrinsic(self.builder, nvptx.TO_TF32, "i32", self.value(buffer[offset]))
        pair = buffer[offset], buffer[offset + step]
        return self.value(te.Intrinsic("word", pair, dtypes.uint32))
