"""The values of dynamic dimensions that schedules are chosen for: given by `at`, or guessed."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

import onnx

from kilnc.compiler import costs
from kilnc.compiler.onnx.inputs import Shapes, declared_shape

_MAX_TYPICAL = 1 << 20  # Larger sizes get the same schedules.
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)


def typical_sizes(graph: onnx.GraphProto, at: Sequence[Shapes]) -> dict[str, int]:
    """By name. One schedule serves all the points of `at`, so it is for their geometric mean."""
    has_windows = any("Conv" in node.op_type or node.op_type == "STFT" for node in graph.node)
    guessed, seen = dict[str, int](), dict[str, list[int]]()
    for info in graph.input:
        shape = declared_shape(info) or []
        for axis, name in enumerate(shape):
            if isinstance(name, str):
                given = (
                    x[axis] for point in at if len(x := point.get(info.name, ())) == len(shape)
                )
                seen.setdefault(name, []).extend(min(max(x, 1), _MAX_TYPICAL) for x in given)
                if size := _by_role(info, shape, axis, has_windows):
                    guessed.setdefault(name, size)
    return guessed | {name: round(statistics.geometric_mean(x)) for name, x in seen.items() if x}


def _by_role(
    info: onnx.ValueInfoProto, shape: list[int | str], axis: int, has_windows: bool
) -> int | None:
    """An image has a few channels, and a waveform one or two. None for a batch or a length."""
    if axis and len(shape) >= 4 and {shape[1], shape[-1]} & {1, 3, 4} and has_windows:
        return costs.TYPICAL_IMAGE_SIDE
    is_signal = has_windows and info.type.tensor_type.elem_type in _FLOATS
    is_time = axis == min(len(shape) - 1, 1) and shape[2:] in ([], [1])
    is_time = is_time or (axis == 2 and shape[1:-1] in ([1], [2]))
    return costs.TYPICAL_SAMPLES if is_signal and is_time else None
