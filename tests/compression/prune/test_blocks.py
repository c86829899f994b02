"""Dropping residual blocks."""

import numpy as np
import pytest

import kilnc
from kilnc.compiler.onnx import read_source
from kilnc.compression.graph.network import Network
from kilnc.compression.prune.blocks import find_blocks
from tests.compression.helpers import DATA, PERCEPTRON, UNSEEN, distiller, error_of
from tests.support.models import Builder, normal
from tests.support.networks import encoder, reseed, weight

pytestmark = pytest.mark.filterwarnings("ignore:The compressed model")


def stack(strengths=(1, 0.3, 1, 1)):
    reseed()
    b = Builder()
    x = b.Gemm(b.input("x", ("n", 6)), weight(6, 16))
    for number, strength in enumerate(strengths):
        hidden = b.Relu(b.Gemm(x, weight(16, 64), weight(64), name=f"up{number}"))
        branch = b.Gemm(hidden, weight(64, 16) * strength / 2, weight(16) / 9, name=f"down{number}")
        x = b.Add(x, branch, name=f"block{number}")
    return b.model(b.Gemm(x, weight(16, 5), name="last"))


def test_a_transformer_has_two_blocks_in_each_layer():
    assert len(find_blocks(Network(read_source(encoder(layers=3)), 1))) == 6


def test_the_weakest_block_goes_and_later_layers_make_up_for_it():
    result = kilnc.compress(proto := stack(), DATA, blocks=0.75, quantize=False)
    assert result.plan["pruner"]["blocks"] == result.report["dropped_blocks"] == ["block1"]
    assert not {"up1", "down1"} & {node.name for node in result.model.graph.node}
    with pytest.warns(kilnc.KilnWarning, match="not refitted"):
        bare = kilnc.compress(proto, plan=result.plan)
    assert error_of(result, proto, UNSEEN) < error_of(bare, proto, UNSEEN) / 2
    assert kilnc.compress(proto, DATA, plan=result.plan).model == result.model


@pytest.mark.parametrize("padding", [{"pads": [1] * 4}, {"auto_pad": "SAME_UPPER"}])
def test_a_strided_convolution_repairs_its_stream(padding):
    b = Builder()
    x = b.input("x", ("n", 8, 10, 10))
    y = b.Add(x, b.Conv(x, weight(8, 8, 1, 1) / 2))
    shortcut = b.MaxPool(y, kernel_shape=[1, 1], strides=[2, 2])
    proto = b.model(b.Add(shortcut, b.Conv(y, weight(8, 8, 3, 3), strides=[2, 2], **padding)))
    data, unseen = ({"x": normal(np.random.default_rng(n), n, 8, 10, 10)} for n in (200, 5))
    assert error_of(kilnc.compress(proto, data, blocks=0.1, quantize=False), proto, unseen) < 0.02


def test_a_pruned_depthwise_layer_after_a_dropped_block_is_refitted():
    reseed()
    b = Builder()
    x = b.input("x", ("n", 8, 6, 6))
    y = b.Conv(b.Add(x, b.Conv(x, weight(8, 8, 1, 1) / 4)), weight(64, 8, 1, 1))
    y = b.Conv(y, weight(64, 1, 3, 3), group=64, name="depthwise")
    proto = b.model(b.Conv(y, weight(2, 64, 1, 1)))
    data, unseen = ({"x": normal(np.random.default_rng(n), n, 8, 6, 6)} for n in (200, 5))
    result = kilnc.compress(proto, data, prune=0.75, blocks=0.1, quantize=False)
    assert "depthwise" in result.plan["pruner"]["refit"] and error_of(result, proto, unseen) < 0.2


def test_blocks_go_with_channels_distillation_and_int8():
    result = kilnc.compress(proto := stack(), DATA, distiller(epochs=1), prune=0.75, blocks=0.75)
    assert [row["stage"] for row in result.report["stages"]] == ["pruned", "distilled", "quantized"]
    assert "up1" not in result.plan["pruner"]["groups"] and error_of(result, proto, UNSEEN) < 0.5


def test_the_search_drops_an_idle_block():
    proto = stack((1, 1e-4, 1, 1))
    result = kilnc.compress(proto, DATA, quantize=False, max_size=proto.ByteSize() * 0.78)
    assert result.report["dropped_blocks"] == ["block1"] and error_of(result, proto, UNSEEN) < 0.02


def test_mistakes():
    with pytest.raises(kilnc.ModelError, match="no block to drop"):
        kilnc.compress(PERCEPTRON, DATA, blocks=0.5)
    with pytest.raises(kilnc.InputError, match="needs data"):
        kilnc.compress(stack(), blocks=0.5, quantize=False)
    with pytest.raises(kilnc.ConfigurationError, match="above 0 and at most 1"):
        kilnc.compress(stack(), DATA, blocks=2)
