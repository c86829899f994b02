"""The roofline: this machine's peak arithmetic and bandwidth, measured with generated kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kilnc import te
from kilnc.base import dims, dtypes
from kilnc.base.dims import Dim
from kilnc.base.dtypes import DType
from kilnc.base.target import Target
from kilnc.compiler.kernel import compiling
from kilnc.compiler.schedule import Schedule, steps
from kilnc.compiler.standalone.callable import BuiltKernel, DeviceKernel
from kilnc.compiler.standalone.prepare import kernel_target, prepare
from kilnc.measure.timer import time_calls

_TASKS = 64
_STREAMS = 4


@dataclass(frozen=True)
class Roofline:
    operations_per_second: float
    bytes_per_second: float

    def least_seconds(self, operations: int, bytes_moved: int) -> float:
        return max(operations / self.operations_per_second, bytes_moved / self.bytes_per_second)


def measure_roofline(target: Target, working_set: int, dtype: DType = dtypes.float32) -> Roofline:
    """Bandwidth is that of whichever level of memory holds `working_set` bytes."""
    if target.gpu:
        return _on_gpu(target, working_set, dtype)
    return Roofline(peak_operations(target, dtype), _bandwidth(target, working_set))


def peak_operations(target: Target, dtype: DType = dtypes.float32) -> float:
    """Per second, with its fastest instruction on `dtype`, in a tile that stays in the cache."""
    # Without VNNI, bytes multiply at the rate of 16-bit integers.
    suited = target.dots_on([dtype]) or target.dots_on([dtypes.int16] * dtype.is_integer)
    dot = max(suited, key=lambda dot: dot.rows, default=None)
    types, group = (dot.operands, dot.packed) if dot else ((dtypes.float32,) * 2, 1)
    wide = dot.result if dot else dtypes.float32
    rows = 2 * dot.rows if dot and dot.is_matrix else target.registers // 3
    columns, depth, repeats = 2 * target.lanes, 128, 512
    shapes = (rows, depth), (depth // group, columns, group), (_TASKS, rows, columns)
    a, b = map(te.placeholder, shapes, types, "ab")
    again, k = te.summed_index((0, repeats), "again"), te.summed_index((0, depth), "k")

    def element(t: Dim, i: Dim, j: Dim) -> te.Expr:
        left, right = a[i, k], b[k // group, j, k % group]
        return te.sum(left.astype(wide) * right.astype(wide), [again, k])

    inner = ("terms", "i", "j") if dot and dot.is_matrix else ("i", "terms", "j")
    schedule = Schedule.of(
        steps.Split("c", "k", dot.depth if dot else 1, "k", "terms"),
        steps.Reorder("c", ("t", "again", "k", *inner)),
        steps.Parallelize("c", ("t",)),
        steps.Tensorize("c", "terms"),
        steps.Unroll("c", "i"),
        steps.Vectorize("c", "j"),
    )
    tensors = [a, b, te.tabulate(shapes[2], element, "c")]
    kernel = _build(tensors, target, schedule)
    arrays = [np.ones(shape, x.dtype.numpy) for shape, x in zip(shapes, tensors, strict=True)]
    return 2 * _TASKS * rows * columns * depth * repeats / time_calls(lambda: kernel(*arrays))


def _build(
    tensors: Sequence[te.Tensor], target: Target, schedule: Schedule | None = None
) -> BuiltKernel:
    with compiling():
        return BuiltKernel.of(
            prepare(tensors, schedule, kernel_target(target.name, target.threads))
        )


def _bandwidth(target: Target, working_set: int) -> float:
    length = max(working_set, 4 << 20) // (4 * _TASKS * _STREAMS * 64) * 64
    x = te.placeholder((_TASKS, _STREAMS, te.size_var("length")), name="x")
    k = te.summed_index((0, x.shape[2]))
    total = te.tabulate(
        (_TASKS,), lambda t: te.sum(x[t, 0, k] + x[t, 1, k] + x[t, 2, k] + x[t, 3, k], k)
    )
    kernel = _build([x, total], target)
    data, out = np.ones((_TASKS, _STREAMS, length), np.float32), np.empty(_TASKS, np.float32)
    return data.nbytes / time_calls(lambda: kernel(data, out))


def _on_gpu(target: Target, working_set: int, dtype: DType) -> Roofline:
    """What kilnc's own large GEMM and its own copy reach."""
    side = 64 if target.gpu and target.gpu.is_emulated else 4096
    a, b = (te.placeholder((side, side), dtype, name) for name in "ab")
    k, wide = te.summed_index((0, side)), dtypes.float32 if dtype.is_float else dtypes.int32
    c = te.tabulate(a.shape, lambda i, j: te.sum(a[i, k].astype(wide) * b[k, j].astype(wide), k))
    x = te.placeholder((max(working_set // 8, side * side // 4) // 4 * 4,))

    def seconds(*tensors: te.Tensor) -> float:
        kernel = _build(tensors, target)
        assert isinstance(kernel, DeviceKernel)
        shapes = ([dims.typical(size) for size in one.shape] for one in tensors)
        return kernel.seconds(*map(np.ones, shapes, (one.dtype.numpy for one in tensors)))

    copying = seconds(x, te.tabulate(x.shape, x.__getitem__, "y"))
    return Roofline(2 * side**3 / seconds(a, b, c), 8 * dims.typical(x.shape[0]) / copying)
