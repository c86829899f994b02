import numpy as np
import pytest

from kilnc.base import dims
from kilnc.base.target import find_target
from kilnc.compiler.graph.bufferize.calls import outline
from kilnc.compiler.graph.bufferize.memory_plan import (
    LiveRange,
    least_bytes,
    live_ranges,
    plan_block,
)
from kilnc.compiler.graph.choices import GraphChoices
from kilnc.compiler.graph.fusion.outlining import KernelLibrary
from tests.support.graphs import graph_of, op, tensor, weight
from tests.support.models import pick


def test_a_residual_is_live_until_it_is_added():
    x, w = tensor("x", 4, 16), weight("w", 16, 16)
    residual = op.matmul(x, w)
    y = op.add(op.matmul(op.matmul(residual, w), w), residual)
    main = outline(graph_of(y), KernelLibrary(find_target("x86-64-v3")), GraphChoices())
    ranges = live_ranges(main, placed=[x, *main.graph.results])
    assert [(x.bytes, x.first, x.last) for x in ranges] == [(256, 0, 2), (256, 1, 2)]


def test_small_buffers_share_the_place_of_a_large_one():
    n = dims.size("n")
    for unit in 64, 64 * n:
        ranges = [
            LiveRange(x, unit * size, at, at)
            for x, size, at in zip("abc", (3, 2, 1), (0, 1, 1), strict=True)
        ]
        assert plan_block(ranges) == ({"a": 0, "b": 0, "c": 2 * unit}, 3 * unit)
        assert least_bytes(ranges) == dims.typical(3 * unit)


def test_a_slot_grows_with_a_dynamic_buffer():
    _, total = plan_block([LiveRange("a", 64 * dims.size("n"), 0, 0), LiveRange("b", 640, 1, 1)])
    assert [dims.evaluate(total, {"n": n}) for n in (1, 20)] == [640, 1280]


@pytest.mark.parametrize("seed", range(20))
def test_live_buffers_never_overlap_at_any_size(seed):
    random, n, m = np.random.default_rng(seed), dims.size("n"), dims.size("m")
    units = [1, n, n * m, (n + 1) // 2, 2 * m + 4][seed % 3 : seed % 3 + 1 + seed % 4]
    ranges = []
    for number in range(30):
        first, length, factor = map(int, random.integers([0, 0, 0], [20, 5, 50]))
        ranges.append(LiveRange(number, pick(random, units) * factor * 4, first, first + length))
    offsets, total = plan_block(ranges)
    assert dims.typical(total) >= least_bytes(ranges)
    for sizes in {"n": 0, "m": 3}, {"n": 1, "m": 1}, {"n": 1001, "m": 7}:
        for call in range(25):
            live = (x for x in ranges if call in x.calls and dims.evaluate(x.bytes, sizes))
            end = 0
            for start, size in sorted(
                [dims.evaluate(y, sizes) for y in (offsets[x.buffer], x.bytes)] for x in live
            ):
                assert start >= end and start % 64 == 0
                end = start + size
            assert end <= dims.evaluate(total, sizes)
