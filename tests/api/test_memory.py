"""A dropped model leaves nothing behind. `benchmarks/serving.py` measures the bytes."""

import gc

import numpy as np
import onnx
from llvmlite.binding import ffi

import kilnc
from kilnc.base import dims
from kilnc.compiler.graph.nodes import Constant, Operation
from kilnc.compiler.onnx import SourceModel
from tests.support.models import Builder

MODEL = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 20]>
    layer (float[n, 3] x) => (float[n, 3] y)
    <float[3, 3] w = {1, 2, 3, 4, 5, 6, 7, 8, 9}> { p = MatMul(x, w) y = Relu(p) }
""")


def test_compiling_again_leaves_no_more_index_expressions(monkeypatch):
    monkeypatch.setenv("KILNC_CACHE_MODELS", "0")
    counts = []
    for _ in range(4):
        kilnc.compile(MODEL)
        while gc.collect():  # An interned expression keeps its operands until it is collected.
            pass
        counts.append(sum(issubclass(type(x), dims.Polynomial) for x in gc.get_objects()))
    assert counts[-1] <= counts[-2]


def test_the_graph_and_its_weights_go_without_a_collection(monkeypatch):
    monkeypatch.setenv("KILNC_CACHE_MODELS", "0")

    def count():
        return sum(type(x) in (Constant, Operation, SourceModel) for x in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = count()
        kilnc.compile(MODEL)
        assert count() <= before
    finally:
        gc.enable()


def test_every_pass_manager_and_context_is_disposed_of(monkeypatch, tmp_path):
    monkeypatch.setenv("KILNC_CACHE_DIR", str(tmp_path))
    calls = []
    pairs = [
        ("LLVMPY_CreateNewModulePassManager", "LLVMPY_DisposeNewModulePassManger"),
        ("LLVMPY_ContextCreate", "LLVMPY_ContextDispose"),
    ]

    def counted(name, function):
        return lambda *arguments: calls.append(name) or function(*arguments)

    for name in (name for pair in pairs for name in pair):
        monkeypatch.setitem(ffi.lib._fntab, name, counted(name, getattr(ffi.lib, name)))
    kilnc.compile(MODEL)
    for create, dispose in pairs:
        assert calls.count(create) == calls.count(dispose) > 0


def test_a_large_output_reuses_memory_only_once_that_is_dropped():
    b = Builder()
    model = kilnc.compile(b.model(b.Expand(b.input("x", (1,)), np.array([9 << 20]))))

    def filled(value):
        return next(iter(model.run({"x": np.full(1, value, np.float32)}).values()))

    view = filled(1)[5:]
    address = (second := filled(2)).ctypes.data
    del second
    third = filled(3)
    assert third.ctypes.data == address
    assert (view == 1).all()
    assert (third == 3).all()
