"""Loop IR statements and their expressions as LLVM instructions: what CPUs and GPUs share."""

from __future__ import annotations

from kilnc import te
from kilnc.base import dims
from kilnc.base.callbacks import weakly
from kilnc.base.dims import Dim
from kilnc.compiler.codegen import arm, conversions, x86
from kilnc.compiler.codegen.arithmetic import operate
from kilnc.compiler.codegen.builder import Builder, Value
from kilnc.compiler.codegen.conversions import memory_type, register_type
from kilnc.compiler.codegen.indices import IndexEmitter
from kilnc.compiler.codegen.memory import Lanes, MemoryEmitter
from kilnc.ir.loops import ir
from kilnc.ir.loops.ir import Block, Buffer, Kind, Scope
from kilnc.runtime import abi

_DOTS = x86.DOTS | arm.DOTS


class StatementEmitter:
    """Emits one function. A scratch buffer lies `scratch[buffer]` bytes past its scope's base."""

    def __init__(self, builder: Builder, call: Value, scratch: dict[Buffer, Dim]) -> None:
        self.builder = builder
        self.call = call
        self.scratch = scratch
        self.bases: dict[Scope, Value] = {}
        self.indices = IndexEmitter(builder, weakly(self.lookup))
        self.memory = MemoryEmitter(builder, self.indices)
        self.lanes = Lanes()
        self.computed: dict[te.Expr | te.Lookup, Value] = {}  # The current store's subexpressions.

    def block(self, block: Block) -> None:
        for statement in block:
            self.statement(statement)

    def statement(self, statement: ir.Statement) -> None:
        builder = self.builder
        match statement:
            case ir.For(kind=Kind.VECTOR):
                self.vector_loop(statement)
            case ir.For(variable, extent, _, body):
                with self.memory.addresses.loop(variable, self.indices(extent)):
                    self.block(body)
            case ir.If(condition, body, otherwise):
                holds = self.indices.condition(condition)
                builder.branch(holds, lambda: self.block(body), lambda: self.block(otherwise))
            case ir.When(test, body):
                self.computed = {}
                with builder.when(self.value(test)):
                    self.block(body)
            case ir.While(test, body):
                self.computed = {}
                with self.indices.scope(), builder.forever() as break_if:
                    break_if(~self.value(test))
                    self.block(body)
            case ir.Allocate(buffer, body):
                self.allocate(buffer)
                self.block(body)
            case ir.Store():
                self.computed = {}
                self.store(statement)

    def allocate(self, buffer: Buffer) -> None:
        if buffer.scope is Scope.STACK:
            assert isinstance(buffer.elements, int)
            element = memory_type(buffer.dtype)
            pointer = self.builder.alloca(element, count=buffer.elements, align=abi.ALIGNMENT)
            self.memory.pointers[buffer] = pointer
        elif buffer.scope is Scope.REGISTER:  # Each version of a tile gets fresh stack slots.
            registers = self.memory.registers.items()
            self.memory.registers = {key: at for key, at in registers if key[0] is not buffer}
        else:
            base, offset = self.bases[buffer.scope], self.scratch[buffer]
            self.memory.pointers[buffer] = self.indices.hoisted(
                buffer, offset, lambda: self.builder.gep(base, "i8", self.indices(offset))
            )

    def vector_loop(self, loop: ir.For) -> None:
        builder, count = self.builder, loop.variable.extent
        assert isinstance(count, int) and count > 1
        mask = known = None
        if isinstance(loop.extent, int) and loop.extent < count:
            known = loop.extent
            mask = builder.constant_vector([int(lane < loop.extent) for lane in range(count)], "i1")
        elif loop.extent != count:
            active = self.indices(dims.maximum(loop.extent, 0)).to("trunc", "i32")
            mask = builder.constant_vector(range(count), "i32") < active
        self.indices.bind_lanes(loop.variable, count)
        self.lanes = Lanes(loop.variable, count, mask, known)
        self.block(loop.body)
        self.lanes = Lanes()

    def store(self, store: ir.Store) -> None:
        element, lanes = te.Load(store.buffer, (store.offset,), store.value.dtype), self.lanes
        if isinstance(store.value, te.Intrinsic) and store.value.name == "interleave":
            parts = list(map(self.value, store.value.operands))
            self.memory.store_interleaved(element, parts, lanes, store.streams)
            return
        value = self.value(store.value)
        if store.combine is None:
            self.memory.store(element, value, lanes, store.streams)
            return
        if lanes.variable is not None and lanes.variable not in dims.atoms(store.offset):
            value, lanes = self.reduce_lanes(store.combine, value), Lanes()
        old = self.memory.load(element, lanes)
        new = self.combine(store.combine, old, value, store.strict)
        if lanes.mask is not None and store.partial:
            new = self.builder.select(lanes.mask, new, old)
        self.memory.store(element, new, lanes)

    def combine(self, combiner: te.Combiner, left: Value, right: Value, strict: bool) -> Value:
        self.computed = {combiner.left: left, combiner.right: right}
        return self.value(te.strict(combiner.body) if strict else combiner.body)

    def reduce_lanes(self, combiner: te.Combiner, value: Value) -> Value:
        builder = self.builder
        value = builder.splat(value, self.lanes.width)
        if self.lanes.mask is not None:
            value = builder.select(self.lanes.mask, value, combiner.identity.value)
        while value.lanes > 1:
            half = value.lanes // 2
            low, high = (
                builder.shuffle(value, value, range(start, start + half))
                if half > 1
                else builder.extract(value, start)
                for start in (0, half)
            )
            value = builder.splat(self.combine(combiner, low, high, False), half)
        return value

    def value(self, node: te.Expr) -> Value:
        """The value of `node` in each lane, or a scalar if it is uniform."""
        if node not in self.computed:
            self.computed[node] = self.evaluate(node)
        return self.computed[node]

    def evaluate(self, node: te.Expr) -> Value:
        match node:
            case te.Const(number, dtype):
                return self.builder.constant(number, register_type(dtype))
            case te.IndexValue(index):
                return self.indices(index)
            case te.Load():
                return self.memory.load(node, self.lanes)
            case te.Intrinsic("word", parts):
                return conversions.word([self.value(part) for part in parts], parts[0].dtype)
            case te.Intrinsic("reinterpret", (operand,), dtype):
                bits = conversions.to_memory(self.value(operand), operand.dtype)
                return conversions.from_memory(bits.to("bitcast", memory_type(dtype)), dtype)
            case te.Intrinsic(name, operands):
                return _DOTS[name](*map(self.value, operands))
            case te.Apply("cast", (operand,), dtype):
                return conversions.cast(self.value(operand), operand.dtype, dtype)
            case te.Apply("less" | "less_equal", (te.IndexValue(left), te.IndexValue(right))):
                return self.indices.condition(
                    dims.at_least(right, left + (node.operation == "less"))
                )
            case te.Apply(operation, operands, _, strict):
                values = list(map(self.value, operands))
                return operate(operation, values, operands[-1].dtype, strict)
        assert isinstance(node, te.Guard), f"{node} should have been lowered"
        return self.guard(node)

    def guard(self, node: te.Guard) -> Value:
        """A side that loads runs under the mask of its lanes, and is skipped if none is active."""
        builder, lanes, computed = self.builder, self.lanes, self.computed
        holds = self.indices.condition(node.condition)
        element = register_type(node.dtype)
        count = lanes.width if lanes.variable in node.atoms else 1
        if holds.lanes == 1 and node.loads:
            result = builder.alloca(element, count)

            def evaluate(side: te.Expr) -> None:
                self.computed = dict(computed)
                builder.store(builder.splat(self.value(side), count), result)

            builder.branch(holds, lambda: evaluate(node.then), lambda: evaluate(node.otherwise))
            self.computed = computed
            return builder.load(result, element, count)
        sides = []
        for side, taken in ((node.then, holds), (node.otherwise, ~holds)):
            if not side.loads:
                sides.append(self.value(side))
                continue
            taken = taken if lanes.mask is None else taken & lanes.mask
            self.lanes = lanes._replace(mask=taken, is_guarded=True)
            result = builder.local(builder.constant(0, element, count))
            with builder.when(builder.any(taken)):
                self.computed = dict(computed)
                builder.store(builder.splat(self.value(side), count), result)
            self.lanes, self.computed = lanes, computed
            sides.append(builder.load(result, element, count))
        return builder.select(holds, *sides)

    def lookup(self, atom: te.Lookup) -> Value:
        """Check an index from data. A bad index is reported to the driver, and replaced by zero."""
        if atom in self.computed:
            return self.computed[atom]
        builder, extent = self.builder, self.indices(atom.extent)
        given = self.value(atom.value)
        if (limit := te.clip_limit(atom)) is not None:
            # It is valid if its limit is, which is the same in every lane and step.
            index, given = given, self.value(limit)
            bad = builder.compare("uge", given, extent)
        else:
            index = builder.select(given < 0, given + extent, given) if atom.wraps else given
            bad = builder.compare("uge", index, extent)
        faulty = bad & self.lanes.mask if bad.lanes > 1 and self.lanes.mask is not None else bad
        with builder.when(builder.any(faulty)):
            culprit = builder.extract(given, 0)
            for lane in range(1, given.lanes):
                is_faulty = builder.extract(faulty, lane)
                culprit = builder.select(is_faulty, builder.extract(given, lane), culprit)
            with builder.when(builder.compare_and_swap(self.fault_word(abi.Call.FAULT), 0, 1)):
                builder.store(culprit, self.fault_word(abi.Call.FAULT_INDEX))
                builder.store(extent, self.fault_word(abi.Call.FAULT_EXTENT))
        self.computed[atom] = builder.select(bad, 0, index)
        return self.computed[atom]

    def fault_word(self, word: abi.Call) -> Value:
        return self.call.word(word)
