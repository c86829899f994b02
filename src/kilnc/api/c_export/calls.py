"""What the library's functions share: the runtime's table, and evaluating sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from kilnc.base import dims
from kilnc.compiler.codegen.builder import Builder, Value
from kilnc.compiler.codegen.indices import IndexEmitter
from kilnc.runtime import abi

Evaluator = Callable[[Any], Value]  # Of an encoded size.


def runtime_function(builder: Builder, function: abi.Runtime) -> Value:
    return builder.load(builder.symbol(abi.TABLE_SYMBOL).word(function), "ptr")


def size_evaluator(builder: Builder, array: Value, names: Sequence[str]) -> Evaluator:
    """A function from an encoded size to its value: -1 if it uses a symbol outside `names`."""
    indices, symbols = (
        IndexEmitter(builder, saturate=True),
        [dims.Symbol(name, 1) for name in names],
    )
    for at, symbol in enumerate(symbols):
        indices.bind(symbol, builder.load(array.word(at)))

    def value_of(encoded: Any) -> Value:
        size = dims.decode(encoded, symbols)
        if not set(dims.symbols([size])) <= set(symbols):
            return builder.constant(-1)
        return indices(size).intrinsic("smax", 0)

    return value_of
