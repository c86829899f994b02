"""For a GPU, which has no libm: the maths functions that a CPU kernel calls there."""

from __future__ import annotations

import math

from kilnc.base.errors import UnsupportedError
from kilnc.compiler.codegen import vector_maths
from kilnc.compiler.codegen.builder import Value

# ln(2) in two parts, the first short enough that its product with an exponent is exact.
_LN2 = (6.93147180369123816490e-01, 1.90821492927058770002e-10)


def needs_libm(operation: str, x: Value) -> bool:
    is_double = x.element == "double" and operation in (*vector_maths.FUNCTIONS, "pow")
    return is_double or operation in ("rem", "tan")


def without_libm(operation: str, operands: list[Value]) -> Value:
    x = operands[0]
    match operation, x.element:
        case "exp" | "exp_negative", "double":
            return _exp(x)
        case "log", "double":
            return _log(x)
        case "rem", "float":  # Widened, they are never subnormal.
            doubles = (operand.to("fpext", "double") for operand in operands)
            return _remainder(*doubles).to("fptrunc", "float")
        case "tan", "float":
            return vector_maths.FUNCTIONS["sin"](x) / vector_maths.FUNCTIONS["cos"](x)
    raise UnsupportedError(f"kilnc has no {operation} of float64 for a GPU. Compute in float32.")


def _exp(x: Value) -> Value:
    select = x.builder.select
    bounded = select(x > -750.0, select(x < 710.0, x, 710.0), -750.0)
    n = (bounded * (1 / math.log(2))).intrinsic("roundeven")
    r = n * -_LN2[1] + (n * -_LN2[0] + bounded)
    result = vector_maths.polynomial(r, [1 / math.factorial(degree) for degree in range(14)])
    # Two factors reach the subnormal numbers and infinity, which one exponent field cannot.
    half = (biased := n.to("fptosi", "i64") + 2046) >> 1
    for exponent in half, biased - half:
        result = result * (exponent << 52).to("bitcast", "double")
    return select(x.equals(x), result, x)


def _log(x: Value) -> Value:
    select, is_subnormal = x.builder.select, x < 2.0**-1022
    bits = select(is_subnormal, x * 2.0**54, x).to("bitcast", "i64")
    exponent = x.builder.binary("ashr", bits - 0x3FE6A09E667F3BCD, 52)  # Rounds at sqrt(1/2).
    mantissa = (bits - (exponent << 52)).to("bitcast", "double")
    n = select(is_subnormal, exponent - 54, exponent).to("sitofp", "double")
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = ratio * vector_maths.polynomial(ratio * ratio, [2 / odd for odd in range(1, 25, 2)])
    result = select(x < math.inf, n * _LN2[0] + (n * _LN2[1] + series), x)
    return select(x.equals(0.0), -math.inf, select(x < 0.0, math.nan, result))


def _remainder(x: Value, y: Value) -> Value:
    """Long division, each step of which is exact."""
    builder, size, divisor = x.builder, x.intrinsic("fabs"), y.intrinsic("fabs")
    is_valid = (size < math.inf) & (divisor > 0.0)
    slot = builder.local(builder.select(is_valid, size, math.nan))
    with builder.forever() as break_if:
        rest = builder.load(slot, "double", x.lanes)
        break_if(~builder.any(fits := rest >= divisor))
        exponent, digits = rest.to("bitcast", "i64") & -1 << 52, divisor.to("bitcast", "i64")
        part = (exponent | (digits & (1 << 52) - 1)).to("bitcast", "double")
        part = builder.select(part > rest, part * 0.5, part)
        builder.store(builder.select(fits, rest - part, rest), slot)
    return rest.intrinsic("copysign", x)
