"""The primitives of `te` as instructions, on scalars and vectors alike."""

from __future__ import annotations

import math

from kilnc.base.dtypes import DType
from kilnc.compiler.codegen import vector_maths
from kilnc.compiler.codegen.builder import Value
from kilnc.compiler.codegen.conversions import rounded
from kilnc.compiler.codegen.libm_replacements import needs_libm, without_libm

_FLOAT_INTRINSICS = {"abs": "fabs", "round": "roundeven"}
_PREDICATES = {"less": "lt", "less_equal": "le", "equal": "eq"}


def operate(operation: str, operands: list[Value], dtype: DType, strict: bool = False) -> Value:
    """`dtype` is the operands' type. A `strict` operation is never contracted into an FMA."""
    builder = operands[0].builder
    if operation == "select":
        return builder.select(*operands)
    if operation in _PREDICATES:
        family = "o" if dtype.is_float else "s" if dtype.kind == "int" else "u"
        signless = operation == "equal" and not dtype.is_float
        return builder.compare(("" if signless else family) + _PREDICATES[operation], *operands)
    if dtype.is_float:
        return rounded(_on_floats(operation, operands, strict), dtype)
    return _on_integers(operation, operands, dtype.kind == "int")


def _on_floats(operation: str, operands: list[Value], strict: bool) -> Value:
    x, builder = operands[0], operands[0].builder
    if builder.module.target.gpu and needs_libm(operation, x):
        return without_libm(operation, operands)
    match operation:
        case "add" | "sub" | "mul":
            return builder.binary(f"f{operation}{'' if strict else ' contract'}", *operands)
        case "rem" if x.element == "float":
            return vector_maths.remainder(*builder.coerce(*operands))
        case "pow" if x.element == "float":
            return vector_maths.power(*builder.coerce(*operands))
        case "div" | "rem":
            return builder.binary(f"f{operation}", *operands)
        case "neg":
            return builder.value(x.element, x.lanes, f"fneg {x}")
        case "larger":
            return builder.select(x > operands[1], x, operands[1])
        case "min" | "max":
            return _extremum(operation, *operands)
        case _ if operation in vector_maths.FUNCTIONS:
            is_double = x.element == "double"
            return _from_libm(operation, x) if is_double else vector_maths.FUNCTIONS[operation](x)
    return x.intrinsic(_FLOAT_INTRINSICS.get(operation, operation), *operands[1:])


def _extremum(operation: str, left: Value, right: Value) -> Value:
    """Propagates NaN, whereas the hardware's min and max just return their second operand."""
    if left.name.startswith("%") and not right.name.startswith("%"):
        left, right = right, left
    builder = left.builder
    chosen = builder.select(left < right if operation == "min" else left > right, left, right)
    return builder.select(left.equals(left), chosen, left)  # Folds away for a constant.


def _from_libm(operation: str, x: Value) -> Value:
    """A float64 function calls the C library, lane by lane."""
    if operation in ("exp", "exp_negative", "log", "sin", "cos", "atan", "asin", "acos"):
        return x.intrinsic(operation.removesuffix("_negative"))
    if operation == "gelu":
        return x * 0.5 * _from_libm("erfc", x * -math.sqrt(0.5))
    result = x
    for lane in range(x.lanes):
        scalar = x.builder.call(f"@{operation}", "double", [x.builder.extract(x, lane)])
        result = scalar if x.lanes == 1 else x.builder.insert(result, scalar, lane)
    return result


def _on_integers(operation: str, operands: list[Value], signed: bool) -> Value:
    x, builder, sign = operands[0], operands[0].builder, "s" if signed else "u"
    match operation:
        case "neg":
            return 0 - x
        case "not":
            return ~x
        case "abs":
            return builder.select(x < 0, 0 - x, x) if signed else x
        case "min" | "max" | "larger":
            return x.intrinsic(sign + ("min" if operation == "min" else "max"), operands[1])
        case "shl" | "shr":
            # LLVM leaves a shift by the whole width undefined.
            count, last = operands[1], int(x.element[1:]) - 1
            if operation == "shr" and signed:
                return builder.binary("ashr", x, count.intrinsic("umin", last))
            shifted = x << count if operation == "shl" else x >> count
            return builder.select(builder.compare("ugt", count, last), 0, shifted)
        case "div" | "rem":
            # The processor traps on a zero divisor, and on the lowest number over -1.
            divisor = operands[1]
            zero = divisor.equals(0)
            special = zero | divisor.equals(-1) if signed else zero
            result = builder.binary(sign + operation, x, builder.select(special, 1, divisor))
            if operation == "rem":
                return result
            return builder.select(zero, 0, builder.select(special, 0 - x, result))
    return builder.binary(operation, *operands)
