"""A mistake in a kernel or a call gets an error that names it, and nothing is written."""

import math

import numpy as np
import pytest

import kilnc
from kilnc import te
from tests.support.models import fenced

n, m = te.size_var("n"), te.size_var("m")
x, fixed = te.placeholder((n,), name="x"), te.placeholder((8,), name="fixed")
ids, k = te.placeholder((m,), "int64", "ids"), te.reduce_axis((0, 9))


@pytest.mark.parametrize(
    ("shape", "element", "message"),
    [
        ((n,), lambda i: x[i + 1], r"reads x\[i \+ 1\], which is index n in an axis of size n"),
        ((n,), lambda i: x[i - 1], "index -1"),
        ((9,), lambda i: fixed[i], "index 8 in an axis of size 8"),
        ((), lambda: te.sum(fixed[k], k), "index 8"),
        ((8,), lambda i: fixed[i * i % 11], "index 9"),
        ((8,), lambda i: te.where(i > 0, fixed[i - 2], 0), "index -1"),
        ((n,), lambda i: x[i, i], "has 1 axes, but was given 2"),
        ((n,), lambda i: x[x[i]], "index must be an integer"),
        ((n,), lambda i: x[i] + ids[i], "float32 and int64 do not match"),
        ((n,), lambda i: x[i] if x[i] > 0 else 0, "Branch with te.where"),
        ((n,), lambda i: x + 1, "Index it"),
        ((n,), lambda i: x[k], "without reducing"),
        ((n,), lambda i: te.sum(x[i], i), "axis of its own result"),
        ((n,), lambda i, j: x[i], "function of 1 indices"),
        ((n,), lambda i: te.exp(ids[i]), "not defined for int64"),
        ((n,), lambda i: ids[i] * 0.5, "cannot hold 0.5"),
        ((n,), lambda i: math.exp(x[i]), "known only at run time"),
        ((n,), lambda i: te.max(x[i], 0), "use te.maximum"),
        ((n,), lambda i: sum(x[i] * term for term in range(2000)), "nested too deeply"),
        ((-1,), lambda i: 0, "cannot have the shape"),
        ((n,), lambda i: te.placeholder((n,), name="stray")[i], "not among the arguments"),
    ],
)
def test_a_wrong_expression_is_refused_when_it_is_built(shape, element, message):
    with pytest.raises(kilnc.ExpressionError, match=message):
        kilnc.build([x, fixed, ids, te.compute(shape, element)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"req": "append"}, "Unknown request"),
        ({"req": ["add", "add"]}, "2 values, for 1 outputs"),
        ({"otype": "complex64"}, "not supported"),
        ({"target": "z80"}, "Unknown target"),
        ({"schedule": "fast"}, "list of steps"),
        ({"schedule": [{"step": "tile"}]}, "is not a step"),
    ],
)
def test_a_wrong_option_is_refused(options, message):
    with pytest.raises(kilnc.KilnError, match=message):
        kilnc.build([x, te.compute((n,), lambda i: x[i])], **options)


def ones(length, dtype=np.float32):
    return np.ones(length, dtype)


def test_an_access_that_depends_on_sizes_is_checked_at_each_call():
    kernel, out = kilnc.build([x, te.compute((m,), lambda i: x[2 * i], "y")]), fenced(ones(3) * 7)
    with pytest.raises(kilnc.InputError, match=r"index 4 in an axis of size 4.*n = 4, m = 3"):
        kernel(fenced(ones(4)), out)
    assert out.tolist() == [7, 7, 7]
    kernel(fenced(ones(5)), out)
    kernel(ones(0), ones(0))
    assert out.tolist() == [1, 1, 1]


@pytest.mark.parametrize("bad", [5, -6, 2**62, -(2**63)])
def test_a_bad_index_in_data_costs_an_accumulating_output_nothing(bad):
    kernel, out = kilnc.build([x, ids, te.compute((m,), lambda i: x[ids[i]])], req="add"), ones(99)
    positions = np.arange(99) % 5
    kernel(fenced(ones(5)), positions, out)
    positions[70] = bad
    with pytest.raises(kilnc.InputError, match=f"index {bad} is out of range"):
        kernel(fenced(ones(5)), positions, out)
    assert (out == 2).all()


def test_data_may_guard_its_own_index():
    y = te.compute((m,), lambda i: te.where(ids[i] < n, x[ids[i]], -1))
    out = ones(3)
    kilnc.build([x, ids, y])(fenced(ones(2)), np.array([1, 99, 0]), out)
    assert out.tolist() == [1, -1, 1]


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (read_only(ones(4)), "'z' is read-only"),
        (ones(5), "axis 0 should be 4, given n = 4 from 'x'"),
        (ones((4, 1)), "must have rank 1"),
        (ones(4, np.float64), "must be float32, not float64"),
        (np.lib.stride_tricks.as_strided(ones(1), (4,), (0,)), "elements share memory"),
        ([1, 1, 1, 1], "NumPy or DLPack array"),
        (None, "NumPy or DLPack array"),
    ],
)
def test_a_wrong_output_leaves_the_others_unwritten(second, message):
    kernel = kilnc.build([x, *(te.compute((n,), lambda i: x[i] + 1, name) for name in "yz")])
    kernel(ones(4), ones(4), ones(4))
    first = ones(4)
    with pytest.raises(kilnc.InputError, match=message):
        kernel(ones(4), first, second)
    assert (first == 1).all()


def test_a_size_that_no_shape_gives_is_asked_for():
    kernel, out = kilnc.build([te.compute((n,), lambda i: i % m)]), ones(4, np.int64)
    with pytest.raises(kilnc.InputError, match=r"Pass sizes=\{'m': \.\.\.\}"):
        kernel(out)
    with pytest.raises(kilnc.InputError, match="takes 1 arrays"):
        kernel(out, out)
    kernel(out, sizes={"m": 3})
    assert out.tolist() == [0, 1, 2, 0]
    kernel(out, sizes={m: 0})
    assert out.tolist() == [0, 0, 0, 0]


@pytest.mark.parametrize("limit", [3, 4, 5, 1000])
@pytest.mark.parametrize("is_selected", [False, True])
def test_a_clipped_index_is_an_error_only_if_it_is_out_of_range(limit, is_selected):
    x, ids = te.placeholder((5,), name="x"), te.placeholder((3,), "int32", name="ids")

    def element(at):
        value = x[te.clip(ids[at], 0, limit)]
        return te.where(ids[at] != 7, value, -1) if is_selected else value

    kernel = kilnc.build([x, ids, te.compute((3,), element, name="y")])
    values, y = np.arange(5, dtype=np.float32), np.empty(3, np.float32)
    kernel(values, np.int32([-2, 1, 3]), y)
    assert y.tolist() == [0, 1, 3]
    if is_selected or limit < 5:
        kernel(values, np.int32([7, 1, 3]), y)
        assert y[0] == (-1 if is_selected else limit)
    if limit >= 5:
        with pytest.raises(kilnc.InputError, match=f"index {min(limit, 9)} is out of range"):
            kernel(values, np.int32([9, 1, 3]), y)
