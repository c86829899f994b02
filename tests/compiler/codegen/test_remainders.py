"""A row's last vector touches nothing beyond the row, and rare paths stay rare."""

import ctypes
import mmap
import re
import sys

import numpy as np
import pytest

import kilnc
from kilnc.compiler.job import Job
from tests.support.models import Builder


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "int64"])
def test_a_remainder_stores_only_its_own_lanes(dtype, level):
    b = Builder()
    x = b.input("x", ("n",), dtype)
    model = kilnc.compile(b.model(b.Add(x, x)), target=level)
    for count in range(1, 70):
        given, buffer = np.arange(count, dtype=dtype), np.full(count + 64, 201, dtype)
        model.run({"x": given}, out={model.outputs[0].name: buffer[:count]})
        np.testing.assert_array_equal(buffer, [*given + given, *[201] * 64])


def before_an_unreadable_page(values):
    pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.uint8)
    end = ctypes.c_void_p(pages.ctypes.data + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(end, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    last = pages[mmap.PAGESIZE - values.nbytes : mmap.PAGESIZE].view(values.dtype)
    last[:] = values
    return last


@pytest.mark.skipif(sys.platform == "win32", reason="It needs mprotect.")
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("stride", [2, 3, 4])
def test_a_strided_load_ends_with_its_last_element(stride, dtype, level):
    b = Builder()
    model = b.model(b.Slice(b.input("x", ("n",), dtype), [0], [999], [0], [stride]))
    compiled = kilnc.compile(model, target=level)
    for count in 1, 7, 8, 16, 32, 33, 64, 128:
        x = before_an_unreadable_page(np.arange((count - 1) * stride + 1).astype(dtype))
        (y,) = compiled.run({"x": x}).values()
        np.testing.assert_array_equal(y, x[::stride])


@pytest.mark.parametrize(
    ("make", "function"),
    [(lambda b, x: b.Mod(x, b.Abs(x), fmod=1), "fmodf"), (lambda b, x: b.Sin(x), "sinf")],
)
def test_the_c_library_is_called_only_where_a_lane_needs_it(make, function):
    b = Builder()
    job = Job.of(b.model(make(b, b.input("x", (64,)))), target="x86-64-v3")
    (kernel,) = job.run().program.kernels.values()
    blocks = re.split(r"\n\.LBB|\n\tj\w+\t", kernel.show("asm"))
    calling = [block for block in blocks if function in block]
    assert calling
    assert not any("cvtps2pd" in block for block in calling), "the fast path works in doubles"


@pytest.mark.parametrize("channels", [2, 3, 4])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_a_remainder_of_interleaved_channels(channels, dtype, level):
    b = Builder()
    model = kilnc.compile(b.model(b.Transpose(b.input("x", (channels, "n"), dtype))), target=level)
    for count in range(1, 140):
        x = np.arange(channels * count).astype(dtype).reshape(channels, count)
        buffer = np.full((count + 64, channels), 201, dtype)
        model.run({"x": x}, out={model.outputs[0].name: buffer[:count]})
        np.testing.assert_array_equal(buffer, [*x.T, *[[201] * channels] * 64])
