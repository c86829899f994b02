"""Device discovery: opens the GPU, real or emulated, once for each process."""

import threading
from functools import cache

from kilnc.base.errors import DeviceError
from kilnc.base.locks import fork_safe
from kilnc.base.target import GPUS, Target
from kilnc.runtime.gpu.cuda import CudaDevice
from kilnc.runtime.gpu.device import Device
from kilnc.runtime.gpu.emulated import EmulatedDevice

_lock = fork_safe(threading.Lock())


def device_for(target: Target) -> Device:
    assert target.gpu is not None
    return find_device(target.gpu.is_emulated, target.gpu.capability)


def find_device(is_emulated: bool, capability: int) -> Device:
    """The first visible GPU. Raises `DeviceError` if there is none that can run such code."""
    with _lock:
        device = _open(is_emulated)
    if device.capability < capability:
        raise DeviceError(
            f"The GPU, {device.name}, has compute capability {device.capability / 10:.1f}, but "
            f"this code needs {capability / 10:.1f}. Recompile for an older target, or change GPU."
        )
    gpus = (target.gpu for target in GPUS if target.gpu)
    needed = next(gpu.shared_bytes for gpu in gpus if gpu.capability == capability)
    if device.shared_bytes < needed:  # A newer GPU may have less.
        raise DeviceError(
            f"The GPU, {device.name}, gives a block {device.shared_bytes >> 10} KB of shared "
            f"memory, but this code needs {needed >> 10} KB. Recompile for the target 'cuda'."
        )
    return device


@cache
def _open(is_emulated: bool) -> Device:
    return EmulatedDevice() if is_emulated else CudaDevice()
