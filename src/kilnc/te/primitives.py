"""The scalar operations, and what each means on known numbers.

Constant folding uses these meanings, and generated code agrees with them. Integer arithmetic
wraps, integer division truncates and gives zero for a zero divisor, and `min` and `max` keep NaN.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kilnc.base.dtypes import DType, Number

FLOATS = frozenset({"float"})
INTEGERS = frozenset({"int", "uint"})
BITS = INTEGERS | {"bool"}
NUMBERS = FLOATS | INTEGERS
ANY = NUMBERS | BITS


@dataclass(frozen=True)
class Primitive:
    kinds: frozenset[str]  # Of the operands.
    meaning: Callable[..., Any]
    cost: int = 1  # In vector instructions, roughly.
    symbol: str = ""
    compares: bool = False


def _divide(left: Number, right: Number) -> Any:
    if isinstance(left, float):
        return np.divide(left, right)
    quotient = abs(left) // abs(right) if right else 0
    return quotient if (left < 0) == (right < 0) else -quotient


def _remainder(left: Number, right: Number) -> Any:
    if isinstance(left, float):
        return np.fmod(left, right)
    return left - _divide(left, right) * right if right else 0


def _passing_nan(choose: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda left, right: right if right != right else choose(left, right)


def _shift(count: int) -> int:
    return count if 0 <= count < 64 else 64


def _gelu(x: float) -> float:
    return 0.5 * x * math.erfc(-x / math.sqrt(2))


PRIMITIVES = {
    "add": Primitive(NUMBERS, operator.add, symbol="+"),
    "sub": Primitive(NUMBERS, operator.sub, symbol="-"),
    "mul": Primitive(NUMBERS, operator.mul, symbol="*"),
    "div": Primitive(NUMBERS, _divide, 6, symbol="/"),
    "rem": Primitive(NUMBERS, _remainder, 40),
    "min": Primitive(ANY, _passing_nan(min)),
    "max": Primitive(ANY, _passing_nan(max)),
    # A `max` that may drop NaN, and so takes one instruction.
    "larger": Primitive(NUMBERS, max),
    "neg": Primitive(NUMBERS, operator.neg),
    "abs": Primitive(NUMBERS, abs),
    "and": Primitive(BITS, operator.and_, symbol="&"),
    "or": Primitive(BITS, operator.or_, symbol="|"),
    "xor": Primitive(BITS, operator.xor, symbol="^"),
    # A count below zero, or of the type's width or more, shifts every bit out.
    "shl": Primitive(INTEGERS, lambda x, count: x << _shift(count), symbol="<<"),
    "shr": Primitive(INTEGERS, lambda x, count: x >> _shift(count), symbol=">>"),
    "not": Primitive(BITS, lambda x: not x if isinstance(x, bool) else ~x),
    "less": Primitive(ANY, operator.lt, symbol="<", compares=True),
    "less_equal": Primitive(ANY, operator.le, symbol="<=", compares=True),
    "equal": Primitive(ANY, operator.eq, symbol="==", compares=True),
    "select": Primitive(ANY, lambda condition, then, otherwise: then if condition else otherwise),
    "cast": Primitive(ANY, lambda x: x),
    "floor": Primitive(FLOATS, np.floor),
    "ceil": Primitive(FLOATS, np.ceil),
    "round": Primitive(FLOATS, np.rint),
    "sqrt": Primitive(FLOATS, np.sqrt, 8),
    "exp": Primitive(FLOATS, np.exp, 16),
    # For an operand of at most zero. Results below the smallest normal number may become zero.
    "exp_negative": Primitive(FLOATS, np.exp, 12),
    "log": Primitive(FLOATS, np.log, 24),
    "tanh": Primitive(FLOATS, np.tanh, 20),
    "erf": Primitive(FLOATS, math.erf, 22),
    "gelu": Primitive(FLOATS, _gelu, 20),
    "sin": Primitive(FLOATS, np.sin, 24),
    "cos": Primitive(FLOATS, np.cos, 24),
    "tan": Primitive(FLOATS, np.tan, 200),
    "asin": Primitive(FLOATS, np.arcsin, 200),
    "acos": Primitive(FLOATS, np.arccos, 200),
    "atan": Primitive(FLOATS, np.arctan, 200),
    "pow": Primitive(FLOATS, np.power, 100),
}


def evaluate(operation: str, operands: list[Number], dtype: DType) -> Number:
    with np.errstate(all="ignore"):
        result = PRIMITIVES[operation].meaning(*operands)
    return dtype.convert(result.item() if isinstance(result, np.generic) else result)
