"""The built-in backends, and users' own."""

import contextlib

import numpy as np
import onnx
import pytest

import kilnc
from kilnc.runtime.backends import Settings, find_backend, serialization
from tests.partition.models import BOTH, FEEDS, by_name, layers, placed
from tests.support.models import Builder, assert_close, assert_matches_reference, reference
from tests.support.networks import encoder, images, residual_network, tokens, weight


def test_patterns_and_a_combining_rule_bound_a_backends_regions(plugins):
    b = Builder()
    x = b.input("x", (5, 16))
    for name in "one", "two", "shunned":
        x = b.Relu(b.MatMul(x, weight(16, 16), name=name), name=f"{name}'s")
    model = assert_matches_reference(
        b.model(x),
        FEEDS,
        backends=["native", "pairs"],
        estimator=lambda model, backend: len(model.graph.node) * (backend == "native"),
    )
    assert placed(model) == [
        ("pairs", "one", "one's"),
        ("pairs", "two", "two's"),
        ("native", "shunned", "shunned's"),
    ]


def test_a_backend_brings_an_operator_of_its_own(plugins):
    model = kilnc.compile(proto := layers("ours.Double"), backends=["native", "doubler"])
    assert [region.backend for region in model.placement] == ["native", "doubler", "native"]
    assert all(region.seconds > 0 for region in model.placement)
    first, second = map(onnx.numpy_helper.to_array, proto.graph.initializer)
    expected = np.tanh(2 * np.maximum(FEEDS["x"] @ first, 0) @ second)
    assert_close(*model.run(FEEDS).values(), expected)
    with pytest.raises(kilnc.BackendError, match="'absent' cannot be loaded"):
        kilnc.compile(layers(), backends=["absent"])


def test_external_and_very_large_weights_reach_another_backend(tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "_MAX_WEIGHT_BYTES", 1)
    expected = reference(proto := layers(), FEEDS)
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    model = kilnc.compile(tmp_path / "m.onnx", backends=BOTH, estimator=by_name(second=0, tanh=0))
    assert_close(*model.run(FEEDS).values(), *expected)


@pytest.mark.parametrize("backend", ["openvino", "torch"])
def test_the_optional_backends(backend):
    for proto, feeds in (encoder(1), tokens(2, 7)), (residual_network(), images(2)):
        model = assert_matches_reference(proto, feeds, tolerance=1e-4, backends=[backend])
        assert {region.backend for region in model.placement} == {backend}


def test_pytorch_resizes_and_pads_as_onnx_does():
    b, feeds = Builder(), {"x": weight(2, 4, 7, 6)}
    x, scales = b.input("x", (2, 4, 7, 6)), np.float32([1, 1, 2, 0.6])
    resizes = [
        b.Resize(x, None, *target, mode=mode, coordinate_transformation_mode=coordinates)
        for target in ([scales], [None, [2, 4, 5, 13]])
        for mode, coordinates in [
            *(("linear", own) for own in ("half_pixel", "align_corners", "pytorch_half_pixel")),
            ("nearest", "asymmetric"),
        ]
    ]
    windows = {"strides": [2, 3], "pads": [1, 0, 0, 1]}
    proto = b.model(
        *resizes,
        b.ConvTranspose(
            x, weight(4, 3, 3, 3), weight(6), group=2, output_padding=[1, 2], **windows
        ),
        b.MaxPool(x, kernel_shape=[3, 2], ceil_mode=1, **windows),
        b.Conv(x, weight(3, 4, 2, 3), auto_pad="SAME_LOWER", strides=[2, 2]),
        b.AveragePool(x, kernel_shape=[2, 3], auto_pad="SAME_UPPER", strides=[1, 2]),
        b.InstanceNormalization(x, weight(4), weight(4)),
    )
    assert_matches_reference(proto, feeds, backends=["torch"])


def test_a_node_that_overwrites_its_input_is_refused_by_name():
    b = Builder()
    proto = b.model(b.Abs(b.Relu(b.input("x", (2,)))))
    proto.graph.node[0].output[0] = proto.graph.node[1].input[0] = "x"
    with pytest.raises(kilnc.ModelError, match="'Relu0' depends on its own output"):
        kilnc.compile(proto, backends=["native", "onnxruntime"])


@pytest.mark.parametrize(("precision", "expected"), [("f32", "ieee"), ("tf32", "tf32")])
def test_pytorch_uses_tf32_only_where_it_is_asked_for(precision, expected, monkeypatch):
    import torch

    from kilnc.runtime.backends.torch.interpreter import Interpreter

    kinds = torch.backends.cudnn.conv, torch.backends.cudnn.rnn, torch.backends.cuda.matmul
    before, seen = [kind.fp32_precision for kind in kinds], []
    monkeypatch.setattr(
        Interpreter, "__call__", lambda *_: seen.extend(x.fp32_precision for x in kinds) or []
    )
    monkeypatch.setattr(Interpreter, "__init__", lambda *_, device: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "autocast", lambda *_: contextlib.nullcontext())
    for target in "cuda", "host":
        find_backend("torch").load(None, Settings(1, precision, target))({})
    assert seen == [expected] * 3 + before and before == [kind.fp32_precision for kind in kinds]
