"""Quantized operators: sums are exact on every instruction set, and bytes stay bytes."""

import re

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization

import kilnc
from kilnc.base import dtypes, target
from kilnc.compiler.graph import constant
from kilnc.compiler.graph.quantize.integer_products import integer_product_rule
from kilnc.compiler.graph.rewriter import rewrite
from kilnc.compiler.job import Job
from kilnc.measure.accuracy import relative_error
from tests.support import graphs
from tests.support.graphs import graph_of, op, show, tensor
from tests.support.models import (
    AWKWARD_SIZES,
    Builder,
    any_bytes,
    launches,
    normal,
    pick,
    reference,
    run,
)
from tests.support.networks import encoder, images, residual_network, tokens

TYPES = (np.uint8, np.int8)


def as_defined(proto, feeds):
    """ONNX Runtime's sums saturate on a CPU without VNNI."""
    return ReferenceEvaluator(proto).run(None, feeds)


@pytest.mark.parametrize("seed", range(4))
def test_matrix_products_are_exact(seed, integer_level):
    random, b = np.random.default_rng(seed), Builder()
    rows, depth, columns = (pick(random, AWKWARD_SIZES) for _ in range(3))
    left_type, right_type = TYPES[seed % 2], TYPES[seed // 2 % 2]
    batch = pick(random, [(), (2,)])
    left = any_bytes(random, left_type, *batch, rows, depth)
    right = any_bytes(random, right_type, *batch * (seed == 7), depth, columns)
    zeros = (
        any_bytes(random, left_type),
        any_bytes(random, right_type, *[columns] * (seed % 3 == 0)),
    )
    feeds = {"a": left, "a_zero": zeros[0]} | ({"b": right} if seed >= 5 else {})
    for name, array in feeds.items():
        b.input(name, (*batch, "rows", depth) if name == "a" else array.shape, array.dtype)
    proto = b.model(b.MatMulInteger("a", "b" if "b" in feeds else right, "a_zero", zeros[1]))
    (sums,) = run(kilnc.compile(proto, target=integer_level), feeds)
    assert sums.dtype == np.int32
    np.testing.assert_array_equal(
        sums, (left.astype(int) - zeros[0]) @ (right.astype(int) - zeros[1])
    )


@pytest.mark.parametrize("seed", range(4))
def test_convolutions_are_exact(seed, integer_level):
    random, b, floats = np.random.default_rng(seed), Builder(), Builder()
    groups, depth, filters = [
        (1, 3, 16),
        (1, 17, 40),
        (2, 8, 5),
        (19, 1, 1),
        (1, 64, 33),
        (3, 5, 2),
    ][seed]
    window, stride = pick(random, [1, 3, 3]), pick(random, [1, 2])
    image = any_bytes(random, TYPES[seed % 2], 2, groups * depth, *random.integers(3, 12, 2))
    weights = any_bytes(random, TYPES[seed % 3 > 0], groups * filters, depth, window, window)
    zero, own_zero = any_bytes(random, image.dtype), any_bytes(random, weights.dtype) * (seed < 3)
    options = {"group": groups, "pads": [window // 2] * 4, "strides": [stride] * 2}
    x = b.input("x", image.shape, image.dtype)
    proto = b.model(b.ConvInteger(x, weights, zero, own_zero, **options))
    (sums,) = run(kilnc.compile(proto, target=integer_level), {"x": image})
    y = floats.Conv(floats.input("x", image.shape), np.float32(weights) - own_zero, **options)
    (expected,) = reference(floats.model(y), {"x": np.float32(image) - zero})
    np.testing.assert_array_equal(sums, expected)


def test_neighbouring_extreme_products_do_not_saturate(integer_level):
    b = Builder()
    y = b.MatMulInteger(b.input("x", (20, 64), np.uint8), np.full((64, 32), -128, np.int8))
    model = kilnc.compile(b.model(y), target=integer_level)
    assert (run(model, {"x": np.full((20, 64), 255, np.uint8)})[0] == -128 * 255 * 64).all()


@pytest.mark.parametrize(("bound", "dtype"), [(64, np.uint8), (64, np.int8), (65, np.uint8)])
def test_weights_of_7_bits_are_exact_at_their_extremes(bound, dtype, integer_level):
    random, b = np.random.default_rng(0), Builder()
    x, weights = any_bytes(random, dtype, 7, 67), random.choice(np.int8([-bound, bound]), (67, 33))
    y = b.MatMulInteger(b.input("x", x.shape, dtype), weights, dtype(9), np.int8(-3))
    (sums,) = run(kilnc.compile(b.model(y), target=integer_level), {"x": x})
    np.testing.assert_array_equal(sums, (x.astype(int) - 9) @ (weights.astype(int) + 3))


@pytest.mark.parametrize("bound", [64, 65])
def test_weights_of_7_bits_stay_bytes_without_vnni(bound):
    b = Builder()
    y = b.ConvInteger(b.input("x", (1, 7, 9, 9), np.uint8), np.full((16, 7, 3, 3), bound, np.int8))
    calls = Job.of(b.model(b.Transpose(y, perm=[0, 2, 3, 1])), target="x86-64-v3").run().calls
    assert any("vpmaddubsw" in call.kernel.show("asm") for call in calls) == (bound == 64)


@pytest.mark.parametrize(("channels", "is_tiled"), [(129, True), (916, True), (918, False)])
def test_winograds_convolution_is_exact_in_integers(channels, is_tiled):
    """One filter reaches the largest sum, 255 * 255 for each term."""
    random, b = np.random.default_rng(0), Builder()
    x = any_bytes(random, np.uint8, 1, channels, 15, 14)
    weights = any_bytes(random, np.int8, 128, channels, 3, 3)
    x[..., :5, :5], weights[0] = 255, -128
    y = b.ConvInteger(b.input("x", x.shape, np.uint8), weights, None, np.int8(127), pads=[1] * 4)
    model = kilnc.compile(b.model(b.Neg(y)), target="x86-64-v2")
    assert any("winograd_result" in own for own in launches(model)) == is_tiled
    padded = np.pad(x[0].astype(float), [(0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    expected = np.tensordot(127.0 - weights, windows, [(1, 2, 3), (0, 3, 4)])
    np.testing.assert_array_equal(run(model, {"x": x})[0][0], expected)


@pytest.mark.parametrize("zero", [np.uint8(3), np.int8(-7)])
def test_ties_go_to_even_before_the_zero_point_and_the_rest_saturates(zero, level):
    b, x = Builder(), np.float32([*np.arange(-9, 10) * 0.75, 1e9, -1e9, 3e38, np.inf, -np.inf])
    y = b.QuantizeLinear(b.input("x", x.shape), 1.5, zero)
    expected = np.clip(np.rint(x / 1.5) + zero, np.iinfo(zero).min, np.iinfo(zero).max)
    assert run(kilnc.compile(b.model(y), target=level), {"x": x})[0].tolist() == expected.tolist()


def round_trip(b, x, scale, zero):
    return b.DequantizeLinear(b.QuantizeLinear(x, scale, zero), scale, zero)


def dequantized(b, random, *shape, axis):
    scales = random.uniform(0.002, 0.004, shape[axis]).astype(np.float32)
    return b.DequantizeLinear(any_bytes(random, np.int8, *shape), scales, axis=axis)


@pytest.mark.parametrize("axis", [0, 1])
def test_gemm_keeps_its_factors_whichever_axis_the_scales_are_on(axis):
    random, b = np.random.default_rng(0), Builder()
    x = round_trip(b, b.input("x", (24, 5)), 0.03, np.int8(4))
    weights, bias = dequantized(b, random, 9, 24, axis=axis), normal(random, 9)
    proto = b.model(b.Gemm(x, weights, bias, alpha=0.3, beta=2.0, transA=1, transB=1))
    feeds = {"x": normal(random, 24, 5)}
    assert relative_error(run(kilnc.compile(proto), feeds), as_defined(proto, feeds)) < 1e-5


@pytest.mark.parametrize("factors", [[2.0, 0.5, 1.0], [2.0, -0.5, 1.0], [0.0, 0.5, 1.0]])
def test_a_factor_moves_through_relu_and_pooling_only_if_it_is_positive(factors):
    random, b = np.random.default_rng(0), Builder()
    x = round_trip(b, b.input("x", (1, 4, 8, 8)), 0.03, np.uint8(128))
    y = b.Relu(b.Conv(x, dequantized(b, random, 3, 4, 3, 3, axis=0), normal(random, 3)))
    y = b.Mul(b.MaxPool(y, kernel_shape=[2, 2]), np.float32(factors).reshape(3, 1, 1))
    proto = b.model(b.QuantizeLinear(y, 0.05, np.uint8(100)))
    feeds = {"x": normal(random, 1, 4, 8, 8)}
    (ours,), (theirs,) = run(kilnc.compile(proto), feeds), as_defined(proto, feeds)
    assert np.abs(ours.astype(int) - theirs).max() <= 1 and (ours == theirs).mean() > 0.95


def chain(layers):
    random, b = np.random.default_rng(0), Builder()
    x = b.input("x", (16, 64))
    for number in range(layers):
        x = round_trip(b, x, 0.03 + number / 1000, np.uint8(120 + number))
        x = b.Tanh(b.MatMul(x, dequantized(b, random, 64, 64, axis=1)))
    return b.model(x)


def test_layers_that_differ_only_in_their_scales_share_a_kernel():
    few, many = (kilnc.compile(chain(layers)) for layers in (3, 9))
    assert len(many.variant["kernels"]) == len(few.variant["kernels"])
    feeds = {"x": normal(np.random.default_rng(1), 16, 64)}
    assert relative_error(run(few, feeds), as_defined(chain(3), feeds)) < 5e-3


@pytest.mark.parametrize(
    ("name", "instruction"),
    [
        ("x86-64-v3", "vpmaddwd"),
        ("x86-64-v3-vnni", "vpdpbusd"),
        ("x86-64-v4-vnni", "vpdpbusd"),
        ("x86-64-v4-amx", "tdpbusd"),
    ],
)
def test_every_product_uses_the_instruction(name, instruction):
    calls = Job.of(chain(2), target=name).run().calls
    assert [instruction in call.kernel.show("asm") for call in calls] == [False, True, True]


def test_sums_of_16_bit_products_stay_in_registers():
    code = Job.of(chain(1), target="x86-64-v3").run().calls[-1].kernel.show("asm")
    loops = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\tj\w+\t\1$", code, re.MULTILINE)
    bodies = [body for _, body in loops if "vpmaddwd" in body]
    # One sum may visit the stack, depending on the CPU's model.
    assert bodies and all(x.count("(%rsp)") * 10 <= x.count("vpmaddwd") for x in bodies)


def test_tensors_stay_in_bytes_between_convolutions():
    proto = kilnc.compress(residual_network(batch=1), images(8)).model
    calls = Job.of(proto, target="x86-64-v4-vnni").run().calls
    names = [[node.operator.__name__ for node in call.operations] for call in calls]
    stored = [
        call.result.dtype.name for call, own in zip(calls, names, strict=True) if "convolve" in own
    ]
    assert stored[:3] == ["uint8"] * 3


class Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.remaining = iter(feeds)

    def get_next(self):
        return next(self.remaining, None)


@pytest.mark.parametrize("network", ["convolutions", "transformer"])
@pytest.mark.parametrize("form", ["QDQ int8", "QDQ uint8", "QOperator uint8", "dynamic uint8"])
def test_files_from_onnx_runtime(network, form, tmp_path):
    proto, feeds = residual_network(), images(3)
    if network == "transformer":
        proto, feeds = onnx.version_converter.convert_version(encoder(1), 13), tokens(2, 9)
    path, (form, type_) = tmp_path / "m.onnx", form.split()
    kind = quantization.QuantType.QInt8 if type_ == "int8" else quantization.QuantType.QUInt8
    if form == "dynamic":
        quantization.quantize_dynamic(proto, path, weight_type=kind)
    else:
        quantization.quantize_static(
            proto,
            path,
            Reader([feeds]),
            quantization.QuantFormat[form],
            op_types_to_quantize=["Conv", "MatMul"] if form == "QOperator" else None,
            per_channel=type_ == "int8",
            activation_type=kind,
            weight_type=kind,
        )
    model = kilnc.compile(path)
    assert any("quantize" in op for launch in launches(model) for op in launch)
    assert relative_error(run(model, feeds), reference(onnx.load(path), feeds)) < 1e-2


@pytest.mark.parametrize(
    ("name", "sums"),
    [
        ("x86-64-v4-vnni", "add(matmul(x, w), mul(reshape(compensation(w)), 3))"),
        ("x86-64-v3", "add(matmul(x, int7(w)), mul(reshape(compensation(w)), 3))"),
        ("x86-64-v3", "matmul(dequantize(x, 1, 3), dequantize(w, 1, 0))"),  # Centred in 16 bits.
    ],
)
def test_the_pass_takes_the_scales_out_of_the_sum(name, sums):
    scale = constant(0.5, dtypes.float32)
    x = op.dequantize(tensor("x", 4, 16, dtype=dtypes.uint8), scale, 3)
    w = op.dequantize(graphs.weight("w", 16, 9, dtype=dtypes.int8), scale, 0)
    w.inputs[0].read()[:] = 64 if "int7" in sums else 127
    rule = integer_product_rule(target.find_target(name))
    assert show(rewrite(graph_of(op.matmul(x, w)), [rule])) == f"mul(float32({sums}), 0.25)"
