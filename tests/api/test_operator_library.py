"""Operator libraries, and the example that ships with kilnc."""

import subprocess
import sys
from dataclasses import replace
from functools import partial

import array_functions
import numpy as np
import operator_library
import pytest

import kilnc
from kilnc import steps, te
from tests.support.models import assert_close


@kilnc.defop(
    "scale {by} <é>",
    dtype=["float32", np.int16],
    factor=[2, 3],
    req=["write", "add", "null"],
    where=lambda dtype, factor: factor == 2 or dtype == "float32",
)
def scale(dtype, factor):
    x = te.placeholder((te.size_var("n"),), dtype)
    return [x, te.compute(x.shape, lambda i: x[i] * factor, "y")]


@kilnc.defop(length=[None, 4])
def measure(length):
    """Tells which variant ran."""
    y = te.compute((length or te.size_var("n"),), lambda i: length or 0, "y")
    return [y], [steps.Split("y", "i", 2), steps.Unroll("y", "i.inner")]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    file = tmp_path_factory.mktemp("library") / "small.kops"
    kilnc.build_library([scale, measure], file, ["portable", "x86-64-v4-amx", "host"])
    return file


def test_a_call_goes_to_the_variant_that_its_arguments_select(path):
    library = kilnc.load_library(path)
    operator, x, y = library["scale {by} <é>"], np.int16([1, 2]), np.int16([10, 10])
    operator(x, y, req="add")
    operator(x, y, req="null")
    assert y.tolist() == [12, 14]
    assert len(operator.variants) == 6
    floats = np.float32([1, 2])
    operator(floats, floats, factor=3)
    assert floats.tolist() == [3, 6]
    for length, expected in ((4, 4), (5, 0)):
        library.measure(out := np.ones(length, np.int64))
        assert (out == expected).all()


def test_a_missing_variant_is_reported_with_the_available_ones(path):
    library = kilnc.load_library(path)
    operator, x = library["scale {by} <é>"], np.ones(2, np.int16)
    with pytest.raises(kilnc.InputError, match="not built for") as refusal:
        operator(x, x, factor=3)
    assert str(refusal.value).count("\n") == 6
    with pytest.raises(kilnc.InputError, match="several variants"):
        operator(np.float32([1]), np.float32([1]))
    with pytest.raises(kilnc.InputError, match="no parameter 'size'"):
        operator(x, x, size=1)
    with pytest.raises(kilnc.InputError, match="Did you mean 'measure'"):
        library.measures(x)


def test_loading_imports_no_compiler(path):
    program = (
        "import sys, numpy, kilnc;"
        f"kilnc.load_library({str(path)!r}).measure(numpy.ones(4, 'int64'));"
        "print([m for m in ('onnx', 'kilnc.te', 'kilnc.compiler') if m in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_a_damaged_or_mistaken_file_is_refused(path, tmp_path):
    data = path.read_bytes()
    for content in (data[:-9], data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], b"", b"text"):
        (damaged := tmp_path / "damaged").write_bytes(content)
        with pytest.raises(kilnc.ArtifactError):
            kilnc.load_library(damaged)
    with pytest.raises(kilnc.ArtifactError, match="load_library"):
        kilnc.load(path)


def test_a_failed_build_names_the_variant_and_keeps_the_old_file(tmp_path):
    @kilnc.defop(dtype=["float32", "int8"])
    def root(dtype):
        x = te.placeholder((3,), dtype)
        return [x, te.compute((3,), lambda i: te.sqrt(x[i]))]

    (file := tmp_path / "old").write_text("old")
    with pytest.raises(kilnc.ExpressionError, match=r"In root\(.*dtype='int8'\): sqrt"):
        kilnc.build_library(root, file)
    assert file.read_text("utf-8") == "old"
    with pytest.raises(kilnc.ExpressionError, match="do not fit its function"):
        kilnc.defop(dtypes=["float32"])(root.function)


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """The example library, in float32 only to keep the test fast."""
    file = tmp_path_factory.mktemp("example") / "operators.kops"
    definitions = [
        replace(one, parameters={**one.parameters, "dtype": ["float32"]})
        for one in vars(operator_library).values()
        if isinstance(one, type(scale))
    ]
    kilnc.build_library(definitions, file)
    return array_functions.ArrayFunctions(file)


def numerical_gradient(function, x, head):
    """Of a function that is smooth near `x`, in double precision."""
    nudges = np.eye(x.size).reshape(-1, *x.shape) * 1e-6
    changes = [np.sum(head * (function(x + one) - function(x - one))) for one in nudges]
    return np.reshape(changes, x.shape) / 2e-6


def positive(shape, seed=0):
    return np.random.default_rng(seed).uniform(1, 2, shape).astype(np.float32)


def test_the_example_library(example):
    """One test, so that one process builds it."""
    for name in ("add", "subtract", "multiply", "divide"):
        for shapes in [((2, 3, 4), (4,)), ((3, 1, 2, 1), (5, 1, 7)), ((), (3,)), ((2, 2), (2, 2))]:
            check_arithmetic(example, name, *map(positive, shapes, (1, 2)))
    for name in ("sum", "max", "min"):
        for pattern in np.ndindex(*[2] * 5):
            check_reduction(
                example, name, positive((2, 3, 1, 4, 2)), tuple(np.flatnonzero(pattern))
            )
    assert array_functions.fit_a_line(example) == pytest.approx((3, 2), abs=1e-3)


def check_arithmetic(example, name, a, b):
    function = getattr(np, name)
    assert_close(example.apply(name, a, b), function(a, b))
    head, of_a, of_b = positive(function(a, b).shape), np.ones_like(a), np.ones_like(b)
    example.add_gradients(name, head, a, b, of_a, of_b)
    assert_close(of_a, 1 + numerical_gradient(lambda x: function(x, b), a, head))
    assert_close(of_b, 1 + numerical_gradient(lambda x: function(a, x), b, head))


def check_reduction(example, name, x, axes):
    result, function = (
        example.reduce(name, x, axes),
        partial(getattr(np, name), axis=axes, keepdims=True),
    )
    assert_close(result, function(x))
    head, gradient = positive(result.shape), np.ones_like(x)
    example.add_reduction_gradient(name, head, x, result, gradient)
    assert_close(gradient, 1 + numerical_gradient(function, x, head))
