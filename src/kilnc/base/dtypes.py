"""Element types."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from kilnc.base.errors import UnsupportedError

Array = NDArray[Any]
Number = bool | int | float


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type, named as in NumPy and ml_dtypes."""

    name: str
    kind: Literal["float", "int", "uint", "bool", "code"]
    bits: int  # In memory: a bool takes a byte, and so does a code.

    def __repr__(self) -> str:
        return self.name

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_code(self) -> bool:
        """Whether it is one of `NARROW`."""
        return self.kind == "code"

    @property
    def carrier(self) -> DType:
        """The type of the number that stands for an element: this one, or uint8 for a code."""
        return uint8 if self.is_code else self

    @property
    def bytes(self) -> int:
        return self.bits // 8

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self in INTERNAL:
            return np.dtype(f"{self.kind}8")
        if hasattr(np, self.name):
            return np.dtype(self.name)
        import ml_dtypes  # Most models never need it, and loading one should be quick.

        extended: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.name))
        return extended

    @property
    def lowest(self) -> Number:
        if self.is_float:
            return -math.inf
        return -(1 << (self.bits - 1)) if self.kind == "int" else 0

    @property
    def highest(self) -> Number:
        if self.is_float:
            return math.inf
        return True if self.kind == "bool" else (1 << (self.bits - (self.kind == "int"))) - 1

    def convert(self, value: Number) -> Number:
        """`value` as this type holds it. Integers wrap; floats truncate and saturate to them."""
        if self.kind == "bool":
            return bool(value)
        if self.is_float:
            if abs(value) > sys.float_info.max:  # Python's integers have no limit.
                return math.inf if value > 0 else -math.inf
            with np.errstate(over="ignore"):
                return float(np.float64(value).astype(self.numpy))
        if isinstance(value, float):
            return 0 if math.isnan(value) else int(min(max(value, self.lowest), self.highest))
        lowest = int(self.lowest)
        return (value - lowest) % (1 << self.bits) + lowest


bool_ = DType("bool", "bool", 8)
int8, int16, int32, int64 = (DType(f"int{bits}", "int", bits) for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (DType(f"uint{bits}", "uint", bits) for bits in (8, 16, 32, 64))
float16, float32, float64 = (DType(f"float{bits}", "float", bits) for bits in (16, 32, 64))
bfloat16 = DType("bfloat16", "float", 16)
# An int8 that is known to lie within ±INT7_BOUND. Only the compiler makes these, from weights.
int7, INT7_BOUND = DType("int7", "int", 8), 64
nibble = DType("nibble", "uint", 8)  # Likewise a uint8 below 16. It exists only inside kernels.
# An int7 whose products can be added four at a time in 16 bits. See `quantize/small_weights.py`.
summable_int7, SUMMABLE_RUN = DType("summable_int7", "int", 8), 8
INTERNAL = (int7, summable_int7, nibble)

COMPUTABLE = (
    *(bool_, int8, int16, int32, int64, uint8, uint16, uint32, uint64),
    *(float16, bfloat16, float32, float64),
)

# By name, for an operator library's lists of variants.
FLOAT_TYPES = tuple(dtype.name for dtype in COMPUTABLE if dtype.is_float)
INTEGER_TYPES = tuple(dtype.name for dtype in COMPUTABLE if dtype.is_integer)
ALL_TYPES = (*FLOAT_TYPES, *INTEGER_TYPES, bool_.name)

# 8-bit floats and sub-byte types. An element is a *code*: its bits, at the low end of one byte, as
# in ml_dtypes. Kernels only move codes. `ir/layout/elements.py` converts them to and from numbers.
NARROW = tuple(
    DType(name, "code", 8)
    for name in (
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
        *("float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn", "int4", "uint4", "int2", "uint2"),
    )
)

_BY_NAME = {dtype.name: dtype for dtype in COMPUTABLE + NARROW}


TypeLike = DType | str | np.dtype[Any] | type


def as_dtype(dtype: TypeLike) -> DType:
    if isinstance(dtype, DType):
        return dtype
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(getattr(dtype, "name", dtype))
    name = name.removeprefix("torch.")
    if name not in _BY_NAME:
        known = ", ".join(known.name for known in COMPUTABLE)
        raise UnsupportedError(f"The element type {name!r} is not supported. Use one of: {known}.")
    return _BY_NAME[name]


def accumulator(dtype: DType) -> DType:
    """The type in which sums of `dtype` are formed: 16-bit floats would lose small terms."""
    return float32 if dtype.is_float and dtype.bits < 32 else dtype
