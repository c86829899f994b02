"""Single-precision maths as vector polynomials, where LLVM would call libm lane by lane.

The coefficients are minimax fits, lowest degree first. NaN passes through every function, since
comparisons with it are false and each clamp keeps its operand unless a comparison holds.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from kilnc.compiler.codegen.builder import Value

# exp(r) for |r| <= ln(2) / 2, with relative errors 9e-8 and 2e-9.
_EXP_SHORT = (1.0, 0.9999997, 0.49999148, 0.16667637, 0.041898098, 0.008290283)
_EXP = (1.0, 1.0, 0.49999994, 0.1666643, 0.041668005, 0.008374184, 0.0013843619)
# (log(1 + f) - f) / f**2, for 1 + f within a factor sqrt(2) of one.
_LOG = (
    *(-0.49999988, 0.33333325, -0.25001583, 0.20001975, -0.16609082),
    *(0.14181814, -0.13242985, 0.12904494, -0.07621856),
)
# Taylor series, to 2e-10: 2**r for |r| <= 1/2, and log2((1 + s) / (1 - s)) / s in s**2.
_WIDE_EXP2 = tuple(math.log(2) ** degree / math.factorial(degree) for degree in range(9))
_WIDE_LOG2 = tuple(2 / odd / math.log(2) for odd in range(1, 13, 2))
# f(x) / x as a ratio of polynomials in x**2, up to where f rounds to one.
_TANH = (
    9.0,
    (1.0, 0.13381027, 0.0034955894, 2.0609103e-05, 1.3354689e-08),
    (1.0, 0.46714342, 0.025876988, 0.0003285637, 7.7765696e-07),
)
_ERF = (
    3.95,
    (1.1283791, 0.19155033, 0.05287545, 0.0038081636, 0.00028468802, 2.025911e-06),
    (1.0, 0.5030897, 0.114559636, 0.015055093, 0.0011707267, 3.7831847e-05),
)
# The normal distribution's tail beyond x >= 0 is 1 / p(x)**16, to within 8e-8 / max(x, 1).
_TAIL = (
    *(1.0442737, 0.05207622, 0.022067893, 0.0034491045),
    *(5.642306e-06, 7.2480885e-05, -7.719312e-07, 7.1982197e-07),
)
# sin(r) / r as a polynomial in r**2, for |r| <= pi / 2, with a relative error of 6e-9.
_SINE = (1.0, -0.1666666, 0.008333065, -0.00019809474, 2.6054813e-06)
# atan(r) / r as a polynomial in r**2, for |r| <= 1, with a relative error of 2e-8.
_ARCTANGENT = (
    *(1.0, -0.33333153, 0.19993773, -0.14211056, 0.10666004),
    *(-0.075522125, 0.043211833, -0.01636791, 0.0029206877),
)
# Pi in two doubles, the first short enough that its product with a count of half turns is exact.
_PI_HIGH = math.floor(math.pi * 2**27) / 2**27
_PI = (_PI_HIGH, math.pi - _PI_HIGH + math.sin(math.pi))
_MAX_ANGLE = 2.0**23  # Beyond this, the two parts of pi are not precise enough.
_INVERSE_TWO_PI = (0x28BE60DB9391054A, 0x7F09D5F47D4D3770, 0x36D8A5664F10E410)  # Fraction bits.

# ln(2) in two parts, the first short enough that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
_LN2 = (_LN2_HIGH, _LN2_LOW)
_ROUNDER = 1.5 * 2**23  # Adding this rounds to an integer, and leaves it in the low bits.


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = result * x + coefficient
    return result


def _at_least(x: Value, low: float) -> Value:
    return x.builder.select(x < low, low, x)


def _at_most(x: Value, high: float) -> Value:
    return x.builder.select(x > high, high, x)


def _reduce(x: Value, bias: int, ln2: Sequence[float]) -> tuple[Value, Value]:
    """Range reduction: x = n * ln(2) + r. Returns r, and an integer with n + bias in low bits."""
    shifted = x * (1 / math.log(2)) + (_ROUNDER + bias)
    n = shifted - (_ROUNDER + bias)
    for part in ln2:
        x = n * -part + x
    return x, shifted.to("bitcast", "i32")


def _power_of_two(biased: Value) -> Value:
    return (biased << 23).to("bitcast", "float")


def exp(x: Value) -> Value:
    r, n = _reduce(_at_most(_at_least(x, -104.0), 89.0), 254, _LN2)
    # Two factors reach the subnormal numbers and infinity, which one exponent field cannot.
    half = (n & 0x3FF) >> 1
    return polynomial(r, _EXP) * _power_of_two(half) * _power_of_two(n - half)


def exp_negative(x: Value) -> Value:
    # An FMA's product is exact, and the error of ln(2) shows only in results too small to matter.
    ln2 = [math.log(2)] if x.builder.module.target.fused_multiply_add else _LN2
    r, n = _reduce(_at_least(x, -88.0), 127, ln2)  # At -88 the exponent field, and 2**n, are zero.
    return polynomial(r, _EXP_SHORT) * _power_of_two(n)


def _split_float(x: Value) -> tuple[Value, Value]:
    """A positive x as m * 2**n, with m within a factor sqrt(2) of one. Returns m and n."""
    select = x.builder.select
    subnormal = x < 2.0**-126
    bits = select(subnormal, x * 2.0**24, x).to("bitcast", "i32")
    exponent = x.builder.binary("ashr", bits - 0x3F3504F3, 23)  # Rounds at sqrt(1/2).
    n = exponent.to("sitofp", "float")
    return (bits - (exponent << 23)).to("bitcast", "float"), select(subnormal, n - 24.0, n)


def log(x: Value) -> Value:
    select, (mantissa, n) = x.builder.select, _split_float(x)
    f = mantissa - 1.0
    result = n * _LN2_HIGH + (n * _LN2_LOW + (polynomial(f, _LOG) * (f * f) + f))
    result = select(x < math.inf, result, x)
    return select(x.equals(0.0), -math.inf, select(x < 0.0, math.nan, result))


def power(x: Value, y: Value) -> Value:
    """C's `powf`. In doubles, so that a result that a float can hold, such as 3**2, is exact."""
    select, size = x.builder.select, x.intrinsic("fabs")
    mantissa, n = _split_float(size)
    n = select(size.equals(0.0), -math.inf, select(size < math.inf, n, size))
    mantissa, n, factor = (z.to("fpext", "double") for z in (mantissa, n, y))
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    binary_log = factor * (ratio * polynomial(ratio * ratio, _WIDE_LOG2) + n)
    binary_log = _at_most(_at_least(binary_log, -200.0), 200.0)
    rounder = _ROUNDER * 2**29 + 1023  # With the bias of a double's exponent.
    shifted = binary_log + rounder
    scale = (shifted.to("bitcast", "i64") << 52).to("bitcast", "double")
    result = polynomial(binary_log - (shifted - rounder), _WIDE_EXP2) * scale
    result = select(size.equals(1.0), 1.0, result.to("fptrunc", "float"))
    is_whole, is_even = (z.intrinsic("floor").equals(z) for z in (y, y * 0.5))
    result = select(is_whole & ~is_even, result.intrinsic("copysign", x), result)
    is_invalid = (x < 0.0) & (size < math.inf) & ~is_whole
    return select(y.equals(0.0), 1.0, select(is_invalid, math.nan, result))


def _odd_rational(x: Value, limit: float, p: Sequence[float], q: Sequence[float]) -> Value:
    magnitude = x.intrinsic("fabs")
    square = magnitude * magnitude
    ratio = magnitude * polynomial(square, p) / polynomial(square, q)
    saturated = x.builder.select(magnitude > limit, 1.0, _at_most(ratio, 1.0))
    return saturated.intrinsic("copysign", x)


def gelu(x: Value) -> Value:
    power = polynomial(x.intrinsic("fabs"), _TAIL)
    for _ in range(4):
        power = power * power
    tail = 1.0 / power
    return x * x.builder.select(x > 0.0, 1.0 - tail, tail)


def _sine(angle: Value, lead: float) -> Value:
    """sin(angle + lead * pi), from a double to a float."""
    shifted = angle * (1 / math.pi) + lead + _ROUNDER * 2**29
    half_turns = shifted - _ROUNDER * 2**29 - lead
    for part in _PI:
        angle = angle - half_turns * part
    r, sign = angle.to("fptrunc", "float"), shifted.to("bitcast", "i64").to("trunc", "i32") << 31
    return ((r * polynomial(r * r, _SINE)).to("bitcast", "i32") ^ sign).to("bitcast", "float")


def _reduce_angle(x: Value) -> Value:
    """Payne-Hanek reduction: x's exponent picks the bits of 1 / (2 pi) that matter."""
    builder, bits = x.builder, x.to("bitcast", "i32").to("zext", "i64")
    power, whole = ((bits >> 23) & 0xFF) - 150, (bits & 0x7FFFFF) | 0x800000
    high, low = (builder.select(power < 64, *_INVERSE_TWO_PI[at : at + 2]) for at in (0, 1))
    turns = (high.intrinsic("fshl", low, power) * whole).to("sitofp", "double")
    angle = turns * (2 * math.pi / 2**64) + (x - x).to("fpext", "double")  # Infinity gives NaN.
    return builder.select(x < 0.0, 0.0 - angle, angle)


def _sin_or_cos(x: Value, name: str, lead: float) -> Value:
    """sin(x + lead * pi). Huge angles are rare, and are left to the C library if there is one."""
    builder, near = x.builder, _sine(x.to("fpext", "double"), lead)
    result = builder.local(near)
    with builder.rarely(builder.any(is_huge := x.intrinsic("fabs") > _MAX_ANGLE)):
        far = _sine(_reduce_angle(x), lead) if builder.module.target.gpu else x.intrinsic(name)
        builder.store(builder.select(is_huge, far, near), result)
    return builder.load(result, "float", x.lanes)


def remainder(x: Value, y: Value) -> Value:
    """Exact in doubles while the quotient is small. The rest is left to the C library."""
    builder, (dividend, divisor) = x.builder, (z.to("fpext", "double") for z in (x, y))
    quotient = (dividend / divisor).intrinsic("trunc")
    near = (dividend - quotient * divisor).to("fptrunc", "float").intrinsic("copysign", x)
    is_exact = (quotient.intrinsic("fabs") < 2.0**24) & (y.intrinsic("fabs") < math.inf)
    result = builder.local(near)
    with builder.rarely(builder.any(~is_exact)):
        builder.store(builder.binary("frem", x, y), result)
    return builder.load(result, "float", x.lanes)


def _angle(opposite: Value, adjacent: Value) -> Value:
    """Of a right triangle, whose sides are not negative."""
    select, is_steep = opposite.builder.select, opposite > adjacent
    ratio = select(is_steep, adjacent, opposite) / select(is_steep, opposite, adjacent)
    angle = ratio * polynomial(ratio * ratio, _ARCTANGENT)
    return select(is_steep, math.pi / 2 - angle, angle)


def _other_side(x: Value) -> Value:
    return ((1.0 - x) * (x + 1.0)).intrinsic("sqrt")


def atan(x: Value) -> Value:
    one = x.builder.constant(1.0, "float", x.lanes)
    return _angle(x.intrinsic("fabs"), one).intrinsic("copysign", x)


def asin(x: Value) -> Value:
    return _angle(x.intrinsic("fabs"), _other_side(x)).intrinsic("copysign", x)


def acos(x: Value) -> Value:
    angle = _angle(_other_side(x), x.intrinsic("fabs"))
    return x.builder.select(x < 0.0, math.pi - angle, angle)


FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "exp": exp,
    "exp_negative": exp_negative,
    "log": log,
    "tanh": lambda x: _odd_rational(x, *_TANH),
    "erf": lambda x: _odd_rational(x, *_ERF),
    "gelu": gelu,
    "atan": atan,
    "asin": asin,
    "acos": acos,
    "sin": lambda x: _sin_or_cos(x, "sin", 0),
    "cos": lambda x: _sin_or_cos(x, "cos", 0.5),
}
