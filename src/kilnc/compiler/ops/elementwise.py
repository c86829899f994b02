"""Elementwise operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from kilnc import te
from kilnc.base import dtypes
from kilnc.base.dims import Dim
from kilnc.base.dtypes import DType
from kilnc.compiler.ops.broadcasting import broadcast_indices, broadcast_shapes
from kilnc.te import Expr, Tensor

Operator = Callable[..., Tensor]
ELEMENTWISE: set[Operator] = set()


def elementwise(function: Callable[..., Expr], name: str | None = None) -> Operator:
    """Lifts a function of scalars to an operator on tensors, which broadcast."""

    def operator(*tensors: Tensor, **attributes: Any) -> Tensor:
        shape, requirements = broadcast_shapes(*(tensor.shape for tensor in tensors))

        def element(*at: Dim) -> Expr:
            operands = (tensor[broadcast_indices(at, shape, tensor.shape)] for tensor in tensors)
            return function(*operands, **attributes)

        return te.tabulate(shape, element, operator.__name__, requirements)

    operator.__name__ = name or function.__name__
    ELEMENTWISE.add(operator)
    return operator


def _primitive(operation: str) -> Operator:
    return elementwise(lambda *operands: te.apply(operation, *operands), operation)


add, subtract, multiply, divide = map(_primitive, ("add", "sub", "mul", "div"))
remainder, minimum, maximum = map(_primitive, ("rem", "min", "max"))
negate, absolute, floor, ceil, rint = map(_primitive, ("neg", "abs", "floor", "ceil", "round"))
sqrt, exp, log, tanh, erf = map(_primitive, ("sqrt", "exp", "log", "tanh", "erf"))
sin, cos, gelu = map(_primitive, ("sin", "cos", "gelu"))
tan, asin, acos, atan = map(_primitive, ("tan", "asin", "acos", "atan"))
shift_left, shift_right = map(_primitive, ("shl", "shr"))
less, less_equal, equal = map(_primitive, ("less", "less_equal", "equal"))
and_, or_, xor, not_ = map(_primitive, ("and", "or", "xor", "not"))
isnan, sigmoid = map(elementwise, (te.isnan, te.sigmoid))
modulo, where = elementwise(te.modulo), elementwise(te.where)


@elementwise
def cast(x: Expr, *, dtype: DType, is_explicit: bool = False) -> Expr:
    """A cast to float16 that `is_explicit` is the model's own, and survives float16 promotion."""
    return x.astype(dtype)


@elementwise
def reinterpret(x: Expr, *, dtype: DType) -> Expr:
    return te.reinterpret(x, dtype)


@elementwise
def isinf(x: Expr, *, negative: bool, positive: bool) -> Expr:
    return (te.equal(x, -math.inf) & negative) | (te.equal(x, math.inf) & positive)


@elementwise
def sign(x: Expr) -> Expr:
    return te.where(x > 0, 1, te.where(x < 0, te.const(-1, x.dtype), x))


@elementwise
def reciprocal(x: Expr) -> Expr:
    return 1 / x


@elementwise
def power(x: Expr, exponent: Expr) -> Expr:
    if x.dtype.is_integer and exponent.dtype.is_integer:
        return _integer_power(x, exponent)
    dtype = dtypes.accumulator(x.dtype) if x.dtype.is_float else dtypes.float64
    return te.power(x.astype(dtype), exponent.astype(dtype)).astype(x.dtype)


def _integer_power(x: Expr, exponent: Expr) -> Expr:
    """By repeated squaring. Past six bits of exponent, any base but 0, 1 and -1 overflows."""
    result: Expr = te.const(1, x.dtype)
    square = x
    for bit in range(6):
        result = te.where(te.equal(exponent & (1 << bit), 0), result, result * square)
        square = square * square
    vanishes = ((exponent < 0) & (abs(x) > 1)) | (te.equal(x, 0) & ~te.equal(exponent, 0))
    return te.where(vanishes, 0, result)


@elementwise
def small_power(x: Expr, *, exponent: int) -> Expr:
    result = x
    for _ in range(exponent - 1):
        result = result * x
    return result


@elementwise
def relu(x: Expr) -> Expr:
    return te.maximum(x, 0)


@elementwise
def leaky_relu(x: Expr, slope: Expr) -> Expr:
    return te.where(x < 0, x * slope, x)


@elementwise
def elu(x: Expr, *, alpha: float, gamma: float = 1.0) -> Expr:
    return te.where(x > 0, x, (te.exp(x) - 1) * alpha) * gamma


@elementwise
def hard_sigmoid(x: Expr, *, alpha: float, beta: float) -> Expr:
    return te.minimum(te.maximum(x * alpha + beta, 0), 1)


@elementwise
def softplus(x: Expr) -> Expr:
    small = te.exp(-abs(x))
    if x.dtype is not dtypes.float32:
        return te.maximum(x, 0) + te.log1p(small)
    # log(1 + s) is 2 * atanh(s / (s + 2)). For s <= 1, seven terms leave an error of 2e-8.
    ratio = small / (small + 2)
    series: Expr = te.const(0, x.dtype)
    for odd in range(13, 0, -2):
        series = series * (ratio * ratio) + 2 / odd
    return te.maximum(x, 0) + ratio * series


@elementwise
def tanh_of_softplus(x: Expr) -> Expr:
    """n / (n + 2), where n = exp(x) * (exp(x) + 2). For x > 0 both are divided by exp(2 * x)."""
    small = te.exp_negative(-abs(x))
    n = te.where(x < 0, small * (small + 2), small * 2 + 1)
    return n / (n + te.where(x < 0, 2, small * small * 2))


@elementwise
def softsign(x: Expr) -> Expr:
    return x / (abs(x) + 1)


@elementwise
def gelu_tanh(x: Expr) -> Expr:
    scale = math.sqrt(2 / math.pi)
    return x * (te.tanh(x * (x * x * (0.044715 * scale) + scale)) * 0.5 + 0.5)
