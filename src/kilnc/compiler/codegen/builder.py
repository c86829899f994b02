"""An IR builder that writes LLVM IR as text, several times faster than `llvmlite.ir`'s objects."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TypeAlias

import numpy as np

from kilnc.base.target import Target

Lines: TypeAlias = "list[str | Lines]"  # A nested list is an insertion point.
Operand: TypeAlias = "Value | int | float"

_FLOAT_NAMES = {"float": "f32", "double": "f64"}


@cache
def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _binary(on_integers: str = "", on_floats: str = "") -> Callable[[Value, Operand], Value]:
    return lambda x, y: x.builder.binary(on_floats if x.is_float else on_integers, x, y)


def _comparison(on_integers: str, on_floats: str) -> Callable[[Value, Operand], Value]:
    return lambda x, y: x.builder.compare(on_floats if x.is_float else on_integers, x, y)


class Value:
    """An SSA value, scalar or vector. Python's operators on it append instructions."""

    __slots__ = ("builder", "element", "lanes", "name", "type")

    def __init__(self, builder: Builder, element: str, lanes: int, name: str) -> None:
        self.builder, self.element, self.lanes, self.name = builder, element, lanes, name
        self.type = vector_type(element, lanes)

    __add__ = _binary("add", "fadd contract")  # `contract` lets LLVM form FMAs.
    __sub__ = _binary("sub", "fsub contract")
    __mul__ = _binary("mul", "fmul contract")
    __truediv__ = _binary(on_floats="fdiv")
    __floordiv__ = _binary("udiv")
    __and__ = _binary("and")
    __or__ = _binary("or")
    __xor__ = _binary("xor")
    __lshift__ = _binary("shl")
    __rshift__ = _binary("lshr")
    __lt__ = _comparison("slt", "olt")
    __gt__ = _comparison("sgt", "ogt")
    __ge__ = _comparison("sge", "oge")
    equals = _comparison("eq", "oeq")

    def __rsub__(self, other: float) -> Value:
        return self.builder.constant(other, self.element, self.lanes) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.builder.binary("fdiv", other, self)

    def __invert__(self) -> Value:
        return self ^ -1

    @property
    def is_float(self) -> bool:
        return self.element in _FLOAT_NAMES

    @property
    def suffix(self) -> str:
        """The type as the name of an intrinsic spells it."""
        element = {**_FLOAT_NAMES, "ptr": "p0"}.get(self.element, self.element)
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def to(self, conversion: str, element: str) -> Value:
        text = f"{conversion} {self} to {vector_type(element, self.lanes)}"
        return self.builder.value(element, self.lanes, text)

    def reinterpreted(self, element: str, lanes: int) -> Value:
        text = f"bitcast {self} to {vector_type(element, lanes)}"
        return self.builder.value(element, lanes, text)

    def resized(self, lanes: int) -> Value:
        """The first `lanes` lanes. A shorter value is repeated to fill them."""
        if self.lanes in (1, lanes):
            return self.builder.splat(self, lanes)
        if lanes == 1:
            return self.builder.extract(self, 0)
        return self.builder.shuffle(self, self, [lane % self.lanes for lane in range(lanes)])

    def intrinsic(self, name: str, *others: Operand) -> Value:
        """An LLVM intrinsic whose operands and result all have this type."""
        operands = self.builder.coerce(self, *others)
        suffix, lanes = operands[0].suffix, operands[0].lanes
        return self.builder.call(f"@llvm.{name}.{suffix}", self.element, operands, lanes)

    def word(self, index: Operand) -> Value:
        """The address of the 64-bit word `index` of the array that this pointer points to."""
        return self.builder.gep(self, "i64", index)


class Module:
    def __init__(self, target: Target, attributes: str) -> None:
        self.target = target
        self.attributes = attributes
        self.declarations: dict[str, str] = {}
        self.definitions: list[str] = []
        self.defined: set[str] = set()
        self.c_strings: dict[bytes, str] = {}

    @contextmanager
    def function(
        self,
        name: str,
        result: str,
        parameters: Sequence[str],
        linkage: str = "internal",
        attributes: str = "",
    ) -> Iterator[Builder]:
        """Define a function. A parameter is a type and its attributes. Empty `linkage` exports."""
        self.defined.add(f"@{name}")
        builder = Builder(self, list(map(parameter_type, parameters)))
        yield builder
        builder.emit("ret void" if result == "void" else "unreachable")
        listed = ", ".join(f"{type_} %p{number}" for number, type_ in enumerate(parameters))
        body = "\n".join(_flattened([builder.entry, builder.lines]))
        head = f"define {linkage} {result} @{name}({listed}) #0 {attributes}".rstrip()
        self.definitions.append(f"{head} {{\n{body}\n}}")

    def __str__(self) -> str:
        external = (text for name, text in self.declarations.items() if name not in self.defined)
        attributes = f"attributes #0 = {{ {self.attributes} }}"
        return "\n\n".join([*self.definitions, "\n".join(external), attributes]) + "\n"


def parameter_type(parameter: str) -> str:
    return parameter if "addrspace" in parameter else parameter.split()[0]


def _flattened(lines: Lines) -> Iterator[str]:
    for line in lines:
        if isinstance(line, str):
            yield line
        else:
            yield from _flattened(line)


class Builder:
    """Appends instructions to the body of one function."""

    def __init__(self, module: Module, parameters: Sequence[str]) -> None:
        self.module = module
        self.parameters = [Value(self, type_, 1, f"%p{at}") for at, type_ in enumerate(parameters)]
        self.entry: Lines = ["entry:"]
        self.lines: Lines = []
        self.alignments: dict[str, int] = {}  # Of pointers that are aligned beyond an element.
        # Local value numbering: what the current basic block has computed, and has loaded.
        # LLVM would find the repeats too, but they would be most of an unrolled kernel's text.
        self.computed: dict[Hashable, Value] = {}
        self.loaded: dict[Hashable, Value] = {}
        self._unread: dict[Value, Lines] = {}  # Each slot's last store, unless a load needs it.
        self._count = 0

    def fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def emit(self, text: str) -> None:
        """An instruction with no result, which may therefore write memory."""
        self.lines.append(f"  {text}")
        self.loaded = {}

    def value(self, element: str, lanes: int, text: str) -> Value:
        self._count += 1
        self.lines.append(f"  %v{self._count} = {text}")
        return Value(self, element, lanes, f"%v{self._count}")

    def insertion_point(self) -> Lines:
        """Mark the current position, so that `inserting_at` can add instructions there later."""
        lines: Lines = []
        self.lines.append(lines)
        return lines

    @contextmanager
    def inserting_at(self, point: Lines) -> Iterator[None]:
        outer = self.lines, self.computed, self.loaded
        self.lines, self.computed, self.loaded = point, {}, {}
        yield
        self.lines, self.computed, self.loaded = outer

    # Values.

    def constant(self, number: float, element: str = "i64", lanes: int = 1) -> Value:
        if element in _FLOAT_NAMES:
            exact = float(np.float32(number)) if element == "float" else number
            text = f"0x{struct.pack('>d', exact).hex()}"
        elif element == "ptr":
            text = "null"
        else:
            half = 1 << (int(element[1:]) - 1)
            text = str((int(number) + half) % (2 * half) - half)
        return Value(self, element, lanes, text if lanes == 1 else f"splat ({element} {text})")

    def i32(self, number: int) -> Value:
        return self.constant(number, "i32")

    def constant_vector(self, numbers: Sequence[int], element: str) -> Value:
        listed = ", ".join(f"{element} {number}" for number in numbers)
        return Value(self, element, len(numbers), f"<{listed}>")

    def symbol(self, name: str) -> Value:
        return Value(self, "ptr", 1, f"@{name}")

    def c_string(self, text: str) -> Value:
        content, known = text.encode(errors="replace") + b"\0", self.module.c_strings
        if content not in known:
            known[content] = f"text.{len(known)}"
            spelled = "".join(f"\\{byte:02x}" for byte in content)
            self.module.definitions.append(
                f'@{known[content]} = private constant [{len(content)} x i8] c"{spelled}"'
            )
        return self.symbol(known[content])

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        if not value.name.startswith("%"):
            return Value(self, value.element, lanes, f"splat ({value})")
        if (key := (value.name, lanes)) not in self.computed:
            first = self.insert(Value(self, value.element, lanes, "poison"), value, 0)
            text = f"shufflevector {first}, {first}, <{lanes} x i32> zeroinitializer"
            self.computed[key] = self.value(value.element, lanes, text)
        return self.computed[key]

    def insert(self, vector: Value, scalar: Value, lane: int) -> Value:
        text = f"insertelement {vector}, {scalar}, i32 {lane}"
        return self.value(vector.element, vector.lanes, text)

    def extract(self, vector: Value, lane: int) -> Value:
        if vector.lanes == 1:
            return vector
        return self.value(vector.element, 1, f"extractelement {vector}, i32 {lane}")

    def shuffle(self, left: Value, right: Value, lanes: Sequence[int]) -> Value:
        text = f"shufflevector {left}, {right}, {self.constant_vector(lanes, 'i32')}"
        return self.value(left.element, len(lanes), text)

    def coerce(self, *operands: Operand, lanes: int = 1) -> list[Value]:
        """The operands in one type: numbers become constants, and scalars fill all lanes."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        lanes = max([lanes, *(value.lanes for value in values)])
        element = values[0].element if values else "i64"
        return [
            self.splat(operand, lanes)
            if isinstance(operand, Value)
            else self.constant(operand, element, lanes)
            for operand in operands
        ]

    def binary(self, instruction: str, left: Operand, right: Operand) -> Value:
        if not (type(left) is type(right) is Value and left.lanes == right.lanes):
            left, right = self.coerce(left, right)
        text = f"{instruction} {left.type} {left.name}, {right.name}"
        return self.value(left.element, left.lanes, text)

    def compare(self, predicate: str, left: Operand, right: Operand) -> Value:
        left, right = self.coerce(left, right)
        instruction = "fcmp" if left.is_float else "icmp"
        return self.value("i1", left.lanes, f"{instruction} {predicate} {left}, {right.name}")

    def select(self, condition: Value, then: Operand, otherwise: Operand) -> Value:
        then, otherwise = self.coerce(then, otherwise, lanes=condition.lanes)
        return self.value(then.element, then.lanes, f"select {condition}, {then}, {otherwise}")

    def any(self, mask: Value) -> Value:
        if mask.lanes == 1:
            return mask
        return self.call(f"@llvm.vector.reduce.or.{mask.suffix}", "i1", [mask])

    def call(
        self, callee: str | Value, result: str, arguments: Sequence[Operand], lanes: int = 1
    ) -> Value:
        """Call a pointer, or a function by name. Numbers are passed as 64-bit integers."""
        values = [self.coerce(argument)[0] for argument in arguments]
        type_ = vector_type(result, lanes)
        if isinstance(callee, str):
            types = ", ".join(value.type for value in values)
            self.module.declarations.setdefault(callee, f"declare {type_} {callee}({types})")
        name = callee if isinstance(callee, str) else callee.name
        text = f"call {type_} {name}({', '.join(map(str, values))})"
        if result != "void":
            return self.value(result, lanes, text)
        self.emit(text)
        return Value(self, result, 1, "")

    # Memory.

    def alloca(self, element: str, lanes: int = 1, count: int = 1, align: int = 8) -> Value:
        """A stack slot. LLVM moves it to registers if every access has a constant offset."""
        name, type_ = self.fresh("%v"), vector_type(element, lanes)
        type_ = type_ if count == 1 else f"[{count} x {type_}]"
        self.entry.append(f"  {name} = alloca {type_}, align {align}")
        return Value(self, "ptr", 1, name)

    def local(self, initial: Operand) -> Value:
        """A mutable variable: a stack slot that holds `initial` from here on."""
        (value,) = self.coerce(initial)
        self.store(value, slot := self.alloca(value.element, value.lanes))
        return slot

    def read_slot(self, slot: Value, element: str, lanes: int) -> Value:
        """As `load`, for a stack slot that only `write_slot` writes."""
        held = self.computed.get(slot)
        if held and held.lanes == lanes:
            return held
        self._unread.pop(slot, None)
        return self.load(slot, element, lanes)

    def write_slot(self, value: Value, slot: Value) -> None:
        """As `store`, for a stack slot that no other pointer reaches."""
        held = self.computed.get(slot)
        if (unread := self._unread.get(slot)) and held and held.lanes == value.lanes:
            unread.clear()  # Most of a microkernel's stores are overwritten in the same block.
        self._unread[slot] = line = self.insertion_point()
        line.append(f"  store {value.type} {value.name}, ptr {slot.name}, align 8")
        self.computed[slot] = value

    def gep(self, pointer: Value, element: str, index: Operand) -> Value:
        lanes, given = (index.lanes, index) if isinstance(index, Value) else (1, f"i64 {index}")
        text = f"getelementptr {element}, {pointer}, {given}"
        return self.value("ptr", max(pointer.lanes, lanes), text)

    def load(self, pointer: Value, element: str = "i64", lanes: int = 1, order: str = "") -> Value:
        """A memory `order`, such as `acquire`, makes the access atomic."""
        type_ = vector_type(element, lanes)
        text = f"atomic {type_}, {pointer} {order}" if order else f"{type_}, {pointer}"
        return self.value(element, lanes, f"load {text}, align {self._aligned(pointer, element)}")

    def store(self, value: Operand, pointer: Value, order: str = "") -> None:
        value = value if isinstance(value, Value) else self.constant(value)
        text = f"atomic {value}, {pointer} {order}" if order else f"{value}, {pointer}"
        self.emit(f"store {text}, align {self._aligned(pointer, value.element)}")

    def _aligned(self, pointer: Value, element: str) -> int:
        return self.alignments.get(pointer.name) or alignment(element)

    def atomic(self, operation: str, pointer: Value, operand: Operand) -> Value:
        """Updates a word in memory, and returns what it held."""
        (value,) = self.coerce(operand)
        return self.value(value.element, 1, f"atomicrmw {operation} {pointer}, {value} seq_cst")

    def compare_and_swap(self, pointer: Value, expected: Operand, desired: Operand) -> Value:
        """Whether the word held `expected`, and so was replaced."""
        old, new = self.coerce(expected, desired)
        pair = self.value("{i64, i1}", 1, f"cmpxchg {pointer}, {old}, {new} seq_cst seq_cst")
        return self.value("i1", 1, f"extractvalue {pair}, 1")

    # Control flow.

    def label(self, name: str) -> None:
        self.lines.append(f"{name}:")
        self.forget()

    def forget(self) -> None:
        self.computed, self.loaded = {}, {}

    def terminate(self, terminator: str) -> None:
        """End the basic block. Whatever is emitted next is unreachable, but well formed."""
        self.emit(terminator)
        self.label(self.fresh("dead"))

    def ret(self, value: Value | None = None) -> None:
        self.terminate(f"ret {'void' if value is None else value}")

    def return_if(self, condition: Value, value: Value) -> None:
        with self.when(condition):
            self.ret(value)

    def branch(
        self, condition: Value, then: Callable[[], object], otherwise: Callable[[], object]
    ) -> None:
        yes, no, done = self.fresh("then"), self.fresh("else"), self.fresh("join")
        self.emit(f"br {condition}, label %{yes}, label %{no}")
        for label, body in ((yes, then), (no, otherwise)):
            self.label(label)
            body()
            self.emit(f"br label %{done}")
        self.label(done)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        yes, done = self.fresh("then"), self.fresh("join")
        self.emit(f"br {condition}, label %{yes}, label %{done}")
        self.label(yes)
        yield
        self.emit(f"br label %{done}")
        self.label(done)

    @contextmanager
    def rarely(self, condition: Value) -> Iterator[None]:
        """As `when`, but LLVM may not run it regardless, which it does with what looks cheap."""
        with self.when(condition):
            self.call("@llvm.sideeffect", "void", [])
            yield

    @contextmanager
    def forever(self) -> Iterator[Callable[[Value], None]]:
        """An endless loop. It yields `break_if`, which leaves the loop if a condition holds."""
        top, done = self.fresh("loop"), self.fresh("exit")

        def break_if(condition: Value) -> None:
            onward = self.fresh("stay")
            self.emit(f"br {condition}, label %{done}, label %{onward}")
            self.label(onward)

        self.emit(f"br label %{top}")
        self.label(top)
        yield break_if
        self.emit(f"br label %{top}")
        self.label(done)

    @contextmanager
    def loop(self, start: Operand, stop: Operand) -> Iterator[Value]:
        counter = self.local(start)
        with self.when(self.compare("slt", start, stop)), self.forever() as break_if:
            current = self.load(counter)
            yield current
            following = self.binary("add nsw", current, 1)
            self.store(following, counter)
            break_if(following >= stop)


@cache
def alignment(element: str) -> int:
    return {"float": 4, "double": 8, "ptr": 8}.get(element) or max(int(element[1:]) // 8, 1)
