"""Reading damaged files, and writing without harming the old one."""

import os
import struct

import numpy as np
import pytest

import kilnc
from tests.runtime.conftest import output
from tests.support.networks import tokens


def test_any_altered_or_missing_byte_is_refused(saved, tmp_path):
    whole, path = saved.read_bytes(), tmp_path / "damaged.kiln"
    places = [*range(0, 40, 3), *np.linspace(40, len(whole) - 1, 60, dtype=int).tolist()]
    for place in places:
        path.write_bytes(whole[:place])
        with pytest.raises(kilnc.ArtifactError, match=r"empty|truncated"):
            kilnc.load(path)
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        with pytest.raises(kilnc.ArtifactError):
            kilnc.load(path)


def test_a_newer_format_is_refused(saved, tmp_path):
    whole = saved.read_bytes()
    (tmp_path / "new.kiln").write_bytes(whole[:8] + struct.pack("<Q", 99) + whole[16:])
    with pytest.raises(kilnc.ArtifactError, match=r"format version 99.*Upgrade"):
        kilnc.load(tmp_path / "new.kiln")


def test_a_failed_save_leaves_the_old_file(saved, tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    model, path = kilnc.load(saved), tmp_path / "model.kiln"
    path.write_bytes(b"precious")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(kilnc.ArtifactError, match="No space left"):
        model.save(path)
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [
        (path.name, b"precious")
    ]


def test_a_loaded_model_can_be_saved_over_its_own_file(saved, tmp_path):
    path, feeds = tmp_path / "model.kiln", tokens(1, 5)
    path.write_bytes(saved.read_bytes())
    model = kilnc.load(path)
    model.save(path)
    assert path.read_bytes() == saved.read_bytes()
    np.testing.assert_array_equal(output(model, feeds), output(kilnc.load(path), feeds))


@pytest.mark.parametrize("mode", [0o600, 0o444, 0o664])
def test_saving_over_a_file_keeps_its_mode(saved, tmp_path, mode):
    (path := tmp_path / "model.kiln").touch()
    path.chmod(mode)
    mode = path.stat().st_mode & 0o777  # Windows keeps only whether it is read-only.
    kilnc.load(saved).save(path)
    assert (path.stat().st_mode & 0o777, path.read_bytes()) == (mode, saved.read_bytes())
