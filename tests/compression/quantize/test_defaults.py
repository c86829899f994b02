"""What is quantized for each target, and the patterns that other runtimes fuse."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import kilnc
from kilnc.compiler.graph.quantize.small_weights import MAX_SUM, largest_sums
from tests.compression.helpers import DATA, PERCEPTRON, RESNET, dense, error_of
from tests.support.models import Builder, normal
from tests.support.networks import images, weight

VNNI = "x86-64-v4-vnni"


def fused_by_onnxruntime(proto, folder):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "fused.onnx")
    onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return Counter(node.op_type for node in onnx.load(folder / "fused.onnx").graph.node)


@pytest.mark.parametrize(("target", "largest"), [("x86-64-v3", 63), (VNNI, 127), ("x86-64", 63)])
def test_weights_have_7_bits_where_8_would_saturate(target, largest):
    model = kilnc.compress(PERCEPTRON, DATA, target=target).model
    codes = [x for x in map(numpy_helper.to_array, model.graph.initializer) if x.ndim == 2]
    assert {abs(x).max() for x in codes} == {largest}


def test_a_layer_that_gains_nothing_stays_in_float_unless_a_strategy_selects_it():
    b = Builder()
    x = b.Conv(b.input("x", (1, 256, 16, 16)), weight(256, 1, 3, 3), group=256, name="depthwise")
    proto = b.model(b.Conv(b.Relu(x), weight(256, 256, 1, 1), name="pointwise"))

    def quantized(config=None, target=VNNI):
        rows = kilnc.compression.explain(proto, config, target=target)
        return {x["consumer"] for x in rows if x["method"].startswith("static")}

    assert quantized() == {"pointwise"}
    assert quantized([{"methods": {"input": "minmax"}}]) == {"depthwise", "pointwise"}


def test_onnx_runtime_fuses_a_residual_network(compressed, tmp_path):
    fused = fused_by_onnxruntime(compressed.model, tmp_path)
    assert [fused[x] for x in ("QLinearConv", "QLinearAdd", "QGemm")] == [3, 1, 1]


def test_onnx_runtime_fuses_a_product_with_a_bias(tmp_path):
    b = Builder()
    proto = b.model(b.Add(b.MatMul(b.input("x", (1, 9, 32)), weight(32, 16)), weight(16)))
    model = kilnc.compress(proto, {"x": normal(np.random.default_rng(0), 8, 9, 32)}).model
    assert fused_by_onnxruntime(model, tmp_path)["MatMulIntegerToFloat"] == 1


def test_batch_norms_and_smoothing_fold_into_the_layer_before(tmp_path):
    b, loudness = Builder(), np.float32([-80, 0, 50] + [1] * 29)
    x = b.Conv(b.input("image", ("n", 3, 12, 12)), weight(32, 3, 3, 3), name="first")
    x = b.BatchNormalization(x, loudness, weight(32), weight(32), abs(weight(32)) + 1, name="norm")
    proto = b.model(b.Conv(b.Relu(x), weight(8, 32, 1, 1) / (abs(loudness) + 1)[:, None, None]))
    result = kilnc.compress(proto, images(64), [{"methods": {"input": "minmax"}}])
    assert not {"BatchNormalization", "Mul"} & {node.op_type for node in result.model.graph.node}
    assert any("smoothing" in entry for entry in result.plan["quantizer"]["nodes"].values())
    assert error_of(result, proto, images(4, seed=1)) < 0.04
    assert fused_by_onnxruntime(result.model, tmp_path)["QLinearConv"] == 1


@pytest.mark.parametrize("options", [{}, {"prune": 0.5, "quantize": False}, {"weights": "int4"}])
def test_huge_finite_data_is_refused(options):
    (data := {"x": DATA["x"].copy()})["x"][7, 1] = 3e38
    with pytest.raises(kilnc.InputError, match="infinity or NaN"):
        kilnc.compress(PERCEPTRON, data, **options)


def test_huge_finite_weights_are_refused():
    data = {"x": normal(np.random.default_rng(0), 4, 8) * 1e-30}
    with pytest.raises(kilnc.ModelError, match="values beyond"):
        kilnc.compress(dense(np.full((8, 8), 3e38, np.float32), "n"), data)


def test_a_gpu_is_no_target():
    with pytest.raises(kilnc.ConfigurationError, match="only for CPUs"):
        kilnc.compress(RESNET, images(2), target="cuda")


@pytest.mark.parametrize("is_transposed", [False, True])
def test_without_vnni_only_channels_with_large_runs_get_coarser_scales(is_transposed):
    b, weights = Builder(), weight(64, 2)
    weights[:, 0], weights[5, 1] = 1, 9
    x = b.input("x", ("n", 64))
    y = b.Gemm(x, weights.T.copy(), transB=1) if is_transposed else b.MatMul(x, weights)
    model = kilnc.compress(
        b.model(y), {"x": normal(np.random.default_rng(0), 8, 64)}, target="x86-64-v3"
    ).model
    (codes,) = (x for x in map(numpy_helper.to_array, model.graph.initializer) if x.ndim == 2)
    codes = codes.T if is_transposed else codes
    assert largest_sums(codes, 0).max() <= MAX_SUM
    assert codes[:, 0].max() < 40 and codes[5, 1] == 63
