"""Keeps OpenVINO from giving wrong integers.

Its CPU plugin holds int64 in 32 bits, and divides and reduces integers in float32. So a region with
a wider constant is refused, and each call checks its inputs, and an extra output that tells whether
some intermediate value was too large.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import openvino
from openvino import opset13 as ops
from openvino.utils.node_factory import NodeFactory

_MAX_INT32 = 2**31 - 1
_MAX_ESTIMATE = 0.98 * _MAX_INT32  # Leaves room for the rounding of a floating-point estimate.
_MAX_EXACT = 2**24  # In float32.

# Operations whose result may wrap, with the positions of their operands that are values.
_GROWING = {
    **dict.fromkeys(("Add", "Subtract", "Multiply", "Power"), (0, 1)),
    **dict.fromkeys(("CumSum", "ReduceProd"), (0,)),
    **dict.fromkeys(("ScatterElementsUpdate", "ScatterNDUpdate"), (0, 2)),
}
_PRODUCTS = ("MatMul", "Einsum")
_IN_FLOAT = ("Divide", "Mod", "FloorMod", "Power", "Clamp", "TopK", "Reduce", *_PRODUCTS)
_MOVING = ("Concat", "Reshape", "Squeeze", "Unsqueeze", "Broadcast", "Identity")
# Operands that mean the same when they are saturated, such as the end of a slice.
_BOUNDS = {
    "Slice": (1, 2),
    "StridedSlice": (1, 2),
    "Loop": (0,),
    "NonMaxSuppression": (2,),
}


class IntegerGuard:
    def __init__(self, model: Any) -> None:
        """Adds an output to `model` if it needs one. Raises if it cannot be guarded."""
        self._saturates = [_is_bound(parameter) for parameter in model.get_parameters()]
        self._outputs = len(model.outputs)
        if shares := list(_shares_of_limits(model)):
            flat = [ops.reshape(share, [-1], False) for share in shares]
            # All may be empty. Up to 2026.0, OpenVINO takes a concatenation of two for two scalars.
            zero = ops.constant(np.zeros(1, np.float32))
            joined = ops.concat([zero, *flat, zero], 0)
            model.add_results([ops.result(ops.reduce_max(ops.abs(joined), [0]))])

    def inputs(self, names: list[str], arrays: list[Any]) -> Iterator[Any]:
        for name, array, saturates in zip(names, arrays, self._saturates, strict=True):
            if array.dtype != np.int64 or not _is_wide(array):
                yield array
            elif saturates:
                yield np.asarray(np.clip(array, -_MAX_INT32, _MAX_INT32))
            else:
                raise _too_large(f"{name!r} has a value beyond 32 bits")

    def outputs(self, results: tuple[Any, ...]) -> tuple[Any, ...]:
        if len(results) > self._outputs and results[-1] >= 1:
            raise _too_large("An integer exceeds 32 bits, or 24 in a division or a reduction")
        return results[: self._outputs]


def _too_large(problem: str) -> OverflowError:
    return OverflowError(f"{problem}, which OpenVINO gets wrong. Use another backend.")


def _is_wide(array: Any) -> bool:
    return bool(array.max(initial=0) > _MAX_INT32 or array.min(initial=0) < -_MAX_INT32)


def _is_bound(node: Any, clamps: str = "") -> bool:
    """Whether its values are only used as bounds. `clamps` names one more such use."""
    for use in node.output(0).get_target_inputs():
        kind = (user := use.get_node()).get_type_name()
        is_moved = kind in _MOVING or (kind == "Convert" and _type(user) == openvino.Type.i64)
        if not (
            kind == clamps
            or use.get_index() in _BOUNDS.get(kind, ())
            or (is_moved and _is_bound(user, clamps))
        ):
            return False
    return True


def _type(node: Any) -> Any:
    return node.get_output_element_type(0) if node.get_output_size() else None


def _shares_of_limits(model: Any) -> Iterator[Any]:
    """Each value that might be too large, as a float, divided by the most that it may be."""
    for node in model.get_ordered_ops():
        kind, operands = node.get_type_name(), node.input_values()
        is_int64 = _type(node) == openvino.Type.i64
        if any(list(_shares_of_limits(body)) for body in _bodies(node)):
            raise _too_large(f"Integers inside {node.friendly_name!r} might exceed 32 bits")
        if is_int64 and kind == "Constant" and _is_wide(values := node.get_data()):
            is_too_low, is_too_high = values.min() < -_MAX_INT32, values.max() > _MAX_INT32
            clamps = "Minimum" * (not is_too_low) + "Maximum" * (not is_too_high)
            if not _is_bound(node, clamps):
                raise _too_large(f"The constant {node.friendly_name!r} is beyond 32 bits")
        if is_int64 and kind in ("Convert", "ConvertLike"):
            if operands[0].get_element_type().is_real():
                yield _share(operands[0], _MAX_ESTIMATE)
        elif is_int64 and kind in _GROWING and _accumulates(node):
            yield _share(_estimate(node), _MAX_ESTIMATE)
        # Products of int32 are those of quantized models, where rounding does no harm.
        is_watched = is_int64 or (_type(node) == openvino.Type.i32 and kind not in _PRODUCTS)
        if is_watched and kind.startswith(_IN_FLOAT):
            yield from (_share(value, _MAX_EXACT) for value in (*operands, node.output(0)))


def _accumulates(node: Any) -> bool:
    is_scatter = node.get_type_name().startswith("Scatter")
    return not is_scatter or node.get_attributes().get("reduction", "none") != "none"


def _bodies(node: Any) -> list[Any]:
    if node.get_type_name() == "If":
        return [node.get_function(0), node.get_function(1)]
    return [node.get_function()] if node.get_type_name() in ("Loop", "TensorIterator") else []


def _estimate(node: Any) -> Any:
    """The same operation in floating point, where it cannot wrap."""
    kind = node.get_type_name()
    operands = [
        ops.convert(value, "f32") if position in _GROWING[kind] else value
        for position, value in enumerate(node.input_values())
    ]
    return NodeFactory(node.type_info.version_id).create(kind, operands, node.get_attributes())


def _share(value: Any, limit: float) -> Any:
    return ops.multiply(ops.convert(value, "f32"), np.float32(1 / limit))
