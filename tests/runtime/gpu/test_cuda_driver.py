"""The runtime with no NVIDIA driver, and with a mock of the driver."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kilnc
from tests.support.gpu_networks import compiled, network
from tests.support.gpus import EMULATED, has_gpu
from tests.support.networks import images
from tests.support.systems import CAN_EXPORT, needs_fork

without_gpu = pytest.mark.skipif(has_gpu(), reason="there is a GPU")


@without_gpu
def test_without_a_driver_nothing_runs_and_all_else_works(tmp_path, monkeypatch, capsys):
    (model := compiled("residual", "cuda")).save(path := tmp_path / "m.kiln")
    proto, feeds = network("residual")[0], images(1)
    for attempt in (
        lambda: model.run(feeds),
        lambda: kilnc.load(path),
        lambda: kilnc.tune(proto, 1, target="cuda"),
        lambda: kilnc.compile(proto, target="cuda", backends=["native", "onnxruntime"]),
        lambda: kilnc.Reorder((2,), target="cuda")(np.zeros(2, "f4")),
    ):
        with pytest.raises(kilnc.DeviceError, match=r"no NVIDIA driver|no GPU"):
            attempt()
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(kilnc.DeviceError, match=r"pip install \"kilnc\[cuda\]\""):
        model.run(feeds)


@needs_fork
@pytest.mark.skipif(not CAN_EXPORT, reason="the mock driver needs Linux and cc")
def test_the_runtime_speaks_to_a_driver_through_nvidia_s_bindings(tmp_path):
    for target in "cuda", EMULATED:
        compiled("transformer", target, "bf16").save(tmp_path / f"{target}.kiln")
    line = [sys.executable, "-m", "tests.runtime.gpu.mock_driver", tmp_path]
    done = subprocess.run(line, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert (done.returncode, done.stdout) == (0, "All is well.\n"), done.stderr
