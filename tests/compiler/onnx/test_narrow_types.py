"""8-bit floats and sub-byte types in models."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import kilnc
from kilnc.api.onnxruntime.metadata import type_name
from kilnc.base.dtypes import NARROW
from kilnc.ir.layout.elements import CODES, Minifloat
from tests.support.models import Builder, assert_matches_reference, launches, normal, run
from tests.support.systems import needs_new_onnxruntime

MINIFLOATS = [dtype for dtype in NARROW if isinstance(CODES[dtype], Minifloat)]
INTEGERS = [dtype for dtype in NARROW if not CODES[dtype].is_float]
random = np.random.default_rng(0)


def code_of(dtype):
    return helper.np_dtype_to_tensor_dtype(dtype.numpy)


def every(dtype):
    return np.arange(1 << CODES[dtype].bits, dtype=np.uint8).view(dtype.numpy)


def assert_same(actual, expected):
    """Zeros must have the same sign. Any NaN equals any other."""
    assert actual.dtype == expected.dtype
    with np.errstate(invalid="ignore"):
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    assert (np.signbit(actual) == np.signbit(expected))[expected == 0].all()


def native(proto, feeds):
    return run(kilnc.compile(proto, backends=["native"]), feeds)


def assert_agrees(proto, feeds, backend=None):
    """With a fallback backend, or else with ONNX's reference."""
    with np.errstate(all="ignore"):
        if backend:
            expected = kilnc.compile(proto, backends=[backend]).run(feeds).values()
        else:
            expected = ReferenceEvaluator(proto).run(None, feeds)
    for pair in zip(native(proto, feeds), expected, strict=True):
        assert_same(*pair)


def test_every_code_decodes():
    b, feeds = Builder(28), {dtype.name: every(dtype) for dtype in NARROW}
    outputs = [b.Cast(b.input(name, x.shape, x.dtype), to=1) for name, x in feeds.items()]
    assert_agrees(b.model(*outputs), feeds)


@pytest.mark.parametrize("dtype", MINIFLOATS, ids=str)
def test_floats_round_once_and_saturate_on_request(dtype):
    levels = np.unique(every(dtype).astype(np.float32))
    ties = (levels[1:] + levels[:-1]) / 2
    beyond = float(ml_dtypes.finfo(dtype.numpy).max) * (1 + np.arange(9) / 28)
    x = np.float32([*levels, *ties, *beyond, -0.0, -1e-40, 3e38, np.inf, -np.inf, np.nan])
    x = np.concatenate([x, np.nextafter(x, np.float32(0)), np.nextafter(x, np.float32(1e30))])
    b = Builder(28)
    b.input("x", ("n",))
    assert_agrees(b.model(*(b.Cast("x", to=code_of(dtype), saturate=s) for s in (0, 1))), {"x": x})


@needs_new_onnxruntime
def test_powers_of_two_round_in_each_mode():
    b, to = Builder(25), TensorProto.FLOAT8E8M0
    b.input("x", ("n",))
    modes = [(saturate, mode) for saturate in (0, 1) for mode in ("up", "down", "nearest")]
    outputs = [b.Cast("x", to=to, saturate=saturate, round_mode=mode) for saturate, mode in modes]
    x = np.outer([2.0**-128, 2.0**-127, 2.0**-126, 1, 2.0**127], [1, 1.001, 1.49, 1.5, 1.99])
    feeds = {"x": np.float32([*x.ravel(), 0, -1, np.inf, np.nan])}
    assert_agrees(b.model(*outputs), feeds, "onnxruntime")


@needs_new_onnxruntime
def test_integers_wrap_in_a_cast_but_saturate_when_quantized():
    b, outputs = Builder(25), []
    x, whole = b.input("x", ("n",)), b.input("whole", ("n",), np.int64)
    for dtype in INTEGERS:
        limits = ml_dtypes.iinfo(dtype.numpy)
        in_range = b.Clip(x, limits.min - 0.25, limits.max + 0.25)
        outputs += [b.Cast(in_range, to=code_of(dtype)), b.Cast(whole, to=code_of(dtype))]
        outputs.append(b.QuantizeLinear(x, 0.5, np.array(1, dtype.numpy)))
    feeds = {"x": np.arange(-80, 80, dtype=np.float32) / 4, "whole": np.arange(-80, 80)}
    assert_agrees(b.model(*outputs), feeds, "onnxruntime")


@pytest.mark.parametrize("dtype", [MINIFLOATS[0], INTEGERS[0]], ids=str)
def test_codes_move_as_they_are(dtype):
    b, levels = Builder(25), every(dtype)
    x, count = b.input("x", ("n", 37), dtype.numpy), b.input("count", (), np.int64)
    body = b.subgraph(
        [(np.int64, 0), (bool, 0), (dtype.numpy, 2)],
        lambda _, going, state: [going, b.Transpose(state)],
    )
    outputs = [
        b.Transpose(x),
        b.Pad(x, [1, 0, 0, 2]),
        b.Pad(x, [1, 0, 0, 2], np.array(levels[5])),
        b.Flatten(b.Unsqueeze(b.Pad(x, [0, 3, 0, 0], mode="reflect"), [0])),
        b.Transpose(levels[:6].reshape(2, 3)),
        b.ConstantOfShape(b.Shape(x), value=numpy_helper.from_array(levels[3:4])),
        b.Loop(count, np.array(True), random.choice(levels, (9, 9)), body=body),
    ]
    feeds = {"x": random.choice(levels, (21, 37)), "count": np.array(3)}
    assert_agrees(b.model(*outputs), feeds)


def test_tests_and_products_of_eight_bit_floats():
    b, dtype = Builder(21), ml_dtypes.float8_e5m2
    x, a = b.input("x", (256,), dtype), b.input("a", (2, 3), dtype)
    weights, zero = random.integers(-4, 5, (3, 5)).astype(dtype), np.zeros((), dtype)
    product = b.QLinearMatMul(a, 0.5, zero, weights, 0.25, zero, 2.0, zero)
    feeds = {"x": np.arange(256, dtype=np.uint8).view(dtype), "a": weights[:, :2].T}
    is_nan, is_inf, result = native(b.model(b.IsNaN(x), b.IsInf(x), product), feeds)
    assert (is_nan.sum(), np.flatnonzero(is_inf).tolist()) == (6, [0x7C, 0xFC])
    assert_same(result, (np.float32(feeds["a"]) @ np.float32(weights) / 16).astype(dtype))


def test_blocks_scaled_by_powers_of_two():
    b = Builder(25)
    scales = np.exp2(random.integers(-3, 3, (3, 2))).astype(ml_dtypes.float8_e8m0fnu)
    zero = np.zeros((3, 2), ml_dtypes.float4_e2m1fn)
    codes = b.QuantizeLinear(b.input("x", (3, 60)), scales, zero, block_size=32)
    y = b.DequantizeLinear(codes, scales, block_size=32, output_dtype=TensorProto.FLOAT16)
    x, steps = normal(random, 3, 60) * 3, np.float32(scales).repeat(32, 1)[:, :60]
    expected = np.float32((x / steps).astype(zero.dtype)) * steps
    assert_same(*native(b.model(y), {"x": x}), np.float16(expected))


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint2, ml_dtypes.float8_e4m3fn])
def test_weights_are_decoded_from_an_external_file(dtype, tmp_path):
    b, weights = Builder(25), random.integers(0, 4, (33, 7)).astype(dtype)
    zero = (random.integers(0, 3, (3, 7)) * ("int" in dtype.__name__)).astype(dtype)
    real = b.DequantizeLinear(weights, normal(random, 3, 7), zero, axis=0, block_size=16)
    proto, feeds = b.model(b.MatMul(b.input("x", ("n", 33)), real)), {"x": normal(random, 5, 33)}
    model = assert_matches_reference(proto, feeds, backends=["native"])
    assert launches(model) == [["matmul_blocks" if "int" in dtype.__name__ else "matmul"]]
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert_same(*native(tmp_path / "m.onnx", feeds), *run(model, feeds))


def test_the_onnxruntime_interface_names_types_as_onnx_does():
    for dtype in NARROW:
        assert (
            type_name(dtype.numpy) == f"tensor({TensorProto.DataType.Name(code_of(dtype)).lower()})"
        )


def narrow_ends():
    b = Builder(21)
    x = b.Cast(b.input("x", ("n",), ml_dtypes.int4), to=TensorProto.FLOAT8E4M3FN)
    feeds = np.arange(-8, 7).astype(ml_dtypes.int4)
    return b, x, {"x": feeds}, np.float32(feeds).astype(ml_dtypes.float8_e4m3fn)


def test_a_saved_model_keeps_its_types(tmp_path):
    b, y, feeds, expected = narrow_ends()
    kilnc.compile(b.model(y), backends=["native"]).save(tmp_path / "m.kiln")
    model = kilnc.load(tmp_path / "m.kiln")
    assert_same(*run(model, feeds), expected)
    with pytest.raises(kilnc.InputError, match="must be int4, not uint8"):
        model.run({"x": np.zeros(3, np.uint8)})


@pytest.mark.filterwarnings("ignore::kilnc.KilnWarning")
@needs_new_onnxruntime
def test_codes_pass_between_regions():
    b, y, feeds, expected = narrow_ends()
    folded = b.Cast(np.float32([0.5, -3]), to=TensorProto.FLOAT8E5M2)
    texts = [b.Cast(codes, to=TensorProto.STRING) for codes in (y, folded)]
    first, second = kilnc.compile(b.model(*texts)).run(feeds).values()
    assert list(map(float, first)) == expected.tolist()
    assert list(map(float, second)) == [0.5, -3]
