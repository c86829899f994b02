"""A mock of NVIDIA's driver under the real bindings, and a test of the runtime against it.

The mock cannot be unloaded, so this runs in a process of its own. For each kernel of `cuda.kiln`,
it runs the matching kernel of `cuda-emulated.kiln`.
"""

import ctypes
import gc
import itertools
import os
import re
import subprocess
import sys
from collections import Counter
from ctypes import c_char_p, c_float, c_int, c_int64, c_uint, c_void_p
from pathlib import Path

import numpy as np
import pytest
from cuda.bindings.driver import CUDA_VERSION

import kilnc
from kilnc.runtime.gpu.device import Launch, Memory
from kilnc.runtime.gpu.discovery import find_device
from kilnc.runtime.models.loading import read_model
from tests.support.gpus import OnDevice, ptx_of

LIBRARY = """
#include <string.h>
void *(*find)(const char *, int);
int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *found) {
    *function = strcmp(name, "cuGetProcAddress") ? find(name, version) : cuGetProcAddress_v2;
    return 0;
}
"""
OUT_OF_MEMORY, NO_DEVICE, INVALID_CONTEXT, ILLEGAL_ADDRESS = 2, 100, 201, 700
ATTRIBUTES = {75: 8, 76: 6, 97: 99 << 10}  # The capability, and the most shared memory.
OLDEST = CUDA_VERSION // 1000 * 1000
Word = ctypes.POINTER(c_int64)


class KernelNode(ctypes.Structure):
    _fields_ = (("function", c_int64), ("shape", c_uint * 7), ("words", ctypes.POINTER(Word)))


def entry(*parameters, needs_context=True):
    def mark(method):
        method.form = parameters, needs_context
        return method

    return mark


class Driver:
    def __init__(self, real, emulated):
        self.device, self.objects, self.numbers = find_device(True, 80), {}, itertools.count(16)
        self.calls, self.failures, self.depth, self.callbacks = Counter(), {}, 0, []
        self.kernels, self.version = {}, OLDEST
        for ptx, *pair in zip(
            ptx_of(real), real.variant["kernels"], emulated.variant["kernels"], strict=True
        ):
            code = bytes(emulated.artifact.sections[pair[1]["code"]])
            ours, theirs = ([grid["name"] for grid in one["grids"]] for one in pair)
            self.kernels[ptx] = dict(zip(ours, self.device.load(code, theirs), strict=True))

    def find(self, name, since):
        """It is the oldest driver that the manual promises, and so lacks any later function."""
        if (method := getattr(self, name := name.decode(), None)) is None or since > OLDEST:
            return None
        parameters, needs_context = method.form

        def call(*arguments):
            self.calls[name] += 1
            if needs_context and not self.depth:
                return INVALID_CONTEXT
            return self.failures.get(name) or method(*arguments) or 0

        self.callbacks.append(ctypes.CFUNCTYPE(c_int, *parameters)(call))
        return ctypes.cast(self.callbacks[-1], c_void_p).value

    def create(self, result, value):
        result[0] = value.address if isinstance(value, Memory) else next(self.numbers)
        self.objects[result[0]] = value

    @entry(c_int64)
    def destroy(self, handle):
        del self.objects[handle]

    cuMemFree = cuModuleUnload = cuStreamDestroy = cuEventDestroy = destroy
    cuGraphDestroy = cuGraphExecDestroy = destroy

    @entry(needs_context=False)
    def cuInit(self):
        pass

    @entry(ctypes.POINTER(c_int), needs_context=False)
    def cuDriverGetVersion(self, result):
        result[0] = self.version

    @entry(ctypes.POINTER(c_int), c_int, needs_context=False)
    def cuDeviceGetAttribute(self, result, attribute):
        result[0] = ATTRIBUTES[attribute]

    @entry(c_void_p, needs_context=False)
    def cuDeviceGetName(self, result):
        ctypes.memmove(result, b"Mock\0junk", 9)

    cuDeviceGet = cuDevicePrimaryCtxRetain = cuInit

    @entry(needs_context=False)
    def cuCtxPushCurrent(self):
        self.depth += 1

    @entry()
    def cuCtxPopCurrent(self):
        self.depth -= 1

    @entry(Word)
    def cuStreamCreate(self, result):
        self.create(result, [])

    cuGraphCreate = cuEventCreate = cuStreamCreate

    @entry(Word, c_int64)
    def cuMemAlloc(self, result, size):
        self.create(result, self.device.allocate(size))

    @entry(Word, c_char_p)
    def cuModuleLoadData(self, result, ptx):
        self.create(result, ptx.decode())

    @entry(Word, c_int64, c_char_p)
    def cuModuleGetFunction(self, result, module, name):
        ptx, name = self.objects[module], name.decode()
        count = re.search(rf"\.entry {name}\((.*?)\)", ptx, re.S)[1].count(".param .u64")
        self.kernels[number := next(self.numbers)] = [self.kernels[ptx][name], count, 48 << 10]
        result[0] = number

    @entry(c_int64, c_int, c_int)
    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == 8
        self.kernels[function][2] = value

    # Work is deferred until the stream is synchronized, as a real driver may do.

    @entry(c_int64, c_int64, c_int64, c_int64)
    def cuMemcpyAsync(self, destination, source, size, stream):
        self.objects[stream].append(lambda: self.device.copy(destination, source, size))

    @entry(c_int64, ctypes.c_uint8, c_int64, c_int64)
    def cuMemsetD8Async(self, address, byte, size, stream):
        self.objects[stream].append(lambda: ctypes.memset(address, byte, size))

    def work(self, function, shape, words):
        (code, count, limit), (blocks, _, _, threads, _, _, shared) = self.kernels[function], shape
        assert shared <= limit and [*shape[1:3], *shape[4:6]] == [1] * 4
        launch = Launch(code, blocks, threads, shared, tuple(words[at][0] for at in range(count)))
        return lambda: self.device.launch([launch])

    @entry(c_int64, *[c_uint] * 7, c_int64, ctypes.POINTER(Word))
    def cuLaunchKernel(self, function, *rest):
        *shape, stream, words = rest
        self.objects[stream].append(self.work(function, shape, words))

    def add_node(self, result, graph, before, count, work):
        nodes = self.objects[graph]
        assert before[:count] == [len(nodes)] * bool(nodes)
        nodes.append(work)
        result[0] = len(nodes)

    @entry(Word, c_int64, Word, c_int64, ctypes.POINTER(KernelNode))
    def cuGraphAddKernelNode(self, result, graph, before, count, node):
        work = self.work(node[0].function, list(node[0].shape), node[0].words)
        self.add_node(result, graph, before, count, work)

    @entry(Word, c_int64, Word, c_int64, c_int64)
    def cuGraphAddEventRecordNode(self, result, graph, before, count, event):
        self.add_node(result, graph, before, count, lambda: self.objects[event].append(1))

    @entry(Word, c_int64)
    def cuGraphInstantiateWithFlags(self, result, graph):
        self.create(result, list(self.objects[graph]))

    @entry(c_int64, c_int64)
    def cuGraphLaunch(self, graph, stream):
        self.objects[stream] += self.objects[graph]

    @entry(c_int64)
    def cuStreamSynchronize(self, stream):
        while self.objects[stream]:
            self.objects[stream].pop(0)()

    @entry(ctypes.POINTER(c_float), c_int64, c_int64)
    def cuEventElapsedTime(self, result, start, end):
        assert self.objects[start] and self.objects[end]
        result[0] = 2


def install(driver, folder):
    line = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-Wl,-soname,libcuda.so.1", "-o"]
    subprocess.run([*line, folder / "libcuda.so.1"], input=LIBRARY.encode(), check=True)
    driver.callbacks.append(find := ctypes.CFUNCTYPE(c_void_p, c_char_p, c_int)(driver.find))
    library = ctypes.CDLL(folder / "libcuda.so.1")
    c_void_p.in_dll(library, "find").value = ctypes.cast(find, c_void_p).value


def main(folder):
    path, emulated = folder / "cuda.kiln", kilnc.load(folder / "cuda-emulated.kiln")
    install(driver := Driver(read_model(path), emulated), folder)

    def fails(call, status, message, attempt):
        driver.failures[call] = status
        with pytest.raises(kilnc.DeviceError, match=message):
            attempt()
        driver.failures.clear()

    fails("cuInit", NO_DEVICE, "There is no GPU", lambda: kilnc.load(path))
    driver.version = OLDEST - 920
    with pytest.raises(kilnc.DeviceError, match=r"bindings is for CUDA 1\d. Install driver 5\d\d"):
        kilnc.load(path)
    driver.version = OLDEST
    fails(
        "cuMemAlloc", OUT_OF_MEMORY, r"too little memory.* \d+ more bytes", lambda: kilnc.load(path)
    )
    with pytest.raises(kilnc.DeviceError, match=r"Mock, has compute capability 8\.6.*needs 9\.0"):
        find_device(False, 90)
    (device := find_device(False, 80)).capability = 120
    with pytest.raises(kilnc.DeviceError, match=r"99 KB of shared memory.*needs 227 KB"):
        find_device(False, 90)
    with pytest.raises(kilnc.DeviceError, match="driver lacks cuMemFreeHost"):
        device._call("cuMemFreeHost", 0)

    model, random = kilnc.load(path), np.random.default_rng(0)

    def check(length, wrap=lambda array: array):
        feeds = {
            "input_ids": random.integers(0, 50, (2, length)),
            "mask": np.ones((2, length), int),
        }
        ours = model.run({name: wrap(array) for name, array in feeds.items()})
        np.testing.assert_array_equal(*ours.values(), *emulated.run(feeds).values())
        return feeds

    for length in 20, 7, 20, 7, 7:
        feeds = check(length, OnDevice)
    calls = driver.calls
    assert [calls[f"cuGraph{x}"] for x in ("InstantiateWithFlags", "Launch")] == [2, 5]
    allocations = calls["cuMemAlloc"]
    with pytest.raises(kilnc.InputError, match="index 50"):
        model.run({**feeds, "input_ids": feeds["mask"] * 50})
    check(7)
    assert calls["cuMemAlloc"] == allocations
    seconds, sizes = model.time_steps(feeds)
    assert set(seconds) == {0, 0.002} and sizes["length"] == 7
    device.launch(model._arenas[0].plans[((2, 7),) * 2].remaining)
    device.finish()
    fails("cuMemAlloc", OUT_OF_MEMORY, "too little memory", lambda: check(40))
    check(40)
    fails("cuGraphLaunch", ILLEGAL_ADDRESS, "launch .* failed.*ILLEGAL_ADDRESS", lambda: check(40))
    if not (child := os.fork()):
        with pytest.raises(kilnc.DeviceError, match="forked child"):
            check(7)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    model = None
    gc.collect()
    assert list(driver.objects) == [device.stream] and not driver.depth
    print("All is well.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
