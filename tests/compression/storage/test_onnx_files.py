"""Saving the compressed model."""

import copy

import onnx
import pytest

import kilnc
from kilnc.compression.storage import onnx_files
from kilnc.measure.accuracy import relative_error
from tests.compression.helpers import RESNET
from tests.support.models import run
from tests.support.networks import images


def test_the_source_is_never_overwritten(tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(copy.deepcopy(RESNET), path, save_as_external_data=True, location="weights")
    (tmp_path / "link.onnx").hardlink_to(path)
    before, result = path.read_bytes(), kilnc.compress(path, images(4))
    for name in ("m.onnx", "link.onnx", "weights"):
        with pytest.raises(kilnc.ArtifactError, match="would overwrite"):
            result.save(tmp_path / name)
    assert path.read_bytes() == before
    assert kilnc.compress(RESNET, plan=result.plan).model == result.model


def test_a_model_too_large_for_one_file_keeps_its_weights_beside_it(
    compressed, tmp_path, monkeypatch
):
    monkeypatch.setattr(onnx_files, "MAX_FILE_BYTES", 100)
    compressed.save(tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx.data").exists()
    whole, split = (
        run(kilnc.compile(m), images(2)) for m in (compressed.model, tmp_path / "m.onnx")
    )
    assert relative_error(split, whole) == 0
