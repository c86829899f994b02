"""What the tests of GPU code share."""

import ctypes
import importlib.metadata
import re
import subprocess

import pytest

import kilnc
from kilnc.runtime.arguments import dlpack
from kilnc.runtime.gpu.discovery import find_device

EMULATED = "cuda-emulated"


def has_gpu():
    try:
        return bool(find_device(False, 80))
    except kilnc.DeviceError:
        return False


class OnDevice:
    """Another library's array on the emulated GPU, whose memory is the CPU's."""

    def __init__(self, array, number=0):
        self.array, self.number, self.streams = array, number, []

    def __dlpack_device__(self):
        return 2, self.number

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        capsule = self.array.__dlpack__()
        ctypes.c_int32.from_address(dlpack._pointer_in(capsule, b"dltensor") + 8).value = 2
        return capsule


def ptx_of(model):
    """Of each kernel."""
    sections = model.artifact.sections
    return [bytes(sections[kernel["code"]]).decode() for kernel in model.variant["kernels"]]


def ptxas():
    """NVIDIA's assembler, from the package that the `test` extra installs."""
    if not any(importlib.metadata.distributions(name="nvidia-cuda-nvcc")):
        pytest.skip("NVIDIA has no ptxas for this system")
    return next(
        x.locate() for x in importlib.metadata.files("nvidia-cuda-nvcc") if x.stem == "ptxas"
    )


def assemble(ptx, architecture, folder):
    """The bytes that `ptxas` says it spills, and the most registers that it uses."""
    (source := folder / "kernel.ptx").write_text(ptx)
    line = [ptxas(), "-v", f"-arch={architecture}", source, "-o", folder / "kernel"]
    # It reports on standard error, but on Windows on standard output.
    done = subprocess.run(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    spills, registers = (
        list(map(int, re.findall(pattern, done.stdout)))
        for pattern in (r"(\d+) bytes spill", r"Used (\d+) registers")
    )
    assert len(registers) == ptx.count(".entry ") == len(spills) / 2
    return sum(spills), max(registers, default=0)
