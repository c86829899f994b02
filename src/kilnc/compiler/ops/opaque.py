"""Operators that are no tensor expressions. Each returns a placeholder of its result's type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kilnc import te
from kilnc.base import dtypes
from kilnc.base.dims import Shape
from kilnc.base.dtypes import DType
from kilnc.compiler.ops.elementwise import Operator
from kilnc.te import Tensor

# Each sequential operator's body: (a `LoopBuilder`, the result, *operands, **attributes).
SEQUENTIAL: dict[Operator, Callable[..., None]] = {}


def control() -> Tensor:
    """A branch or a loop: see `graph/regions.py`."""
    return te.placeholder((), dtypes.bool_)


def result(region: Tensor, *, index: int, shape: Shape, dtype: DType) -> Tensor:
    """One of the values that come out of a branch or a loop."""
    return te.placeholder(shape, dtype)


def sequential(
    shape_of: Callable[..., Shape], keeps_type: bool = False
) -> Callable[[Callable[..., None]], Operator]:
    """Makes an operator from a function that writes its loops.

    The result holds int64 indices, unless it `keeps_type` of the first operand. `shape_of`
    takes the operands and the attributes, and its shape must show any dynamic attribute.
    """

    def decorate(body: Callable[..., None]) -> Operator:
        def operator(*tensors: Tensor, **attributes: Any) -> Tensor:
            dtype = tensors[0].dtype if keeps_type else dtypes.int64
            return te.placeholder(shape_of(*tensors, **attributes), dtype, body.__name__)

        operator.__name__ = body.__name__
        SEQUENTIAL[operator] = body
        return operator

    return decorate
