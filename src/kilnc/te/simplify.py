"""Constructors that check types and simplify as they build.

Floating-point rules are only those that hold for every value, NaN and -0.0 included. Arithmetic
on sizes stays symbolic, which is how an exporter's shape computations fold away.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from kilnc.base import dims, dtypes
from kilnc.base.dims import Condition, Dim, Polynomial
from kilnc.base.dtypes import DType, Number, TypeLike
from kilnc.base.errors import ExpressionError, UnsupportedError
from kilnc.te import primitives
from kilnc.te.expr import (
    Apply,
    Const,
    Expr,
    Guard,
    IndexValue,
    Intrinsic,
    Load,
    Lookup,
    Operand,
    Source,
)

# Larger constants, such as a slice's "to the end", could overflow in a product with a size.
_LARGEST_SYMBOLIC = 1 << 40


def const(value: Number, dtype: TypeLike) -> Const:
    dtype = dtypes.as_dtype(dtype)
    value = dtype.convert(value.item() if isinstance(value, np.generic) else value)
    return Const(math.nan if value != value else value, dtype, repr(value))


def index_value(index: Dim) -> Expr:
    return const(index, dtypes.int64) if isinstance(index, int) else IndexValue(index)


def as_dim(value: Expr) -> Dim | None:
    """The size or index that an integer expression equals, if it reads no data."""
    match value:
        case IndexValue(index):
            return index
        case Const(int(number), dtype) if dtype.is_integer:
            return number
        case Apply("cast", (IndexValue(index),), dtypes.int32):
            return index
    return None


def is_index(value: Operand) -> bool:
    """Whether it is a whole number with no type of its own: an index, a size or a literal."""
    if isinstance(value, Expr):
        return value.dtype is dtypes.int64 and isinstance(value, IndexValue | Const)
    return isinstance(value, int | np.integer | Polynomial) and not isinstance(value, bool)


def as_expr(value: Operand, like: DType | None = None) -> Expr:
    """Numbers and indices take the type of what they are combined with."""
    if isinstance(value, Polynomial | IndexValue):
        index = IndexValue(value) if isinstance(value, Polynomial) else value
        return cast(index, like) if like and like is not dtypes.bool_ else index
    if isinstance(value, Condition):
        return guard(value, True, False)
    if isinstance(value, Const) and like and is_index(value):
        value = value.value
    if isinstance(value, Expr):
        return value
    if isinstance(value, np.generic):
        value = value.item()
    if not isinstance(value, bool | int | float):
        hint = " Index it to get an element." if isinstance(value, Source) else ""
        given = type(value).__name__
        raise ExpressionError(f"Expected a number or an expression, not a {given}.{hint}")
    like = like or {bool: dtypes.bool_, int: dtypes.int64, float: dtypes.float32}[type(value)]
    if not like.is_float and like.convert(value) != value:
        raise ExpressionError(f"{like} cannot hold {value}. Convert with astype first.")
    return const(value, like)


def unify(*values: Operand) -> tuple[Expr, ...]:
    typed = [value.dtype for value in values if isinstance(value, Expr) and not is_index(value)]
    like = next(iter(typed), None)
    if like is None and any(isinstance(value, float | np.floating) for value in values):
        like = dtypes.float32
    elif like is None and any(map(is_index, values)):
        like = dtypes.int64
    indexed = any(isinstance(value, Polynomial | IndexValue) for value in values)
    if indexed and like and like.is_integer and like.bits < 64:  # It could not hold the index.
        like = dtypes.int64
        values = tuple(cast(value, like) if isinstance(value, Expr) else value for value in values)
    operands = tuple(as_expr(value, like) for value in values)
    if any(operand.dtype is not operands[0].dtype for operand in operands):
        types = " and ".join(operand.dtype.name for operand in operands)
        raise ExpressionError(f"Operands of types {types} do not match. Convert one with astype.")
    return operands


def apply(operation: str, *values: Operand, strict: bool = False) -> Expr:
    if all(isinstance(value, Expr) and value.dtype is dtypes.bool_ for value in values):
        operation = {"add": "or", "mul": "and"}.get(operation, operation)
    primitive = primitives.PRIMITIVES[operation]
    operands = unify(*values)
    if primitive.kinds is primitives.FLOATS and all(map(is_index, operands)):
        operands = tuple(cast(operand, dtypes.float32) for operand in operands)
    if operands[0].dtype.kind not in primitive.kinds:
        raise ExpressionError(
            f"{operation} is not defined for {operands[0].dtype}. Convert with astype."
        )
    dtype = dtypes.bool_ if primitive.compares else operands[0].dtype
    known = [operand.value for operand in operands if isinstance(operand, Const)]
    if len(known) == len(operands):
        return const(primitives.evaluate(operation, known, dtype), dtype)
    for rule in (_on_indices, _drop_neutral_operand):
        if (result := rule(operation, operands)) is not None:
            return result
    return Apply(operation, operands, dtype, strict and dtype.is_float)


_INDEX_ARITHMETIC: dict[str, Callable[..., Dim]] = {
    "add": lambda left, right: left + right,
    "sub": lambda left, right: left - right,
    "mul": lambda left, right: left * right,
    "neg": lambda value: -value,
    "min": dims.minimum,
    "max": dims.maximum,
}
INDEX_COMPARISONS: dict[str, Callable[[Dim, Dim], Condition]] = {
    "less": lambda left, right: dims.at_least(right, left + 1),
    "less_equal": lambda left, right: dims.at_least(right, left),
    "equal": dims.equal,
}


def _on_indices(operation: str, operands: tuple[Expr, ...]) -> Expr | None:
    """int64(n) * 2  ->  int64(2*n);  int64(n) == -1  ->  false"""
    indices = [index for index in map(as_dim, operands) if index is not None]
    if len(indices) < len(operands):
        return None
    if operation in INDEX_COMPARISONS:
        holds = INDEX_COMPARISONS[operation](*indices)
        return const(holds.always, dtypes.bool_) if holds.always or holds.never else None
    if any(isinstance(index, int) and abs(index) > _LARGEST_SYMBOLIC for index in indices):
        return None
    dtype = operands[0].dtype
    if operation in _INDEX_ARITHMETIC:
        return cast(index_value(_INDEX_ARITHMETIC[operation](*indices)), dtype)
    value, *others = indices
    above, below = dims.maximum(value, 0), dims.maximum(-value, 0)
    if operation in ("div", "rem") and dims.is_nonnegative(*others) and not dims.varies(*others):
        divide = dims.floordiv if operation == "div" else dims.mod  # On each side, to truncate.
        return cast(index_value(divide(above, *others) - divide(below, *others)), dtype)
    return cast(index_value(above + below), dtype) if operation == "abs" else None


def _drop_neutral_operand(operation: str, operands: tuple[Expr, ...]) -> Expr | None:
    """x * 1  ->  x. A float's x + 0.0 stays, since it turns -0.0 into 0.0."""
    match operation, operands:
        case ("mul", (x, Const(1)) | (Const(1), x)) | ("div", (x, Const(1))):
            return x
        case "add", (x, Const(0, _, "0" | "-0.0")) | (Const(0, _, "0" | "-0.0"), x):
            return x
        case "sub", (x, Const(0, _, "0" | "0.0")):
            return x
        case "and", (x, Const(True, dtypes.bool_)) | (Const(True, dtypes.bool_), x):
            return x
        case "and", (_, Const(False, dtypes.bool_) as x) | (Const(False, dtypes.bool_) as x, _):
            return x
        case "not", (Apply("not", (x,)),):
            return x
    return None


def cast(value: Expr, dtype: DType) -> Expr:
    match value:
        case _ if value.dtype is dtype:
            return value
        case _ if codes := [one for one in (value.dtype, dtype) if one.is_code]:
            raise UnsupportedError(f"Kernels cannot compute with {codes[0]}. Use a wider type.")
        case Const(number):
            return const(number, dtype)
        case Apply("cast", (IndexValue() as index,), dtypes.int32) if dtype is dtypes.int64:
            return index
    return Apply("cast", (value,), dtype, False)


def select(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    if condition.dtype is not dtypes.bool_:
        raise ExpressionError(f"A condition must be bool, not {condition.dtype}.")
    then, otherwise = unify(then, otherwise)
    if isinstance(condition, Const) or then is otherwise:
        return otherwise if isinstance(condition, Const) and not condition.value else then
    return Apply("select", (condition, then, otherwise), then.dtype, False)


def guard(condition: Condition, then: Operand, otherwise: Operand) -> Expr:
    then, otherwise = unify(then, otherwise)
    if condition.always or condition.never or then is otherwise:
        return otherwise if condition.never else then
    return Guard(condition, then, otherwise, then.dtype)


def lookup(value: Expr, extent: Dim, wraps: bool = True) -> Dim:
    """`value` as an index below `extent`. The check is left out only where it provably passes."""
    if not value.dtype.is_integer:
        raise ExpressionError(f"An index must be an integer, not {value.dtype}.")
    if (index := as_dim(value)) is not None:
        for candidate in (index, index + extent * wraps):
            if dims.is_within(candidate, extent):
                return candidate
    if value.dtype is dtypes.uint64:  # A huge one must not pass for a negative one.
        value = apply("min", value, dtypes.int64.highest)
    return Lookup(cast(value, dtypes.int64), extent, wraps).dim


def clip_limit(index: Lookup) -> Expr | None:
    """The upper limit of an index that is clipped to its axis. It fails only on an empty one."""
    match index.value:
        case Apply("cast", (Apply("min", (Apply("max", (_, Const(0))), limit)),)):
            last = as_dim(limit)
            if last is not None and (
                last == index.extent - 1 or dims.is_within(last, index.extent)
            ):
                return cast(limit, index.value.dtype)
    return None


def intrinsic(name: str, operands: tuple[Expr, ...], dtype: DType) -> Expr:
    match name, operands:
        case "reinterpret", (Const(number, source),):
            bits = np.array(number, source.carrier.numpy)
            return const(bits.view(dtype.carrier.numpy).item(), dtype)
    return Intrinsic(name, operands, dtype)


def rebuild(node: Apply, operands: tuple[Expr, ...], strict: bool) -> Expr:
    """The operation of `node` on other operands."""
    if node.operation == "cast":
        return cast(operands[0], node.dtype)
    if node.operation == "select":
        return select(*operands)
    pairs = zip(operands, node.operands, strict=True)
    if all(x is old or (type(x) is type(old) is Load and x.dtype is old.dtype) for x, old in pairs):
        # As in most unrolled copies. No rule applies now that did not before.
        return Apply(node.operation, operands, node.dtype, strict and node.dtype.is_float)
    return apply(node.operation, *operands, strict=strict)
