"""An NVIDIA GPU, through the driver's API. The driver compiles the PTX, so no toolkit is needed."""

from __future__ import annotations

import ctypes
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

from kilnc.base.errors import DeviceError, brief
from kilnc.runtime.gpu.device import Device, Launch, Memory

_NO_DRIVER = "There is no NVIDIA driver that can be used. Check that nvidia-smi works"
_MESSAGES = {
    "CUDA_ERROR_NO_DEVICE": "There is no GPU visible to this process. Check CUDA_VISIBLE_DEVICES",
    "CUDA_ERROR_STUB_LIBRARY": _NO_DRIVER,
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": _NO_DRIVER,
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": "The NVIDIA driver is too old. Install 525 or later",
    "CUDA_ERROR_OUT_OF_MEMORY": "The GPU has too little memory",
}
_OLDEST_DRIVERS = {12: "525", 13: "580"}  # For each major version of CUDA, and of its bindings.
_LAUNCH_FAILED = "A launch on the GPU has failed"


@dataclass(eq=False)
class _Handle:
    """A CUDA object, destroyed when this is dropped. It `keeps` its dependencies alive."""

    raw: Any
    keeps: object = None


class CudaDevice(Device):
    def __init__(self) -> None:
        try:
            self._api = api = import_module("cuda.bindings.driver")
        except ImportError:
            remedy = 'Run: pip install "kilnc[cuda]"'
            raise DeviceError(f"NVIDIA's CUDA bindings are not installed. {remedy}") from None
        try:
            started, (_, version) = api.cuInit(0), api.cuDriverGetVersion()
        except (OSError, RuntimeError) as error:
            raise DeviceError(f"{_NO_DRIVER} ({brief(error)}).") from None
        check = partial(self._checked, failure="The GPU cannot be opened")
        check(started)
        _check_driver(version // 1000, api.CUDA_VERSION // 1000)
        device = check(api.cuDeviceGet(0))
        kinds, query = api.CUdevice_attribute, api.cuDeviceGetAttribute
        major = check(query(kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device))
        minor = check(query(kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device))
        shared = kinds.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        self.shared_bytes = check(query(shared, device))
        self.name = check(api.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
        self.capability = 10 * major + minor
        # Other libraries use the primary context too, so their arrays are valid in it.
        self._context = check(api.cuDevicePrimaryCtxRetain(device))
        self._process, self._local = os.getpid(), threading.local()

    def _checked(self, returned: tuple[Any, ...], failure: str) -> Any:
        status, *results = returned
        if status:
            raise DeviceError(f"{_MESSAGES.get(status.name, failure)} ({status.name}).")
        return results[0] if results else None

    def _call(self, name: str, *arguments: Any, failure: str = _LAUNCH_FAILED) -> Any:
        """Launches are asynchronous, so whichever call follows reports a kernel's failure."""
        if os.getpid() != self._process:
            raise DeviceError("CUDA cannot be used in a forked child. Spawn the process instead.")
        self._checked(self._api.cuCtxPushCurrent(self._context), failure)
        try:
            return self._checked(getattr(self._api, name)(*arguments), failure)
        except RuntimeError as error:  # The bindings look each function up in the driver.
            raise DeviceError(
                f"The NVIDIA driver lacks {name}. Update it ({brief(error)})."
            ) from None
        finally:
            self._api.cuCtxPopCurrent()

    def _owned(self, raw: Any, destroy: str, keeps: object = None) -> _Handle:
        def release() -> None:
            with suppress(DeviceError):
                self._call(destroy, raw)

        weakref.finalize(handle := _Handle(raw, keeps), release).atexit = False
        return handle

    @property
    def _stream(self) -> Any:
        if not hasattr(self._local, "stream"):
            raw = self._call("cuStreamCreate", int(self._api.CUstream_flags.CU_STREAM_NON_BLOCKING))
            self._local.stream = self._owned(raw, "cuStreamDestroy")
        return self._local.stream.raw

    @property
    def stream(self) -> int:
        return int(self._stream)

    def allocate(self, size: int) -> Memory:
        try:
            raw = self._call("cuMemAlloc", min(max(size, 1), 1 << 62))
        except DeviceError as error:
            raise DeviceError(f"{error} {size} more bytes were needed.") from None
        return Memory(int(raw), size, self._owned(raw, "cuMemFree"))

    def load(self, code: bytes, names: Sequence[str]) -> list[Any]:
        call = partial(self._call, failure="The NVIDIA driver cannot load a kernel")
        module = self._owned(call("cuModuleLoadData", code + b"\0"), "cuModuleUnload")
        functions = [call("cuModuleGetFunction", module.raw, name.encode()) for name in names]
        limit = self._api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        for function in functions:
            call("cuFuncSetAttribute", function, limit, self.shared_bytes)
        return [_Handle(function, module) for function in functions]

    def copy(self, destination: int, source: int, size: int) -> None:
        if size:
            self._call("cuMemcpyAsync", destination, source, size, self._stream)

    def fill(self, memory: Memory, byte: int) -> None:
        if memory.size:
            self._call("cuMemsetD8Async", memory.address, byte, memory.size, self._stream)

    def launch(self, launches: Sequence[Launch]) -> None:
        for launch in launches:
            grid = launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes
            function, parameters = launch.function.raw, _parameters(launch)
            self._call("cuLaunchKernel", function, *grid, self._stream, parameters, 0)

    def _graph(self, nodes: Sequence[Launch | _Handle]) -> _Handle:
        """A chain of launches, and of events to record between them."""
        graph, last = self._owned(self._call("cuGraphCreate", 0), "cuGraphDestroy"), list[Any]()
        for node in nodes:
            add, operand = "cuGraphAddEventRecordNode", getattr(node, "raw", None)
            if isinstance(node, Launch):
                add, operand = "cuGraphAddKernelNode", self._api.CUDA_KERNEL_NODE_PARAMS()
                operand.func, operand.sharedMemBytes = node.function.raw, node.shared_bytes
                operand.gridDimX, operand.blockDimX = node.blocks, node.threads
                operand.gridDimY = operand.gridDimZ = operand.blockDimY = operand.blockDimZ = 1
                operand.kernelParams = _parameters(node)
            last = [self._call(add, graph.raw, last, len(last), operand)]
        executable = self._call("cuGraphInstantiate", graph.raw, 0)
        return self._owned(executable, "cuGraphExecDestroy", nodes)

    def record(self, launches: Sequence[Launch]) -> Callable[[], None]:
        graph = self._graph(launches)
        return lambda: self._call("cuGraphLaunch", graph.raw, self._stream)

    def time(self, parts: Sequence[Sequence[Launch]]) -> list[float]:
        """Runs as one CUDA graph, so that the GPU never waits for Python between two events."""
        created = (self._call("cuEventCreate", 0) for _ in range(len(parts) + 1))
        events = [self._owned(event, "cuEventDestroy") for event in created]
        nodes: list[Launch | _Handle] = [events[0]]
        for part, end in zip(parts, events[1:], strict=True):
            nodes += [*part, end]
        self._call("cuGraphLaunch", (graph := self._graph(nodes)).raw, self._stream)
        self.finish()
        del graph
        pairs = itertools.pairwise(event.raw for event in events)
        return [self._call("cuEventElapsedTime", *pair) / 1e3 for pair in pairs]

    def finish(self) -> None:
        self._call("cuStreamSynchronize", self._stream)


def _check_driver(supported: int, needed: int) -> None:
    if supported < needed:
        older = f', or run: pip install "cuda-bindings<{supported + 1}"'
        raise DeviceError(
            f"The NVIDIA driver supports CUDA {supported}, but cuda-bindings is for CUDA {needed}. "
            f"Install driver {_OLDEST_DRIVERS.get(needed, f'for CUDA {needed}')} or later"
            f"{older * (supported in _OLDEST_DRIVERS)}."
        )


def _parameters(launch: Launch) -> tuple[tuple[int, ...], tuple[Any, ...]]:
    return launch.words, (ctypes.c_longlong,) * len(launch.words)
