"""The GPU emulator: NVVM intrinsics as x86 functions, and entries that run a kernel's threads.

Each GPU thread is a coroutine with its own stack. It runs until a rendezvous: with its warp, for a
shuffle or a matrix instruction, or with its block, at a barrier. To expose races:

- blocks run one after another: in reverse on a kernel's first launch, and then in turns each way;
- a warp runs all the way to the next barrier before another starts, in either order;
- shared memory begins as NaN, and a copy's destination is NaN until the copy is waited for;
- divergence at a rendezvous ends the launch, as does a misaligned address, or an access outside its
  buffer in shared memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial

from kilnc.base.target import WARP
from kilnc.compiler.codegen.builder import Builder, Module, Operand, Value
from kilnc.compiler.codegen.gpu import nvptx
from kilnc.compiler.codegen.gpu.nvptx import EMULATED, GLOBAL_POINTER, SHARED_POINTER, struct_type
from kilnc.runtime.abi import EMULATED_SHARED_BYTES, EMULATED_THREAD_BYTES, Emulated
from kilnc.runtime.artifacts.manifest import GridEntry

_STATE = (
    *(
        "memory",
        "shared_bytes",
        "words",
        "kernel",
        "blocks",
        "threads",
        "is_reversed",
    ),  # Of the launch.
    *("block", "current", "status", "host_stack", "warp_meeting", "block_meeting", "side"),
)
_CALLEE_SAVED = ("rbp", "rbx", "r12", "r13", "r14", "r15")  # By the System V ABI.
_MAX_COPIES = 128  # In flight, for each thread.
_TABLE_WORDS = 256  # Of 32 bits. There are two, since a thread may be one rendezvous ahead.


class _Thread(IntEnum):
    """The words at the start of a thread's memory. The thread's stack is at the end."""

    STACK = 0
    GROUPS = 1  # How many groups of async copies have been committed.
    BEGUN = 2  # How many copies have been issued,
    DONE = 3  # and how many have completed.
    COPIES = 4  # A ring of five words each: destination, source, size, bytes taken, group.


class _Rendezvous(IntEnum):
    SHUFFLE, MATRICES, PRODUCT, BARRIER, END = range(5)


def _state(builder: Builder, name: str) -> Value:
    return builder.symbol(EMULATED + name)


def _get(builder: Builder, name: str, element: str = "i64") -> Value:
    return builder.load(_state(builder, name), element)


def _call(builder: Builder, name: str, *arguments: Operand) -> None:
    builder.call(f"@{EMULATED}{name}", "void", arguments)


def _memory_of(builder: Builder, thread: Value) -> Value:
    start = thread * EMULATED_THREAD_BYTES + EMULATED_SHARED_BYTES
    return builder.gep(_get(builder, "memory", "ptr"), "i8", start)


def _own(builder: Builder, word: _Thread) -> Value:
    return _memory_of(builder, _get(builder, "current")).word(word)


def _fill(address: Value, byte: int, size: Operand) -> None:
    address.builder.call("@memset", "ptr", [address, address.builder.i32(byte), size])


def _exit_if(builder: Builder, condition: Value, status: Operand) -> None:
    with builder.when(condition):
        builder.store(status, _state(builder, "status"))
        _call(builder, "switch", _own(builder, _Thread.STACK), _get(builder, "host_stack"))


def _aligned(address: Value, size: int) -> Value:
    bits = address.to("ptrtoint", "i64")
    _exit_if(address.builder, (bits & size - 1) > 0, Emulated.MISALIGNED)
    return bits.to("inttoptr", "ptr")


def _switch(builder: Builder) -> None:
    """A context switch: save the stack pointer at the first argument, and resume the second."""
    pushes, pops = (
        (f"push %{x}" for x in _CALLEE_SAVED),
        (f"pop %{x}" for x in reversed(_CALLEE_SAVED)),
    )
    text = "; ".join([*pushes, "mov %rsp, (%rdi)", "mov %rsi, %rsp", *pops, "ret"])
    builder.emit(f'call void asm sideeffect "{text}", ""()')
    builder.terminate("unreachable")


def _rendezvous(builder: Builder) -> None:
    """Yield to the next thread. Returns once the whole warp or block has arrived."""
    (kind,), me, threads = builder.parameters, _get(builder, "current"), _get(builder, "threads")
    is_block_wide = kind >= _Rendezvous.BARRIER
    diverges = ((me & WARP - 1) > 0) & ~_get(builder, "warp_meeting").equals(kind)
    diverges |= is_block_wide & (me >= WARP) & ~_get(builder, "block_meeting").equals(kind)
    _exit_if(builder, diverges, Emulated.DIVERGED)
    builder.store(kind, _state(builder, "warp_meeting"))
    with builder.when(is_block_wide):
        builder.store(kind, _state(builder, "block_meeting"))
    is_last = (me + 1).equals(threads)
    with builder.when(is_last & kind.equals(_Rendezvous.END)):
        builder.store(block := _get(builder, "block") + 1, _state(builder, "block"))
        _exit_if(builder, block.equals(_get(builder, "blocks")), Emulated.DONE)
        _fill(_get(builder, "memory", "ptr"), 0xFF, _get(builder, "shared_bytes"))
    in_warp = (me & -WARP) | ((me + 1) & WARP - 1)
    following = builder.select(is_block_wide, builder.select(is_last, 0, me + 1), in_warp)
    builder.store(following, _state(builder, "current"))
    _call(builder, "switch", _memory_of(builder, me), builder.load(_memory_of(builder, following)))


def _thread(builder: Builder) -> None:
    with builder.forever():
        for word in (_Thread.GROUPS, _Thread.BEGUN, _Thread.DONE):
            builder.store(0, _own(builder, word))
        builder.call(_get(builder, "kernel", "ptr"), "void", [])
        _call(builder, "meet", _Rendezvous.END)


def _thread_number(builder: Builder) -> None:
    me = _get(builder, "current")
    backward = _get(builder, "threads") - WARP - (me & -WARP) + (me & WARP - 1)
    builder.ret(builder.select((_get(builder, "block") & 1) > 0, backward, me).to("trunc", "i32"))


def _block_number(builder: Builder) -> None:
    turn, last = _get(builder, "block"), _get(builder, "blocks") - 1
    number = builder.select(_get(builder, "is_reversed") > 0, last - turn, turn)
    builder.ret(number.to("trunc", "i32"))


def _exchange(builder: Builder, kind: _Rendezvous, given: Sequence[tuple[Value, Value]]) -> Value:
    """Each lane stores (index, value) pairs in a table. Returns the table once it is full."""
    side = _get(builder, "side")
    table = builder.gep(_state(builder, "tables"), "i32", side * _TABLE_WORDS)
    for place, value in given:
        builder.store(value, builder.gep(table, "i32", place))
    with builder.when(_lane(builder).equals(WARP - 1)):
        builder.store(1 - side, _state(builder, "side"))
    _call(builder, "meet", kind)
    return table


def _lane(builder: Builder) -> Value:
    return _get(builder, "current") & WARP - 1


def _return_all(builder: Builder, values: list[Value]) -> None:
    whole = Value(builder, struct_type(values[0].element, len(values)), 1, "poison")
    for at, value in enumerate(values):
        whole = builder.value(whole.element, 1, f"insertvalue {whole}, {value}, {at}")
    builder.ret(whole)


def _shuffle(builder: Builder) -> None:
    (_, value, distance, _), lane = builder.parameters, _lane(builder)
    table = _exchange(builder, _Rendezvous.SHUFFLE, [(lane, value)])
    other = lane ^ distance.to("zext", "i64")
    builder.ret(builder.load(builder.gep(table, "i32", other), "i32"))


def _ldmatrix(builder: Builder, count: int, is_transposed: bool) -> None:
    lane, row = _lane(builder), builder.load(_aligned(builder.parameters[0], 16), "i32", 4)
    table, words = _exchange(builder, _Rendezvous.MATRICES, [(lane * 4, row)]), []
    for matrix in range(count):
        pair = Value(builder, "i16", 2, "poison")
        for at in range(2):
            line, column = (lane >> 2, (lane & 3) * 2 + at)[:: -1 if is_transposed else 1]
            element = builder.gep(table, "i16", (line + matrix * 8) * 8 + column)
            pair = builder.insert(pair, builder.load(element, "i16"), at)
        words.append(pair.reinterpreted("i32", 1))
    _return_all(builder, words)


def _mma(builder: Builder, masks: Sequence[tuple[int, int]]) -> None:
    """The table has 16 rows and then 8 columns, of eight words each.

    `masks` has a shift and a mask for each number in a word, which make a float32 of it.
    """
    words, sums, lane = builder.parameters[:6], builder.parameters[6:], _lane(builder)
    group, member = lane >> 2, lane & 3
    lines, starts = (0, 8, 0, 8, 16, 16), (0, 0, 4, 4, 0, 4)
    places = [(group + x) * 8 + member + start for x, start in zip(lines, starts, strict=True)]
    table = _exchange(builder, _Rendezvous.PRODUCT, list(zip(places, words, strict=True)))

    def numbers(line: Value) -> list[Value]:
        own = builder.load(builder.gep(table, "i32", line * 8), "i32", 8)
        return [((own << shift) & mask).to("bitcast", "float") for shift, mask in masks]

    results = []
    for at, start in enumerate(sums):
        rows, columns = numbers(group + at // 2 * 8), numbers(member * 2 + (16 + at % 2))
        terms, *others = (row * column for row, column in zip(rows, columns, strict=True))
        terms = sum(others, terms)
        for distance in (4, 2, 1):
            terms += builder.shuffle(terms, terms, [word ^ distance for word in range(8)])
        results.append(start + builder.extract(terms, 0))
    _return_all(builder, results)


def _to_tf32(builder: Builder) -> None:
    """To the nearest, and away from zero on a tie."""
    (value,) = builder.parameters
    rounded = (value.to("bitcast", "i32") + 0x1000) & -0x2000
    builder.ret(builder.select(value.equals(value), rounded, 0x7FFFE000))


def _copy_record(builder: Builder, number: Value) -> Value:
    return _own(builder, _Thread.COPIES).word((number & _MAX_COPIES - 1) * 5)


def _begin_copy(builder: Builder, size: int) -> None:
    destination, source = (_aligned(address, size) for address in builder.parameters[:2])
    begun, group = (builder.load(_own(builder, x)) for x in (_Thread.BEGUN, _Thread.GROUPS))
    with builder.when((begun - builder.load(_own(builder, _Thread.DONE))).equals(_MAX_COPIES)):
        _call(builder, "end_copy")
    _fill(destination, 0xFF, size)
    record, taken = _copy_record(builder, begun), builder.parameters[2].to("zext", "i64")
    for at, value in enumerate((destination, source, builder.constant(size), taken, group)):
        builder.store(value, record.word(at))
    builder.store(begun + 1, _own(builder, _Thread.BEGUN))


def _end_copy(builder: Builder) -> None:
    """Complete the oldest copy in flight."""
    record = _copy_record(builder, done := builder.load(_own(builder, _Thread.DONE)))
    destination, source = (builder.load(record.word(at), "ptr") for at in (0, 1))
    _fill(destination, 0, builder.load(record.word(2)))
    builder.call("@memcpy", "ptr", [destination, source, builder.load(record.word(3))])
    builder.store(done + 1, _own(builder, _Thread.DONE))


def _commit(builder: Builder) -> None:
    builder.store(builder.load(groups := _own(builder, _Thread.GROUPS)) + 1, groups)


def _wait(builder: Builder) -> None:
    due = builder.load(_own(builder, _Thread.GROUPS)) - builder.parameters[0].to("zext", "i64")
    with builder.forever() as break_if:
        done = builder.load(_own(builder, _Thread.DONE))
        break_if(done.equals(builder.load(_own(builder, _Thread.BEGUN))))
        break_if(builder.load(_copy_record(builder, done).word(4)) >= due)
        _call(builder, "end_copy")


_Definition = tuple[str, list[str], Callable[[Builder], None]]
_PRODUCT = struct_type("float", 4), ["i32"] * 6 + ["float"] * 4
_FUNCTIONS: dict[str, _Definition] = {
    nvptx.THREAD: ("i32", [], _thread_number),
    nvptx.BLOCK: ("i32", [], _block_number),
    nvptx.FAIL_IF: ("void", ["i1", "i64"], lambda x: _exit_if(x, *x.parameters)),
    nvptx.BARRIER: ("void", ["i32"], lambda x: _call(x, "meet", _Rendezvous.BARRIER)),
    nvptx.SHUFFLE: ("i32", ["i32"] * 4, _shuffle),
    nvptx.TO_TF32: ("i32", ["float"], _to_tf32),
    nvptx.COMMIT: ("void", [], _commit),
    nvptx.WAIT: ("void", ["i32"], _wait),
    **{
        nvptx.cp_async_name(size): (
            "void",
            [SHARED_POINTER, GLOBAL_POINTER, "i32"],
            partial(_begin_copy, size=size),
        )
        for size in (4, 8, 16)
    },
    **{
        nvptx.ldmatrix_name(count, flag): (
            struct_type("i32", count),
            [SHARED_POINTER],
            partial(_ldmatrix, count=count, is_transposed=flag),
        )
        for count in (2, 4)
        for flag in (False, True)
    },
    "mma.m16n8k16.row.col.bf16": (*_PRODUCT, partial(_mma, masks=[(16, -1), (0, -0x10000)])),
    "mma.m16n8k8.row.col.tf32": (*_PRODUCT, partial(_mma, masks=[(0, -0x2000)])),
    # A function is defined only if it is called, so these two come after their callers.
    "end_copy": ("void", [], _end_copy),
    "meet": ("void", ["i64"], _rendezvous),
}


def add_emulator(module: Module, grids: Sequence[GridEntry], parameters: Sequence[str]) -> None:
    """`module` must already define each grid's function, with `EMULATED` before its name."""
    module.definitions += [f"@{EMULATED}{name} = internal global i64 0" for name in _STATE]
    tables = f"[{2 * _TABLE_WORDS} x i32] zeroinitializer, align 64"
    module.definitions.append(f"@{EMULATED}tables = internal global {tables}")
    for grid in grids:
        with module.function(f"{grid['name']}.thread", "void", []) as builder:
            words = _get(builder, "words", "ptr")
            arguments = [builder.load(words.word(at), kind) for at, kind in enumerate(parameters)]
            _call(builder, grid["name"], *arguments)
        with module.function(grid["name"], "i64", ["ptr", "i64", "i64", "ptr"], "") as builder:
            _launch(builder, grid)
    with module.function(f"{EMULATED}thread", "void", []) as builder:
        _thread(builder)
    for name, (result, kinds, emit) in _FUNCTIONS.items():
        if f"@{EMULATED}{name}" in module.declarations:
            with module.function(EMULATED + name, result, kinds) as builder:
                emit(builder)
    name = f"{EMULATED}switch"
    with module.function(name, "void", ["ptr", "i64"], attributes="naked") as builder:
        _switch(builder)


def _launch(builder: Builder, grid: GridEntry) -> None:
    names = "words", "blocks", "shared_bytes", "memory"
    given = dict(zip(names, builder.parameters, strict=True))
    kernel = builder.symbol(f"{grid['name']}.thread")
    start: dict[str, Operand] = {"threads": grid["threads"], "block": 0, "current": 0, "side": 0}
    for name, value in {**given, **start, "kernel": kernel}.items():
        builder.store(value, _state(builder, name))
    builder.module.definitions.append(f"@{grid['name']}.launches = internal global i64 0")
    launches = builder.atomic("add", builder.symbol(f"{grid['name']}.launches"), 1)
    builder.store(~launches & 1, _state(builder, "is_reversed"))
    _fill(given["memory"], 0xFF, given["shared_bytes"])
    with builder.loop(0, grid["threads"]) as thread:
        # As if it had switched away just before its first instruction.
        own = _memory_of(builder, thread)
        builder.store(_state(builder, "thread"), resume := own.word(EMULATED_THREAD_BYTES // 8 - 2))
        builder.store(resume.word(-len(_CALLEE_SAVED)), own.word(_Thread.STACK))
    first = builder.load(_memory_of(builder, builder.constant(0)))
    _call(builder, "switch", _state(builder, "host_stack"), first)
    builder.ret(_get(builder, "status"))
