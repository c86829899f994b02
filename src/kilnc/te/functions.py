"""The functions that expressions are written with, apart from reductions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from kilnc.base import dims, dtypes
from kilnc.base.dims import Atom, Condition, Dim
from kilnc.base.dtypes import DType, TypeLike
from kilnc.base.errors import ExpressionError
from kilnc.te import rewrite, simplify
from kilnc.te.expr import Apply, Expr, Guard, Lookup, Operand


def _function(operation: str) -> Callable[..., Expr]:
    return lambda *operands: simplify.apply(operation, *operands)


minimum, maximum, equal, fmod = map(_function, ("min", "max", "equal", "rem"))
floor, ceil, rint, sqrt = map(_function, ("floor", "ceil", "round", "sqrt"))
exp, exp_negative, log, tanh = map(_function, ("exp", "exp_negative", "log", "tanh"))
erf, gelu, sin, cos, absolute = map(_function, ("erf", "gelu", "sin", "cos", "abs"))


def cast(value: Operand, dtype: TypeLike) -> Expr:
    if isinstance(value, int | float):
        return simplify.const(value, dtype)
    return simplify.as_expr(value).astype(dtype)


def reinterpret(value: Expr, dtype: DType) -> Expr:
    """The same bits as another type."""
    if value.dtype.bits != dtype.bits:
        raise ExpressionError(f"Cannot reinterpret {value.dtype} as {dtype}: their widths differ.")
    return simplify.intrinsic("reinterpret", (value,), dtype)


def isnan(value: Expr) -> Expr:
    return value != value


def isinf(value: Expr) -> Expr:
    return abs(value) == math.inf if value.dtype.is_float else isnan(value)


def clip(value: Operand, low: Operand, high: Operand) -> Expr:
    return minimum(maximum(value, low), high)


def sigmoid(value: Expr) -> Expr:
    small = exp_negative(-abs(value))
    return where(value < 0, small, 1) / (small + 1)


def log1p(value: Expr) -> Expr:
    """log(1 + value), with the rounding of that sum divided out again."""
    total = simplify.apply("add", value, 1, strict=True)
    rounded = simplify.apply("sub", total, 1, strict=True)
    return where((rounded == 0) | (value == math.inf), value, log(total) * (value / rounded))


def divide(left: Operand, right: Operand) -> Expr:
    """Integer data truncates. Indices have no type to keep, so theirs is a true quotient."""
    if simplify.is_index(left) and simplify.is_index(right):
        left = cast(left, dtypes.float32)
    return simplify.apply("div", left, right)


def _as_sizes(value: Expr, divisor: Expr) -> tuple[Dim, Dim] | None:
    """The operands as `Dim`s, if the division can stay symbolic."""
    top, bottom = simplify.as_dim(value), simplify.as_dim(divisor)
    if top is None or bottom is None or value.dtype is not dtypes.int64:
        return None
    return (top, bottom) if dims.is_nonnegative(bottom) and not dims.varies(bottom) else None


def _signs_differ(rest: Expr, divisor: Expr) -> Expr:
    return (rest != 0) & ((rest < 0) ^ (divisor < 0))


def floor_divide(left: Operand, right: Operand) -> Expr:
    value, divisor = simplify.unify(left, right)
    if sizes := _as_sizes(value, divisor):
        return simplify.index_value(dims.floordiv(*sizes))
    dtype, wide = value.dtype, dtypes.accumulator(value.dtype)
    value, divisor = value.astype(wide), divisor.astype(wide)
    rest, quotient = fmod(value, divisor), simplify.apply("div", value, divisor)
    if dtype.is_float:  # The quotient itself may have been rounded up to a whole number.
        quotient = where(divisor == 0, quotient, rint((value - rest) / divisor))
    return where(_signs_differ(rest, divisor), quotient - 1, quotient).astype(dtype)


def modulo(left: Operand, right: Operand) -> Expr:
    """The remainder that has the divisor's sign."""
    value, divisor = simplify.unify(left, right)
    if sizes := _as_sizes(value, divisor):
        return simplify.index_value(dims.mod(*sizes))
    rest = fmod(value, divisor)
    return where(_signs_differ(rest, divisor), rest + divisor, rest)


def power(left: Operand, right: Operand) -> Expr:
    base, exponent = simplify.unify(left, right)
    if base.dtype.is_float and not (type(right) is int and 0 <= right <= 4):
        return simplify.apply("pow", base, exponent)
    if type(right) is not int or right < 0:
        raise ExpressionError(f"An integer's exponent must be 0 or more, not {right}. Use floats.")
    if right <= 1:
        return base if right else simplify.const(1, base.dtype)
    half = power(base.astype(dtypes.accumulator(base.dtype)), right // 2)
    return (half * half * power(base.astype(half.dtype), right % 2)).astype(base.dtype)


def where(condition: Operand, then: Operand, otherwise: Operand) -> Expr:
    """`then` or `otherwise`. If `condition` tests indices, the other may be out of bounds."""
    then, otherwise = simplify.unify(then, otherwise)
    condition = simplify.as_expr(condition)
    if (by_index := _as_condition(condition)) is not None:
        return simplify.guard(by_index, then, otherwise)
    match condition:
        case Apply("not", (opposite,)) if _tests_an_index(opposite):
            return where(opposite, otherwise, then)
        case Apply("and" | "or" as operation, (first, second)) if _tests_an_index(condition):
            first, second = (first, second) if _tests_an_index(first) else (second, first)
            if operation == "and":
                return where(first, where(second, then, otherwise), otherwise)
            return where(first, then, where(second, then, otherwise))
    if condition.dtype is not dtypes.bool_:
        raise ExpressionError(
            f"A condition must be bool, not {condition.dtype}. Compare it with 0."
        )
    return simplify.select(condition, _only_if(condition, then), _only_if(~condition, otherwise))


def _as_condition(condition: Expr) -> Condition | None:
    match condition:
        case Guard(holds, then, otherwise) if (str(then), str(otherwise)) == ("True", "False"):
            return holds
        case Apply("and", operands):
            first, second = map(_as_condition, operands)
            return None if first is None or second is None else first & second
        case Apply(operation, operands) if operation in simplify.INDEX_COMPARISONS:
            left, right = map(simplify.as_dim, operands)
            if left is not None and right is not None:
                return simplify.INDEX_COMPARISONS[operation](left, right)
    return None


def _tests_an_index(condition: Expr) -> bool:
    if isinstance(condition, Apply) and condition.operation in ("and", "or", "not"):
        return any(map(_tests_an_index, condition.operands))
    return _as_condition(condition) is not None


def _only_if(condition: Expr, value: Expr) -> Expr:
    """A select evaluates both sides, so lookups on the side not taken must read element zero."""
    lookups: dict[Atom, Dim] = {}
    found = (atom for atom in value.atoms - condition.atoms if isinstance(atom, Lookup))
    for atom in sorted(found, key=lambda atom: len(atom.atoms)):
        index = rewrite.substitute(atom.value, lookups)
        if simplify.clip_limit(atom) is None:
            index = simplify.select(condition, index, 0)
        lookups[atom] = simplify.lookup(index, atom.extent, atom.wraps)
    return rewrite.substitute(value, lookups)


def choose(index: Dim, options: Sequence[Operand]) -> Expr:
    """`options[index]`, for an index in range."""
    *leading, result = simplify.unify(*options)
    for position, option in reversed(list(enumerate(leading))):
        result = simplify.guard(dims.at_least(position, index), option, result)
    return result
