"""The limits of this machine, measured with kernels from the same compiler."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kilnc import te
from kilnc.kernels import build
from kilnc.report.racing import time_calls
from kilnc.schedule import Schedule, steps
from kilnc.target import Target

_TASKS = 64
_STREAMS = 4


@dataclass(frozen=True)
class Roofline:
    operations_per_second: float
    bytes_per_second: float

    def least_seconds(self, operations: int, bytes_moved: int) -> float:
        return max(operations / self.operations_per_second, bytes_moved / self.bytes_per_second)


def measure_roofline(target: Target, working_set: int) -> Roofline:
    """Bandwidth is that of whichever level of memory holds `working_set` bytes."""
    return Roofline(peak_operations(target), _bandwidth(target, working_set))


def peak_operations(target: Target) -> float:
    """Per second, in a register tile whose operands never leave the nearest cache."""
    rows, columns, depth, repeats = 5, 2 * target.lanes, 128, 512
    a, b = te.placeholder((rows, depth), name="a"), te.placeholder((depth, columns), name="b")
    again, k = te.reduce_axis((0, repeats), "again"), te.reduce_axis((0, depth), "k")
    c = te.compute(
        (_TASKS, rows, columns), lambda t, i, j: te.sum(a[i, k] * b[k, j], [again, k]), "c"
    )
    schedule = Schedule.of(
        steps.Reorder("c", ("t", "again", "k", "i", "j")),
        steps.Parallelize("c", ("t",)),
        steps.Unroll("c", "i"),
        steps.Vectorize("c", "j"),
    )
    kernel = build([a, b, c], schedule, target)
    arrays = [
        np.ones(shape, np.float32)
        for shape in ((rows, depth), (depth, columns), (_TASKS, rows, columns))
    ]
    return 2 * _TASKS * rows * columns * depth * repeats / time_calls(lambda: kernel(*arrays))


def _bandwidth(target: Target, working_set: int) -> float:
    length = max(working_set, 4 << 20) // (4 * _TASKS * _STREAMS * 64) * 64
    x = te.placeholder((_TASKS, _STREAMS, te.size_var("length")), name="x")
    k = te.reduce_axis((0, x.shape[2]))
    total = te.compute(
        (_TASKS,), lambda t: te.sum(x[t, 0, k] + x[t, 1, k] + x[t, 2, k] + x[t, 3, k], k)
    )
    kernel = build([x, total], target=target)
    data, out = np.ones((_TASKS, _STREAMS, length), np.float32), np.empty(_TASKS, np.float32)
    return data.nbytes / time_calls(lambda: kernel(data, out))
