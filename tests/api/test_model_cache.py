"""Warm starts: a hit compiles nothing, and a change of anything is a miss."""

import os
import threading

import numpy as np
import onnx
import pytest

import kilnc
from kilnc.api import model_cache
from kilnc.base.system import host
from kilnc.compiler import cache, job
from kilnc.compiler.records import Records
from kilnc.runtime.native.thread_pool import thread_count
from tests.support.models import Builder, assert_close
from tests.support.processes import python

X = np.float32([[1, 2, 3, 4]])


@pytest.fixture(autouse=True)
def compiles(tmp_path, monkeypatch):
    """Grows by one for each model that is compiled."""
    monkeypatch.setenv("KILNC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("KILNC_CACHE_MODELS")
    counted, run = [], job.Job.run
    monkeypatch.setattr(job.Job, "run", lambda *x, **k: counted.append(1) or run(*x, **k))
    return counted


def scaling(factor, columns=400):
    b = Builder()
    return b.model(b.MatMul(b.input("x", ("n", 4)), np.full((4, columns), factor, np.float32)))


def first(model, **feeds):
    return next(iter(model.run({"x": X} | feeds).values())).flat[0]


@pytest.mark.parametrize("form", ["path", "bytes", "proto"])
def test_a_second_compile_is_a_hit(form, tmp_path, compiles):
    onnx.save(proto := scaling(2), path := tmp_path / "m.onnx")
    given = {"path": path, "bytes": proto.SerializeToString(), "proto": proto}[form]
    cold, warm = kilnc.compile(given), kilnc.compile(given)
    assert (first(cold), first(warm), len(compiles)) == (20, 20, 1)
    assert (warm.inputs, warm.outputs, warm.placement) == (
        cold.inputs,
        cold.outputs,
        cold.placement,
    )


def test_a_hit_imports_neither_onnx_nor_the_compiler(tmp_path):
    onnx.save(scaling(2), path := tmp_path / "m.onnx")
    program = """import sys, kilnc
kilnc.InferenceSession(sys.argv[1])
print("onnx" in sys.modules, "kilnc.compiler.job" in sys.modules)"""
    assert [python(program, path) for _ in range(2)] == ["True True", "False False"]


@pytest.mark.parametrize("is_external", [False, True])
def test_a_file_that_keeps_its_size_and_time_is_not_taken_for_the_old(is_external, tmp_path):
    for factor in 2, 3, 2:
        for old in tmp_path.glob("m.*"):
            old.unlink()
        path = tmp_path / "m.onnx"
        onnx.save(scaling(factor), path, save_as_external_data=is_external, location="m.data")
        for file in tmp_path.glob("m.*"):
            os.utime(file, (0, 0))
        assert first(kilnc.compile(path)) == 10 * factor


def test_a_file_that_changes_during_its_compile_is_not_cached(tmp_path, monkeypatch):
    onnx.save(scaling(2), path := tmp_path / "m.onnx")
    with monkeypatch.context() as patch:
        load = model_cache.CacheEntry.load
        patch.setattr(
            model_cache.CacheEntry, "load", lambda *x: onnx.save(scaling(3), path) or load(*x)
        )
        assert first(kilnc.compile(path)) == 30
    onnx.save(scaling(2), path)
    assert first(kilnc.compile(path)) == 20


def test_each_option_is_in_the_key(tmp_path, compiles):
    options = [{}, {"shapes": {"x": (1, 4)}}, {"threads": 1}, {"backends": ["native"]}]
    options += [{"target": "portable"}, {"values": {"x": X}}, {"values": {"x": X + 1}}]
    for _ in range(2):
        for one in options:
            kilnc.compile(scaling(2), **{"threads": 2, **one})
    distinct = len(compiles)
    assert distinct == len(options) - (thread_count(2) == 1)
    Records().prepare()
    kilnc.compile(scaling(2), threads=2)
    assert len(compiles) == distinct + 1


@pytest.mark.parametrize("damage", ["truncate", "flip", "delete"])
def test_a_damaged_entry_is_a_miss_and_a_loaded_model_survives(damage, compiles):
    kilnc.compile(scaling(2))
    warm = kilnc.compile(scaling(2))
    path = max(cache.entries(["models"]), key=lambda entry: entry.bytes).path
    content = path.read_bytes()
    host.remove(path)
    if damage != "delete":
        path.write_bytes(content[:-9] + b"\xff" * 9 * (damage == "flip"))
    assert (first(kilnc.compile(scaling(2))), first(warm), len(compiles)) == (20, 20, 2)


def test_the_cache_stays_within_its_limit(monkeypatch):
    monkeypatch.setenv("KILNC_CACHE_LIMIT", "3MB")
    for factor in range(6):
        kilnc.compile(scaling(factor, 50_000))
    kilnc.compile(scaling(1, 500_000))
    assert 800_000 < sum(entry.bytes for entry in cache.entries()) <= 3_000_000


def test_a_hit_serves_the_calls_that_need_another_compile(compiles):
    b = Builder()
    x, y, shift = b.input("x", ("n", 4)), b.input("y", ("n",)), b.input("shift", ())
    b.weights.append(onnx.numpy_helper.from_array(np.float32(1), shift))
    proto = b.model(b.Add(b.Add(x, b.ReduceSum(y)), shift))
    kilnc.compile(proto)
    session = kilnc.InferenceSession(proto)
    assert [x.name for x in session.get_overridable_initializers()] == ["shift"]
    assert (first(session.model, y=X[0, :1]), len(compiles)) == (3, 1)
    assert first(session.model, y=X[0, :1], shift=np.array(5, np.float32)) == 7
    assert first(session.model, y=X[0]) == 12


def test_a_hit_with_a_fallback_warns_again(compiles):
    b = Builder()
    proto = b.model(b.Neg(b.Det(b.Reshape(b.input("x", (1, 4)), [2, 2]))))
    counts = []
    for _ in range(2):
        with pytest.warns(kilnc.KilnWarning, match="will run on onnxruntime"):
            assert_close(first(kilnc.compile(proto)), np.float32(2))
        counts.append(len(compiles))
    assert counts[0] == counts[1]


def test_nothing_is_written_after_compile_returns(tmp_path):
    """A program may delete its cache folder straight away."""
    threads = threading.enumerate()
    kilnc.compile(scaling(2))
    assert threading.enumerate() == threads
    assert len(list((tmp_path / "cache" / "models").iterdir())) == 2
