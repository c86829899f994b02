"""Element types in registers and in memory, and casts among them.

A 16-bit float is held in a register as the float32 that it equals. Where the CPU cannot convert
them, integer arithmetic does: LLVM would call helpers that no library here provides.
"""

from __future__ import annotations

from functools import reduce
from operator import or_

from kilnc.base import dtypes
from kilnc.base.dtypes import DType
from kilnc.base.target import NVPTX
from kilnc.compiler.codegen import x86
from kilnc.compiler.codegen.builder import Value


def register_type(dtype: DType) -> str:
    if dtype.is_float:
        return "double" if dtype.bits == 64 else "float"
    return "i1" if dtype.kind == "bool" else f"i{dtype.bits}"


def memory_type(dtype: DType) -> str:
    return register_type(dtype) if dtype.is_float and dtype.bits > 16 else f"i{dtype.bits}"


def from_memory(stored: Value, dtype: DType) -> Value:
    match dtype:
        case dtypes.bool_:
            return stored.builder.compare("ne", stored, 0)
        case dtypes.bfloat16:
            return (stored.to("zext", "i32") << 16).to("bitcast", "float")
        case dtypes.float16 if _has_float16_casts(stored):
            return stored.to("bitcast", "half").to("fpext", "float")
        case dtypes.float16:
            return _from_float16_bits(stored.to("zext", "i32"))
    return stored


def to_memory(value: Value, dtype: DType) -> Value:
    match dtype:
        case dtypes.bool_:
            return value.to("zext", "i8")
        case dtypes.bfloat16:
            return (value.to("bitcast", "i32") >> 16).to("trunc", "i16")
        case dtypes.float16 if _has_float16_casts(value):
            return value.to("fptrunc", "half").to("bitcast", "i16")
        case dtypes.float16:
            return _to_float16_bits(value).to("trunc", "i16")
    return value


def _has_float16_casts(value: Value) -> bool:
    target = value.builder.module.target
    has_f16c = "f16c" in target.features and not target.gpu
    return has_f16c or target.architecture in ("aarch64", NVPTX)


def word(parts: list[Value], dtype: DType) -> Value:
    """The 32-bit word that narrow elements make when they lie side by side in memory."""
    images = (to_memory(part, dtype).to("zext", "i32") for part in parts)
    return reduce(or_, (image << at * dtype.bits for at, image in enumerate(images)))


def rounded(value: Value, dtype: DType) -> Value:
    """Round a float32 result to the precision of `dtype`, if that is a 16-bit float."""
    if dtype is dtypes.bfloat16:
        return from_memory(_to_bfloat16(value), dtype)
    return from_memory(to_memory(value, dtype), dtype) if dtype is dtypes.float16 else value


def _to_bfloat16(value: Value) -> Value:
    target = value.builder.module.target
    if "avx512bf16" in target.features:
        return x86.vcvtneps2bf16(value)
    if "bf16" in target.features or target.architecture == NVPTX:
        return value.to("fptrunc", "bfloat").to("bitcast", "i16")
    bits = value.to("bitcast", "i32")
    nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    quiet = (bits >> 16) | 0x40
    return value.builder.select(value.equals(value), nearest, quiet).to("trunc", "i16")


def _from_float16_bits(bits: Value) -> Value:
    select, magnitude = bits.builder.select, bits & 0x7FFF
    rebias = select(magnitude >= 0x7C00, 224 << 23, bits.builder.i32(112 << 23))
    subnormal = (magnitude.to("sitofp", "float") * 2.0**-24).to("bitcast", "i32")
    unsigned = select(magnitude < 0x400, subnormal, (magnitude << 13) + rebias)
    return (unsigned | ((bits & 0x8000) << 16)).to("bitcast", "float")


def _to_float16_bits(value: Value) -> Value:
    select, bits = value.builder.select, value.to("bitcast", "i32")
    magnitude = bits & 0x7FFFFFFF
    normal = (magnitude - (112 << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13
    # Adding one half rounds to multiples of 2**-24, which are the subnormal halves.
    shifted = value.builder.binary("fadd", value.intrinsic("fabs"), 0.5)
    finite = select(magnitude < (113 << 23), shifted.to("bitcast", "i32") & 0x7FF, normal)
    unsigned = select(magnitude > 0x7F800000, 0x7E00, finite.intrinsic("umin", 0x7C00))
    return unsigned | ((bits >> 16) & 0x8000)


def _narrowed_to_odd(value: Value) -> Value:
    """Round a float64 to odd in float32, so that a second rounding adds no error."""
    narrow = value.to("fptrunc", "float")
    kept, exact = narrow.to("fpext", "double").intrinsic("fabs"), value.intrinsic("fabs")
    toward_zero = narrow.to("bitcast", "i32") - (kept > exact).to("zext", "i32")
    inexact = value.builder.compare("one", kept, exact).to("zext", "i32")
    return (toward_zero | inexact).to("bitcast", "float")


def _saturated(value: Value, dtype: DType) -> Value:
    """Float to an integer type within int32. LLVM's saturating cast would be scalarized."""
    select = value.builder.select
    value = select(value.equals(value), value, 0.0)
    whole = select(value > dtype.lowest, value, dtype.lowest).to("fptosi", "i32")
    whole = select(value < dtype.highest, whole, dtype.highest)
    return whole if dtype.bits == 32 else whole.to("trunc", register_type(dtype))


def _saturated_wide(value: Value, dtype: DType) -> Value:
    """The same to a wider type. That is scalar, so vectors of small values go by way of int32."""
    builder, element = value.builder, register_type(dtype)

    def exact() -> Value:
        instruction = "fptosi" if dtype.kind == "int" else "fptoui"
        name = f"@llvm.{instruction}.sat.{Value(builder, element, value.lanes, '').suffix}"
        return builder.call(f"{name}.{value.suffix}", element, [value], value.lanes)

    if value.lanes == 1 or dtype is not dtypes.int64 or builder.module.target.gpu:
        return exact()
    result = builder.alloca(element, value.lanes)
    builder.branch(
        builder.any(~(value.intrinsic("fabs") < 2.0**31)),
        lambda: builder.store(exact(), result),
        lambda: builder.store(value.to("fptosi", "i32").to("sext", element), result),
    )
    return builder.load(result, element, value.lanes)


def cast(value: Value, source: DType, dtype: DType) -> Value:
    """Integers wrap. Floats truncate to integers and saturate, NaN giving zero."""
    element, signed = register_type(dtype), source.kind == "int"
    if dtype.kind == "bool":
        return value.builder.compare("une" if source.is_float else "ne", value, 0)
    if source.is_float and dtype.is_float:
        if source is dtypes.float64 and dtype is dtypes.float16:
            value = _narrowed_to_odd(value)
        elif element != value.element:
            value = value.to("fpext" if element == "double" else "fptrunc", element)
        return rounded(value, dtype)
    if dtype.is_float:
        return rounded(value.to("sitofp" if signed else "uitofp", element), dtype)
    if source.is_float and dtype.highest < 1 << 31:
        return _saturated(value, dtype)
    if source.is_float:
        return _saturated_wide(value, dtype)
    if element == value.element:
        return value
    narrower = source.kind != "bool" and dtype.bits < source.bits
    return value.to("trunc" if narrower else "sext" if signed else "zext", element)
