"""`compress` from end to end, and its report."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import kilnc
from kilnc.measure.accuracy import relative_error
from tests.compression.helpers import DATA, PERCEPTRON, RESNET, UNSEEN
from tests.support.models import (
    Builder,
    launches,
    reference,
    run,
)
from tests.support.networks import encoder, images, tokens


def test_the_result_is_standard_onnx_and_is_close(compressed, integer_level):
    assert {node.domain for node in compressed.model.graph.node} == {""}
    feeds = images(5, seed=1)
    ours = run(kilnc.compile(compressed.model, target=integer_level), feeds)
    assert 1e-4 < relative_error(ours, reference(RESNET, feeds)) < 0.06
    assert relative_error(ours, reference(compressed.model, feeds)) < 5e-3


def test_the_report_has_size_and_latency(compressed):
    report = json.loads(json.dumps(compressed.report))
    assert report["quantized_nodes"] == 6 and min(report["seconds"].values()) > 0
    assert report["bytes"]["before"] == pytest.approx(RESNET.ByteSize(), rel=0.1)
    assert report["bytes"]["after"] == pytest.approx(compressed.model.ByteSize(), rel=0.1)


@pytest.mark.parametrize("method", ["static", "dynamic"])
def test_an_old_transformer_keeps_its_dynamic_dimensions_and_its_fused_attention(method):
    proto, feeds = encoder(width=64, vocabulary=2000), [tokens(2, n) for n in range(3, 19)]
    result = kilnc.compress(proto, feeds, [{"methods": {"input": method}}])
    assert result.model.ByteSize() < proto.ByteSize() / 2
    model = kilnc.compile(result.model)
    assert sum({"matmul", "attend"} <= {*one} for one in launches(model)) == 2
    unseen = tokens(3, 33)
    assert relative_error(run(model, unseen), reference(proto, unseen)) < 0.05
    assert relative_error(run(model, unseen), reference(result.model, unseen)) < 0.02


def test_models_with_nothing_to_do_are_refused(compressed):
    b = Builder()
    with pytest.raises(kilnc.ModelError, match="nothing to quantize"):
        kilnc.compress(b.model(b.Relu(b.input("image", (1, 3, 12, 12)))), images(2))
    with pytest.raises(kilnc.ModelError, match="quantized already"):
        kilnc.compress(compressed.model, images(2))


@pytest.mark.parametrize("density", [0, -0.5, 1.5, float("nan"), "half", True])
def test_a_density_must_be_a_share(density):
    with pytest.raises(kilnc.ConfigurationError, match="above 0 and at most 1"):
        kilnc.compress(PERCEPTRON, prune=density, quantize=False)


def test_one_command_prunes_quantizes_and_compiles(tmp_path):
    onnx.save(PERCEPTRON, tmp_path / "m.onnx")
    np.savez(tmp_path / "data.npz", **DATA)
    line = "compress m.onnx --data data.npz --prune 0.5 -o small.kiln"
    done = subprocess.run(
        [sys.executable, "-m", "kilnc", *line.split()], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0 and "2 groups are pruned" in done.stdout, done.stderr
    assert json.loads((tmp_path / "small.plan.json").read_text("utf-8"))["format"] == 2
    assert not (tmp_path / "small.onnx.stages").exists()
    ours = list(kilnc.load(tmp_path / "small.kiln").run(UNSEEN).values())
    assert relative_error(ours, reference(PERCEPTRON, UNSEEN)) < 0.3
