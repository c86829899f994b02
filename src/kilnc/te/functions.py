"""The functions that expressions are written with."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kilnc import dims
from kilnc.dims import Condition, Dim, Variable
from kilnc.errors import ExpressionError
from kilnc.te import simplify
from kilnc.te.expr import Apply, Expr, Load, Operand, Reduce
from kilnc.te.primitives import PRIMITIVES
from kilnc.te.rewrite import walk

Reducer = Callable[[Operand, "Dim | Sequence[Dim]"], Expr]


def _function(operation: str) -> Callable[..., Expr]:
    return lambda *operands: simplify.apply(operation, *operands)


minimum, maximum, equal, remainder = map(_function, ("min", "max", "equal", "rem"))
floor, ceil, rint, sqrt, power = map(_function, ("floor", "ceil", "round", "sqrt", "pow"))
exp, exp_negative, log, tanh = map(_function, ("exp", "exp_negative", "log", "tanh"))
erf, gelu, sin, cos = map(_function, ("erf", "gelu", "sin", "cos"))


def isnan(value: Expr) -> Expr:
    return ~equal(value, value)


def log1p(value: Expr) -> Expr:
    """log(1 + value) for a finite value, with the rounding of that sum divided out again."""
    total = simplify.apply("add", value, 1, strict=True)
    rounded = simplify.apply("sub", total, 1, strict=True)
    return where(equal(rounded, 0), value, log(total) * (value / rounded))


def where(condition: Expr | Condition | bool, then: Operand, otherwise: Operand) -> Expr:
    """Choose by data, evaluating both sides, or by index, evaluating only the chosen one."""
    if isinstance(condition, Condition):
        return simplify.guard(condition, then, otherwise)
    return simplify.select(simplify.as_expr(condition), then, otherwise)


def choose(index: Dim, options: Sequence[Operand]) -> Expr:
    """`options[index]`, for an index in range."""
    *leading, result = simplify.unify(*options)
    for position, option in reversed(list(enumerate(leading))):
        result = simplify.guard(dims.at_least(position, index), option, result)
    return result


def _reducer(operation: str) -> Reducer:
    def reduce(value: Operand, axis: Dim | Sequence[Dim]) -> Expr:
        body = simplify.as_expr(value)
        if body.dtype.kind not in PRIMITIVES[operation].kinds:
            raise ExpressionError(f"{operation} is not defined for {body.dtype}.")
        axes = tuple(map(_variable_of, axis if isinstance(axis, Sequence) else [axis]))
        if not axes:
            return body
        return Reduce(operation, body, axes, body.dtype, False)

    return reduce


def _variable_of(index: Dim) -> Variable:
    variables = [atom for atom in dims.atoms(index) if isinstance(atom, Variable)]
    if len(variables) != 1:
        raise ExpressionError(f"Cannot reduce over {index}: it is not from te.reduce_axis.")
    return variables[0]


sum, prod, max, min, largest = map(_reducer, ("add", "mul", "max", "min", "larger"))


def factors(term: Expr) -> tuple[Load, Load] | None:
    """The two accesses that `term` multiplies, perhaps after converting them."""
    if not isinstance(term, Apply) or term.operation != "mul":
        return None
    left, right = (
        x.operands[0] if isinstance(x, Apply) and x.operation == "cast" else x
        for x in term.operands
    )
    if isinstance(left, Load) and isinstance(right, Load) and left is not right:
        return left, right
    return None


def cost(value: Expr) -> int:
    """About how many vector instructions one evaluation takes."""
    total = 0
    for node in walk(value):
        operation = getattr(node, "operation", None)
        total += PRIMITIVES[operation].cost if operation else bool(node.own_dims)
    return total
