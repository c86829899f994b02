"""Weights whose products are added in 16 bits: they are recognized, and no sum wraps around."""

import numpy as np
import pytest

import kilnc
from kilnc import te
from kilnc.base import dtypes
from kilnc.compiler.graph.quantize.small_weights import largest_sums, small_type
from kilnc.compiler.job import Job
from kilnc.compiler.records import Winners
from kilnc.compiler.schedule import Schedule, define, lower, steps
from kilnc.ir.loops import format_function
from kilnc.runtime import NativeModel
from kilnc.tuning.task import TuningTask
from tests.support import graphs
from tests.support.graphs import op
from tests.support.models import Builder, reference, run
from tests.tuning.tasks import random_candidates

TOGETHER = [0, 1, 4, 5]


def at_the_limit(shape, axis):
    """Two of each four are 64, so almost any other grouping of the terms overflows."""
    moved = np.moveaxis(np.empty(shape), axis, -1).shape
    fours = np.broadcast_to(np.int8([64, 64, 0, -64]), (*moved[:-1], moved[-1] // 8, 2, 4))
    fours = np.random.default_rng(0).permuted(fours, axis=-1).reshape(*fours.shape[:-1], 2, 2)
    return np.ascontiguousarray(np.moveaxis(fours.swapaxes(-3, -2).reshape(moved), -1, axis))


def bright(*shape):
    return np.random.default_rng(1).integers(240, 256, shape, np.uint8)


def weights_of(values):
    node = graphs.weight("w", *values.shape, dtype=dtypes.int8)
    node.read()[...] = values
    return node


def test_each_sign_is_added_up_apart():
    weights = np.int8([[60, 50, 1, 2, -64, 40, 3, -4], [-64, -64, 9, 9, -64, -64, 9, 9]])
    assert largest_sums(weights, 1).tolist() == [[150], [256]]


@pytest.mark.parametrize(
    ("four", "expected"),
    [
        ([64, 64, -64, -64], dtypes.summable_int7),
        ([64, 64, 1, -64], dtypes.int7),
        ([-43, -43, -43, 0], dtypes.int7),
        ([65, 0, 0, 0], None),
    ],
)
def test_one_run_decides_the_type_through_a_transpose_too(four, expected):
    values = np.zeros((24, 16), np.int8)
    values[np.add(TOGETHER, 10), 3] = four
    assert small_type(weights_of(values), (0,)) is expected
    assert small_type(op.transpose(weights_of(values.T), order=(1, 0)), (0,)) is expected


@pytest.mark.parametrize("shape", [(4, 12, 3, 3), (4, 16, 1, 8)])
def test_runs_must_be_whole_and_lie_along_the_channels(shape):
    assert small_type(weights_of(np.ones(shape, np.int8)), (1, 2, 3)) is dtypes.int7


@pytest.mark.parametrize(("depth", "rows"), [(8, 5), (72, 1), (72, 37), (8200, 29)])
def test_products_at_the_limit_are_exact(depth, rows, integer_level):
    b, x, weights = Builder(), bright(rows, depth), at_the_limit((depth, 37), 0)
    y = b.MatMulInteger(b.input("x", ("rows", depth), np.uint8), weights)
    (sums,) = run(kilnc.compile(b.model(y), target=integer_level), {"x": x})
    np.testing.assert_array_equal(sums, x.astype(int) @ weights)


def convolution(shape, window, stride):
    b, floats = Builder(), Builder()
    x, weights = bright(*shape), at_the_limit((20, shape[1], *window), 1)
    y = b.ConvInteger(b.input("x", shape, np.uint8), weights, strides=[stride] * 2)
    z = floats.Conv(floats.input("x", shape), np.float32(weights), strides=[stride] * 2)
    return b.model(y), {"x": x}, reference(floats.model(z), {"x": np.float32(x)})[0]


@pytest.mark.parametrize(
    ("shape", "window", "stride"),
    [((2, 24, 9, 7), (1, 1), 1), ((1, 8, 9, 11), (3, 3), 2), ((3, 16, 4, 4), (4, 4), 1)],
)
def test_convolutions_at_the_limit_are_exact(shape, window, stride, integer_level):
    proto, feeds, expected = convolution(shape, window, stride)
    (sums,) = run(kilnc.compile(proto, target=integer_level), feeds)
    np.testing.assert_array_equal(sums, expected)


@pytest.mark.parametrize("target", ["x86-64-v2", "x86-64-v3", "x86-64-v4"])
def test_pairs_of_steps_are_added_in_16_bits(target):
    calls = Job.of(convolution((1, 64, 9, 9), (1, 1), 1)[0], target=target).run().calls
    assembly = "".join(call.kernel.show("asm") for call in calls)
    assert assembly.count("pmaddubsw") == 2 * assembly.count("pmaddwd") > 0


@pytest.mark.parametrize("level", ["x86-64-v3"], indirect=True)
@pytest.mark.parametrize("window", [(1, 1), (3, 3)])
def test_the_tuners_schedules_are_exact_at_the_limit(window, level):
    proto, feeds, expected = convolution((2, 72, 6, 7), window, 1)
    kernels = Job.of(proto, target=level).run().program.kernels.values()
    tasks = [TuningTask.of(kernel, [{}]) for kernel in kernels]
    for seed in range(6):
        chosen = {task.key: random_candidates(task, 1, seed)[0].schedule for task in tasks}
        tuned = Job.of(proto, target=level, records=Winners(chosen)).run()
        np.testing.assert_array_equal(*NativeModel(tuned.artifact).run(feeds).values(), expected)


def test_a_schedule_that_cuts_a_run_is_refused():
    x = te.placeholder((48,), dtypes.uint8, "x")
    weights = te.placeholder((48, 8), dtypes.summable_int7, "weights")
    k = te.reduce_axis((0, 48), name="k")
    y = te.compute(
        (8,), lambda n: te.sum(x[k].astype("int32") * weights[k, n].astype("int32"), k), name="y"
    )

    def lowered(block):
        schedule = Schedule.of(
            steps.Split("y", "k", block, "blocks", "k"),
            steps.Split("y", "k", 8, "runs", "k"),
            steps.Reorder("y", ("blocks", "runs", "k", "n")),
            steps.Vectorize("y", "n"),
            steps.Tensorize("y", "k"),
        )
        return lower(define([x, weights, y]), schedule, 8)

    assert "tensor for k < 8" in format_function(lowered(16))
    with pytest.raises(kilnc.ScheduleError, match="16-bit sums could overflow"):
        lowered(12)
