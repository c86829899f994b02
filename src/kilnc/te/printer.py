"""Expressions as text. The text says everything about them: the kernel cache keys on it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from kilnc.base import dtypes
from kilnc.te.expr import (
    Apply,
    Const,
    Expr,
    Guard,
    IndexValue,
    Intrinsic,
    Load,
    Parameter,
    Put,
    Reduce,
)
from kilnc.te.primitives import PRIMITIVES
from kilnc.te.rewrite import walk

REDUCTION_NAMES = {"add": "sum", "mul": "prod"}


def format_expression(root: Expr) -> str:
    """An operation used twice is named where it first appears: `(t0 := a + b) * t0`."""
    return _Printer(Counter(child for node in walk(root) for child in node.children)).show(root)


@dataclass
class _Printer:
    uses: Counter[Expr]
    names: dict[Expr, str] = field(default_factory=dict)

    def show(self, node: Expr, nested: bool = False) -> str:
        if node in self.names:
            return self.names[node]
        text, infix = self.spell(node)
        if self.uses[node] > 1 and node.children:
            self.names[node] = f"t{len(self.names)}"
            return f"({self.names[node]} := {text})"
        return f"({text})" if infix and nested else text

    def spell(self, node: Expr) -> tuple[str, bool]:
        show = self.show
        match node:
            case Const(_, dtype, text):
                plain = dtype in (dtypes.float32, dtypes.int64, dtypes.bool_)
                return text if plain else f"{dtype}({text})", False
            case Parameter(name):
                return name, False
            case IndexValue(index):
                return f"index({index})", False
            case Load(source, indices, dtype):
                text = f"{source.name}[{', '.join(map(str, indices))}]"
                return text if dtype is source.dtype else f"word at {text}", False
            case Intrinsic(name, operands):
                return f"{name}({', '.join(map(show, operands))})", False
            case Apply(operation, operands, dtype, strict):
                if (symbol := PRIMITIVES[operation].symbol) and not strict:
                    return f" {symbol} ".join(show(operand, True) for operand in operands), True
                name = dtype.name if operation == "cast" else "strict_" * strict + operation
                return f"{name}({', '.join(map(show, operands))})", False
            case Guard(condition, then, otherwise):
                return f"{show(then, True)} if {condition} else {show(otherwise, True)}", True
            case Reduce(combiner, body, axes, _, strict):
                name = "strict_" * strict + REDUCTION_NAMES.get(combiner.name, str(combiner))
                ranges = ", ".join(f"{axis} < {axis.extent}" for axis in axes)
                return f"{name}({show(body)} for {ranges})", False
            case Put(place, value):
                return f"{show(place)} <- {show(value)}", True
        raise TypeError(type(node))
