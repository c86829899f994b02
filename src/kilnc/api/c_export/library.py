"""Emits the functions that the header declares, as LLVM IR. They mirror `NativeModel`.

A handle is one array of words: the `abi.Call` that the driver takes, then the `_HandleWord`s, then
the arrays that the call points to.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any

from kilnc.api.c_export import linux
from kilnc.api.c_export.calls import runtime_function, size_evaluator
from kilnc.api.c_export.interface import STATUS_TEXTS, Interface, Status
from kilnc.api.c_export.state import StateEmitter
from kilnc.api.c_export.weights import MAGIC, VERSION, WeightsFile
from kilnc.base import dims, dtypes
from kilnc.base.target import Target
from kilnc.compiler.codegen.builder import Builder, Module, Value
from kilnc.compiler.codegen.machine import new_module
from kilnc.runtime import abi
from kilnc.runtime.artifacts.manifest import (
    CALL_NUMBER,
    ENTROPY,
    NO_MEMORY,
    CheckStep,
    LaunchStep,
    TensorEntry,
    VariantEntry,
)

_MAX_SIZE = (1 << 31) - 1


class _HandleWord(IntEnum):
    MAPPING = len(abi.Call)
    VARIANT = len(abi.Call) + 1
    ERROR = len(abi.Call) + 2  # A pointer to the last call's error message.
    CALLS = len(abi.Call) + 3
    HAS_RESULTS = len(abi.Call) + 4
    ARRAYS = len(abi.Call) + 5


def entry_symbol(variant: int) -> str:
    """As long as `abi.ENTRY_SYMBOL`, so that the symbol can be renamed in an object's bytes."""
    return f"{abi.ENTRY_SYMBOL[:-2]}{variant:02}"


def emit_library(interface: Interface, weights: WeightsFile, target: Target) -> Module:
    library, module = _LibraryEmitter(interface, weights), new_module(target)
    module.definitions += [
        f"@{abi.TABLE_SYMBOL} = external global ptr",
        "@once = internal global i32 0",
    ]
    for number, variant in enumerate(interface.variants):
        with module.function(f"runs_{number}", "i1", []) as builder:
            linux.emit_has_features(builder, variant["features"])
    with module.function("processors", "i64", ["i64"]) as builder:
        linux.emit_cpu_count(builder)
    with module.function("watch_forks", "void", []) as builder:
        null, forget = (
            builder.constant(0, "ptr"),
            runtime_function(builder, abi.Runtime.FORGET_THREADS),
        )
        builder.call("@pthread_atfork", "i32", [null, null, forget])
    functions: dict[Callable[[Builder], None], tuple[str, list[str]]] = {
        library.open: ("i32", ["ptr", "i32", "ptr"]),
        library.close: ("void", ["ptr"]),
        library.reset: ("void", ["ptr"]),
        library.input_shape: ("i32", ["i32", "ptr", "ptr"]),
        library.output_shape: ("i32", ["i32", "ptr", "ptr"]),
        library.run: ("i32", ["ptr", "ptr", "ptr", "ptr"]),
        library.result: ("ptr", ["ptr", "i32", "ptr"]),
        library.error: ("ptr", ["ptr"]),
        library.status_text: ("ptr", ["i32"]),
    }
    for emit, (result, parameters) in functions.items():
        name = f"{interface.name}_{emit.__name__}"
        with module.function(name, result, parameters, linkage="") as builder:
            emit(builder)
    return module


def _return(builder: Builder, status: Status) -> None:
    builder.ret(builder.constant(status, "i32"))


def _return_if(builder: Builder, condition: Value, status: Status) -> None:
    with builder.when(condition):
        _return(builder, status)


def _failure(step: CheckStep | LaunchStep) -> tuple[Status, str]:
    if step["kind"] == "launch":
        nodes = " or ".join(dict.fromkeys(repr(lookup["node"]) for lookup in step["lookups"]))
        return Status.BAD_INDEX, f"An index that node {nodes} looks up is out of range."
    if step["message"] == NO_MEMORY:
        return Status.NO_MEMORY, STATUS_TEXTS[Status.NO_MEMORY]
    return Status.BAD_SIZES, step["message"].format(*map(dims.decode, step["values"]))


@dataclass
class _LibraryEmitter:
    interface: Interface
    weights: WeightsFile

    def __post_init__(self) -> None:
        manifest, variants = self.interface.manifest, self.interface.variants
        self.inputs, self.outputs = manifest["inputs"], manifest["outputs"]
        # Word offsets of a handle's arrays. A memory block takes two words.
        self.tensors = int(_HandleWord.ARRAYS)
        caches = len(manifest.get("caches", ()))
        self.sizes = self.tensors + len(self.inputs) + len(self.outputs) + caches
        self.blocks = self.sizes + max(len(variant["sizes"]) for variant in variants)
        self.output_blocks = self.blocks + 2 * max(variant["blocks"] for variant in variants)
        self.blocks_end = self.output_blocks + 2 * len(self.outputs)
        self.state = StateEmitter(self.interface, self.blocks_end)

    def open(self, builder: Builder) -> None:
        path, threads, result = builder.parameters
        _return_if(builder, result.equals(0), Status.BAD_ARGUMENT)
        builder.store(0, result)
        _return_if(builder, path.equals(0) | (threads < 0), Status.BAD_ARGUMENT)
        builder.call("@pthread_once", "i32", [*map(builder.symbol, ("once", "watch_forks"))])
        available, cores = (builder.call("@processors", "i64", [by_core]) for by_core in (0, 1))
        wanted = threads.to("zext", "i64")
        count = builder.select(wanted.equals(0), cores, wanted.intrinsic("smin", available))
        for number, variant in enumerate(self.interface.variants):
            with builder.when(builder.call(f"@runs_{number}", "i1", [])):
                mapping = self._map_weights(builder, path, variant)
                handle = builder.call("@calloc", "ptr", [self.state.end, 8])
                with builder.when(handle.equals(0)):
                    self._unmap(builder, mapping)
                    _return(builder, Status.NO_MEMORY)
                offset = self.weights.blocks[variant["weights"]].offset
                for word, value in (
                    (abi.Call.RUNTIME, builder.symbol(abi.TABLE_SYMBOL)),
                    (abi.Call.THREADS, count),
                    (abi.Call.PROCESSORS, cores),
                    (abi.Call.WEIGHTS, builder.gep(mapping, "i8", offset)),
                    (abi.Call.TENSORS, handle.word(self.tensors)),
                    (abi.Call.SIZES, handle.word(self.sizes)),
                    (abi.Call.BLOCKS, handle.word(self.blocks)),
                    (_HandleWord.MAPPING, mapping),
                    (_HandleWord.VARIANT, builder.constant(number)),
                    (_HandleWord.ERROR, builder.c_string("")),
                ):
                    builder.store(value, handle.word(word))
                builder.store(handle, result)
                _return(builder, Status.OK)
        _return(builder, Status.UNSUPPORTED_CPU)

    def _map_weights(self, builder: Builder, path: Value, variant: VariantEntry) -> Value:
        block = self.weights.blocks[variant["weights"]]
        file = builder.call("@fopen", "ptr", [path, builder.c_string("re")])
        _return_if(builder, file.equals(0), Status.BAD_WEIGHTS)
        mapping, length = linux.map_file(builder, file, self.weights.bytes)
        builder.call("@fclose", "i32", [file])
        _return_if(builder, mapping.to("ptrtoint", "i64").equals(-1), Status.BAD_WEIGHTS)

        def require(condition: Value) -> None:
            with builder.when(~condition):
                self._unmap(builder, mapping)
                _return(builder, Status.BAD_WEIGHTS)

        require(length.equals(self.weights.bytes))
        require(builder.load(mapping).equals(int.from_bytes(MAGIC, "little")))
        require(builder.load(mapping.word(1)).equals(VERSION))
        first, second = sums = builder.alloca("i64"), builder.alloca("i64")
        for total in sums:
            builder.store(0, total)
        with builder.loop(block.offset // 8, block.offset // 8 + block.words) as at:
            builder.store(running := builder.load(first) + builder.load(mapping.word(at)), first)
            builder.store(builder.load(second) + running, second)
        for total, expected in zip(sums, block.checksum, strict=True):
            require(builder.load(total).equals(expected))
        return mapping

    def _unmap(self, builder: Builder, mapping: Value) -> None:
        builder.call("@munmap", "i32", [mapping, self.weights.bytes])

    def close(self, builder: Builder) -> None:
        (handle,) = builder.parameters
        with builder.when(~handle.equals(0)):
            self.state.reset(builder, handle)
            for word in range(self.blocks, self.blocks_end, 2):
                builder.call(
                    runtime_function(builder, abi.Runtime.RELEASE), "void", [handle.word(word)]
                )
            self._unmap(builder, builder.load(handle.word(_HandleWord.MAPPING), "ptr"))
            builder.call("@free", "void", [handle])

    def reset(self, builder: Builder) -> None:
        (handle,) = builder.parameters
        with builder.when(~handle.equals(0)):
            self.state.reset(builder, handle)

    def _block_of(self, variant: VariantEntry, output: int) -> int:
        block = variant["output_blocks"][output]
        return self.output_blocks + 2 * output if block is None else self.blocks + 2 * block

    def _given_sizes(self, builder: Builder, sizes: Value) -> Callable[[Any], Value]:
        if names := self.interface.sizes:
            _return_if(builder, sizes.equals(0), Status.BAD_ARGUMENT)
        for at in range(len(names)):
            is_invalid = builder.compare("ugt", builder.load(sizes.word(at)), _MAX_SIZE)
            _return_if(builder, is_invalid, Status.BAD_SIZES)
        return size_evaluator(builder, sizes, names)

    def _shape(self, builder: Builder, entries: list[TensorEntry]) -> None:
        number, sizes, shape = builder.parameters
        _return_if(builder, shape.equals(0), Status.BAD_ARGUMENT)
        value_of = self._given_sizes(builder, sizes)
        for at, entry in enumerate(entries):
            with builder.when(number.equals(at)):
                for axis, size in enumerate(entry["shape"]):
                    builder.store(value_of(size), shape.word(axis))
                _return(builder, Status.OK)
        _return(builder, Status.BAD_ARGUMENT)

    def input_shape(self, builder: Builder) -> None:
        self._shape(builder, list(self.interface.inputs.values()))

    def output_shape(self, builder: Builder) -> None:
        self._shape(builder, list(self.interface.outputs.values()))

    def _each_variant(self, builder: Builder, handle: Value) -> Iterator[tuple[int, VariantEntry]]:
        """Code emitted in each iteration runs only if the handle uses that variant."""
        for number, variant in enumerate(self.interface.variants):
            with builder.when(builder.load(handle.word(_HandleWord.VARIANT)).equals(number)):
                yield number, variant

    def _fail_if(self, builder: Builder, condition: Value, status: Status, message: str) -> None:
        with builder.when(condition):
            builder.store(builder.c_string(message), builder.parameters[0].word(_HandleWord.ERROR))
            _return(builder, status)

    def run(self, builder: Builder) -> None:
        handle, sizes, _, _ = builder.parameters
        _return_if(builder, handle.equals(0), Status.BAD_ARGUMENT)
        builder.store(0, handle.word(_HandleWord.HAS_RESULTS))
        builder.store(0, handle.word(abi.Call.FAULT))
        error, calls = handle.word(_HandleWord.ERROR), builder.load(handle.word(_HandleWord.CALLS))
        builder.store(builder.c_string("The sizes are missing, negative, or beyond 2**31."), error)
        given, fail_if = self._given_sizes(builder, sizes), partial(self._fail_if, builder)
        value_of = self.state.begin(builder, handle, given, self.tensors, fail_if)
        self._bind_tensors(builder, value_of)
        builder.store(calls + 1, handle.word(_HandleWord.CALLS))
        for number, variant in self._each_variant(builder, handle):
            for at, name in enumerate(variant["sizes"], self.sizes):
                builder.store(calls if name == CALL_NUMBER else value_of(name), handle.word(at))
                if name == ENTROPY:
                    builder.store(0, handle.word(at))
                    builder.call("@getentropy", "i32", [handle.word(at), 7])
            failed = builder.call(f"@{entry_symbol(number)}", "i32", [handle])
            for at, step in enumerate(variant["steps"], 1):
                if step["lookups"] if step["kind"] == "launch" else step["message"]:
                    self._fail_if(builder, failed.equals(at), *_failure(step))
            self._fail_if(builder, failed > 0, Status.BAD_INDEX, STATUS_TEXTS[Status.BAD_INDEX])
            after = size_evaluator(builder, handle.word(self.sizes), variant["sizes"])
            self.state.commit(builder, handle, after, partial(self._block_of, variant))
        builder.store(builder.c_string(""), error)
        builder.store(1, handle.word(_HandleWord.HAS_RESULTS))
        _return(builder, Status.OK)

    def _bind_tensors(self, builder: Builder, value_of: Callable[[Any], Value]) -> None:
        handle, _, inputs, outputs = builder.parameters

        def bind(
            array: Value, number: int | None, entry: TensorEntry, at: int
        ) -> tuple[Value, Value]:
            """Stores a tensor's pointer. Returns whether that is null, and the tensor's bytes."""
            builder.store(0, slot := handle.word(self.tensors + at))
            if number is not None:
                with builder.when(~array.equals(0)):
                    builder.store(builder.load(array.word(number)), slot)
            itemsize = dtypes.as_dtype(entry["dtype"]).bytes
            message = f"The buffer for {entry['name']!r} is misaligned."
            is_misaligned = (builder.load(slot) & (itemsize - 1)) > 0
            self._fail_if(builder, is_misaligned, Status.BAD_ARGUMENT, message)
            return builder.load(slot).equals(0), value_of(["*", itemsize, *entry["shape"]])

        for number, (at, entry) in enumerate(self.interface.inputs.items()):
            is_null, size = bind(inputs, number, entry, at)
            message = f"Input {entry['name']!r} is null."
            self._fail_if(builder, is_null & (size > 0), Status.BAD_ARGUMENT, message)
        positions = {number: at for at, number in enumerate(self.interface.outputs)}
        for number, entry in enumerate(self.outputs):
            is_null, size = bind(
                outputs, positions.get(number), entry, at := len(self.inputs) + number
            )
            if self.interface.has_data_dependent_shape(number):
                message = f"The size of output {entry['name']!r} depends on data. Pass NULL."
                self._fail_if(builder, ~is_null, Status.BAD_ARGUMENT, message)
                continue
            with builder.when(is_null):
                block = handle.word(self.output_blocks + 2 * number)
                data = builder.call(
                    runtime_function(builder, abi.Runtime.RESERVE), "ptr", [block, size]
                )
                message = f"There is no memory for output {entry['name']!r}."
                self._fail_if(builder, data.equals(0), Status.NO_MEMORY, message)
                builder.store(data, handle.word(self.tensors + at))

    def result(self, builder: Builder) -> None:
        handle, wanted, shape = builder.parameters
        null = builder.constant(0, "ptr")
        with builder.when(handle.equals(0)):
            builder.ret(null)
        with builder.when(builder.load(handle.word(_HandleWord.HAS_RESULTS)).equals(0)):
            builder.ret(null)
        for _, variant in self._each_variant(builder, handle):
            value_of = size_evaluator(builder, handle.word(self.sizes), variant["sizes"])
            for position, number in enumerate(self.interface.outputs):
                block = variant["output_blocks"][number]
                with builder.when(wanted.equals(position)):
                    with builder.when(~shape.equals(0)):
                        for axis, size in enumerate(self.outputs[number]["shape"]):
                            builder.store(value_of(size), shape.word(axis))
                    bound = self.tensors + len(self.inputs) + number
                    word = bound if block is None else self.blocks + 2 * block
                    builder.ret(builder.load(handle.word(word), "ptr"))
        builder.ret(null)

    def error(self, builder: Builder) -> None:
        (handle,) = builder.parameters
        with builder.when(handle.equals(0)):
            builder.ret(builder.c_string("The model is null."))
        builder.ret(builder.load(handle.word(_HandleWord.ERROR), "ptr"))

    def status_text(self, builder: Builder) -> None:
        for status, meaning in STATUS_TEXTS.items():
            with builder.when(builder.parameters[0].equals(status)):
                builder.ret(builder.c_string(meaning))
        builder.ret(builder.c_string("There is no such status."))
