"""NVVM intrinsics. For the emulator, each becomes a call of a function of the same name."""

from __future__ import annotations

from collections.abc import Sequence

from kilnc.base.target import WARP, WORD, DotInstruction
from kilnc.compiler.codegen.builder import Builder, Value, alignment

EMULATED = "emulated."
GLOBAL_POINTER, SHARED_POINTER = "ptr addrspace(1)", "ptr addrspace(3)"

THREAD, BLOCK = "read.ptx.sreg.tid.x", "read.ptx.sreg.ctaid.x"
BARRIER = "barrier.cta.sync.aligned.all"
SHUFFLE = "shfl.sync.bfly.i32"
COMMIT, WAIT = "cp.async.commit.group", "cp.async.wait.group"
TO_TF32 = "f2tf32.rna"
FAIL_IF = "fail_if"  # Only the emulator has this.


def cp_async_name(size: int) -> str:
    """Only a 16-byte copy can bypass the L1 cache (`cg`)."""
    return f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global.{size}.s"


def ldmatrix_name(count: int, is_transposed: bool) -> str:
    return f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * is_transposed}.b16.p3"


def struct_type(element: str, count: int) -> str:
    return "{" + ", ".join([element] * count) + "}"


def is_emulated(builder: Builder) -> bool:
    return bool((gpu := builder.module.target.gpu) and gpu.is_emulated)


def intrinsic(builder: Builder, name: str, result: str = "void", *operands: Value | int) -> Value:
    values = [x if isinstance(x, Value) else builder.i32(x) for x in operands]
    prefix = EMULATED if is_emulated(builder) else "llvm.nvvm."
    return builder.call(f"@{prefix}{name}", result, values)


def _parts(struct: Value, element: str, count: int) -> list[Value]:
    return [struct.builder.value(element, 1, f"extractvalue {struct}, {at}") for at in range(count)]


def shared_memory(builder: Builder) -> Value:
    """The base of the block's dynamic shared memory."""
    if is_emulated(builder):
        return builder.load(builder.symbol(f"{EMULATED}memory"), "ptr")
    declaration = "@shared = external addrspace(3) global [0 x i8], align 16"
    builder.module.declarations["@shared"] = declaration
    return Value(builder, SHARED_POINTER, 1, "@shared").to("addrspacecast", "ptr")


def shuffle_xor(value: Value, distance: int) -> Value:
    """The `value` of the warp's lane whose number is this lane's xor `distance`."""
    builder = value.builder
    if alignment(value.element) > WORD:
        halves = value.reinterpreted("i32", 2)
        for at in range(2):
            halves = builder.insert(halves, shuffle_xor(builder.extract(halves, at), distance), at)
        return halves.reinterpreted(value.element, 1)
    is_word = alignment(value.element) == WORD
    word = value.to("bitcast" if is_word else "zext", "i32")
    word = intrinsic(builder, SHUFFLE, "i32", -1, word, distance, WARP - 1)
    return word.to("bitcast" if is_word else "trunc", value.element)


def copy(destination: Value, source: Value, size: int, taken: Value) -> None:
    """Write `size` bytes: `taken` bytes from the source, and then zeros."""
    pointers = (
        destination.to("addrspacecast", SHARED_POINTER),
        source.to("addrspacecast", GLOBAL_POINTER),
    )
    intrinsic(destination.builder, cp_async_name(size), "void", *pointers, taken)


def ldmatrix(row: Value, count: int, is_transposed: bool) -> list[Value]:
    """Each eight lanes give the rows of an 8 x 8 matrix. Each lane gets a word of every matrix."""
    name, address = ldmatrix_name(count, is_transposed), row.to("addrspacecast", SHARED_POINTER)
    return _parts(intrinsic(row.builder, name, struct_type("i32", count), address), "i32", count)


def mma(dot: DotInstruction, fragments: Sequence[Value], sums: Sequence[Value]) -> list[Value]:
    """`fragments` has four words of the left operand and two of the right. There are four sums."""
    result = intrinsic(sums[0].builder, dot.name, struct_type("float", 4), *fragments, *sums)
    return _parts(result, "float", 4)
