"""Timing one kernel on random operands, with its weights as cold as they are in its model."""

from __future__ import annotations

import statistics
from abc import ABC, abstractmethod
from functools import lru_cache, partial

import numpy as np

from kilnc.base import dims
from kilnc.compiler.kernel import Kernel
from kilnc.measure.timer import sample, time_once
from kilnc.runtime import abi
from kilnc.runtime.gpu import Device
from kilnc.runtime.gpu.device import Memory
from kilnc.runtime.gpu.kernels import FAULT_WORDS
from kilnc.runtime.native.memory import aligned_bytes
from kilnc.tuning.measurement.operands import Operands
from kilnc.tuning.task import TuningTask

_MAX_COLD_BYTES = 256 << 20  # More than any last-level cache that two cores, or a GPU, could fill.
_MIN_COLD_BYTES = 4096  # Smaller constants may decide what is computed, and keep their values.
_FILLER = 0x3C  # Repeated, this byte is an ordinary number in every type.
_SAMPLE_SECONDS = 5e-4
_MAX_GRAPH_CALLS = 32


class _ColdWeights:
    """A ring of memory as large as the model's weights. Each call reads the least recent part."""

    def __init__(self, size: int, device: Device | None) -> None:
        self._next = 0
        if device:
            self.memory = device.allocate(size)
            device.fill(self.memory, _FILLER)
        else:
            (array := aligned_bytes(size))[...] = _FILLER
            self.memory = Memory(array.ctypes.data, size, array)

    def take(self, size: int) -> int:
        start = self._next if self._next + size <= self.memory.size else 0
        self._next = start + -(-size // abi.ALIGNMENT) * abi.ALIGNMENT
        return self.memory.address + start


_cold_weights = lru_cache(maxsize=1)(_ColdWeights)


class KernelTimer(ABC):
    device: Device | None = None

    def __init__(self, task: TuningTask, kernel: Kernel, operands: Operands) -> None:
        definition, self.operands = kernel.definition, operands
        self._buffers = list(map(operands.buffer, definition.arguments, kernel.layouts))
        self._sizes = [operands.sizes[size.name] for size in definition.sizes]
        self._weights = _cold_weights(min(task.weight_bytes, _MAX_COLD_BYTES), self.device)
        self._is_cold = [
            tensor.name in definition.constants - operands.indices
            and _MIN_COLD_BYTES <= buffer.nbytes <= self._weights.memory.size
            for tensor, buffer in zip(definition.arguments, self._buffers, strict=True)
        ]

    @staticmethod
    def of(task: TuningTask, kernel: Kernel, operands: Operands) -> KernelTimer:
        return (_GpuTimer if kernel.target.gpu else _CpuTimer)(task, kernel, operands)

    def run(self) -> float:
        """Computes the operands' outputs. Returns roughly the call's seconds, or 0 if unknown."""
        for output in self.operands.outputs:
            output.view(np.uint8)[...] = _FILLER
        return self._call()

    def _with_cold_weights(self, addresses: list[int]) -> list[int]:
        arguments = zip(addresses, self._buffers, self._is_cold, strict=True)
        return [self._weights.take(x.nbytes) if cold else at for at, x, cold in arguments]

    @abstractmethod
    def _call(self) -> float: ...

    @abstractmethod
    def time(self) -> float:
        """The median seconds of as many calls as fit in `_SAMPLE_SECONDS`."""


class _CpuTimer(KernelTimer):
    def __init__(self, task: TuningTask, kernel: Kernel, operands: Operands) -> None:
        super().__init__(task, kernel, operands)
        self._launcher, self._addresses = kernel.link(), [x.ctypes.data for x in self._buffers]
        scratch = kernel.resources.scratch_bytes(kernel.target.threads)
        self._scratch = dims.evaluate(scratch, operands.sizes)

    def _call(self, cold: bool = False) -> float:
        addresses = self._with_cold_weights(self._addresses) if cold else self._addresses
        arguments = np.array(addresses + self._sizes, np.uint64).tobytes()
        return time_once(partial(self._launcher.launch, arguments, self._scratch))

    def time(self) -> float:
        return statistics.median(sample(partial(self._call, cold=True), _SAMPLE_SECONDS))


class _GpuTimer(KernelTimer):
    """Uses the device's clock, since the host's would measure the cost of launching."""

    device: Device

    def __init__(self, task: TuningTask, kernel: Kernel, operands: Operands) -> None:
        self._launcher, self._count = kernel.link_to_device(), 1
        self.device = self._launcher.kernel.device
        super().__init__(task, kernel, operands)
        self._copies = list(map(self.device.upload, self._buffers))
        self._workspace = self.device.allocate(8 * FAULT_WORDS), self._launcher.scratch(self._sizes)

    def _call(self) -> float:
        self._launcher.run(self._buffers, self._sizes, has_gaps=True)
        return 0  # Most of the time went on copies.

    def time(self) -> float:
        addresses = [memory.address for memory in self._copies]
        workspace = [memory.address if memory else 0 for memory in self._workspace]
        calls = (self._with_cold_weights(addresses) for _ in range(self._count))
        launches = [self._launcher.launches(call, self._sizes, *workspace) for call in calls]
        seconds = max(statistics.median(self.device.time(launches)), 1e-9)
        self._count = min(int(_SAMPLE_SECONDS / seconds) + 1, _MAX_GRAPH_CALLS)
        return seconds
