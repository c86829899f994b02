"""Files written by earlier releases still open. Add one for each format version; replace none."""

import functools
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import kilnc
from kilnc import te
from kilnc.base import target
from tests.support.decoders import named
from tests.support.models import Builder, assert_close, reference
from tests.support.processes import python

STORED = Path(__file__).parent / "stored"
TABLE = np.linspace(-1, 1, 80, dtype=np.float32).reshape(10, 8)
WEIGHTS = np.cos(np.arange(96, dtype=np.float32)).reshape(8, 12)
ON_FOUR_THREADS = """
import kilnc, numpy, os, sys
from concurrent.futures import ThreadPoolExecutor
from kilnc.runtime.native import thread_pool
thread_pool.available_processors = lambda: 4
os.chdir(sys.argv[1])
"""


def stored_model():
    """Uses weights, the pool, a checked index, and a size that a kernel defines."""
    b = Builder()
    ids = b.input("ids", ("n",), np.int64)
    return b.model(b.MatMul(b.Gather(TABLE, ids), WEIGHTS), b.NonZero(ids))


@kilnc.defop(dtype=["float32", "int16"], req=["write", "add"], auto_broadcast=True)
def stored_operator(dtype):
    """Uses scratch memory, a checked index, a check of sizes, and a repeated axis."""
    n, m = te.size_var("n"), te.size_var("m")
    x, ids = te.placeholder((n, m), dtype, "x"), te.placeholder((n,), "int64", "ids")
    totals = te.reduce_axes(x, (1, 0))
    return [x, ids, te.compute((n, m), lambda i, j: x[ids[i], j] + totals[j], "y")]


def only_on_linux(test):
    """Files from before ABI 3 hold code for Linux on x86-64. Elsewhere they are refused by name."""

    @functools.wraps(test)
    def refused(*arguments, **options):
        causes = r"by an older kilnc for linux alone, and this is \w+|compiled for x86_64, not"
        with pytest.raises((kilnc.ArtifactError, AssertionError), match=causes):
            test(*arguments, **options)

    return test if (sys.platform, target.host_architecture()) == ("linux", "x86_64") else refused


@pytest.mark.parametrize(
    "name", ["format1.kiln", "format2.kiln", "format3.kiln", "format3-emulated.kiln", "abi2.kiln"]
)
@only_on_linux
def test_a_stored_artifact_still_runs(name):
    model, ids = kilnc.load(STORED / name), np.arange(700) % 10
    product, positions = model.run({"ids": ids}).values()
    assert_close(product, TABLE[ids] @ WEIGHTS)
    assert_close(positions, np.array(np.nonzero(ids)))
    with pytest.raises(kilnc.InputError, match="index 10, from input 'ids'"):
        model.run({"ids": ids + 1})


@pytest.mark.parametrize("names", [("format3.kiln", "abi2.kiln"), ("abi2.kiln", "format1.kiln")])
@only_on_linux
def test_old_and_new_files_share_the_newer_pool_in_either_order(names):
    code = """if True:
        ids, (x, y) = numpy.arange(70_000) % 10, numpy.ones((2, 900, 70), "f")
        answer = lambda model: b"".join(x.tobytes() for x in model.run({"ids": ids}).values())
        models, libraries, answers, sums = [], [], set(), set()
        for name in sys.argv[2:]:
            models.append(kilnc.load(name))
            libraries.append(kilnc.load_library("abi2.kops" if "abi2" in name else "format1.kops"))
            for library in libraries:
                library.stored_operator(x, ids[:900], y)
                sums.add(y.mean())
            answers.update(map(answer, models))
        with ThreadPoolExecutor(4) as threads:
            answers.update(threads.map(answer, models * 10))
        newest = thread_pool._pool
        entries = {model._pool._functions[1] for model in models}
        print(len(answers), *sums, newest.version, entries == {newest._functions[1]})
    """
    assert python(ON_FOUR_THREADS + code, STORED, *names) == "1 901.0 2 True"


def test_files_of_abi_3_run_on_every_system_and_both_architectures():
    model, ids = kilnc.load(STORED / "abi3.kiln"), np.arange(700) % 10
    assert_close(next(iter(model.run({"ids": ids}).values())), TABLE[ids] @ WEIGHTS)
    operator = kilnc.load_library(STORED / "abi3.kops").stored_operator
    operator(TABLE, np.arange(10), out := np.empty_like(TABLE))
    assert_close(out, TABLE + TABLE.sum(0))


@pytest.mark.parametrize("names", [("abi2.kiln", "abi3.kiln"), ("abi3.kiln", "abi2.kiln")])
@only_on_linux
def test_files_from_before_and_after_abi_3_run_in_one_process(names):
    code = """if True:
        ids, models = numpy.arange(70_000) % 10, []
        answer = lambda model: next(iter(model.run({"ids": ids}).values()))
        for name in sys.argv[2:]:
            models.append(kilnc.load(name))
            first = answer(models[0])
        with ThreadPoolExecutor(4) as threads:
            answers = list(threads.map(answer, models * 10))
        print(all(numpy.allclose(x, first, atol=1e-5) for x in answers))
    """
    assert python(ON_FOUR_THREADS + code, STORED, *names) == "True"


def recurrent_model():
    b = Builder()
    weights = WEIGHTS.reshape(-1)
    return b.model(
        b.RNN(
            b.input("x", ("n", 1, 8)), TABLE[None, :4], weights[:16].reshape(1, 4, 4), hidden_size=4
        )
    )


def control_flow_model():
    """Has a loop, a branch, a sort, a pinned input, and an output whose rank varies."""
    b = Builder()
    x, scale = b.input("x", ("n", 8)), b.input("scale", ())

    def step(_, condition, rows):
        return [condition, b.Concat(rows, b.Mul(b.Tanh(rows), scale), axis=0)]

    body = b.subgraph([(np.int64, 0), (bool, 0), (np.float32, 2)], step)
    best, _ = b.TopK(b.Loop(2, np.array(True), x, body=body), [3], outputs=2)
    return b.model(best, b.Squeeze(x))


@pytest.mark.parametrize("name", ["format3-recurrent-emulated.kiln"])
@only_on_linux
def test_a_stored_recurrence_still_runs(name):
    feeds = {"x": TABLE[:, None]}
    actual = kilnc.load(STORED / name).run(feeds).values()
    assert_close(*actual, *reference(recurrent_model(), feeds), 1e-4)


@pytest.mark.parametrize("name", ["format4.kiln", "format4-emulated.kiln"])
@only_on_linux
def test_stored_control_flow_still_runs(name):
    model = kilnc.load(STORED / name)
    for x in TABLE, TABLE[:1]:
        expected = reference(control_flow_model(), {"x": x, "scale": np.array(2, np.float32)})
        for ours, theirs in zip(model.run({"x": x}).values(), expected, strict=True):
            assert_close(ours, theirs)


def partitioned_model():
    b = Builder()
    square = b.Reshape(b.MatMul(b.input("x", ("n", 8)), WEIGHTS[:, :4]), [-1, 2, 2])
    return b.model(b.Neg(b.Det(square)))


@pytest.mark.parametrize("name", ["format2-partitioned.kiln"])
@only_on_linux
def test_a_stored_partition_still_runs(name):
    model = kilnc.load(STORED / name)
    assert [region.backend for region in model.placement] == ["native", "onnxruntime", "native"]
    expected = -np.linalg.det((TABLE @ WEIGHTS[:, :4]).reshape(-1, 2, 2))
    assert_close(*model.run({"x": TABLE}).values(), expected, 1e-4)


@pytest.mark.parametrize("name", ["format1.kops", "abi2.kops"])
@only_on_linux
def test_a_stored_library_still_runs(name):
    operator = kilnc.load_library(STORED / name).stored_operator
    x, ids, y = np.int16([[1], [2], [3]]), np.array([2, 0, -1]), np.ones((3, 2), np.int16)
    operator(x, ids, y, req="add")
    assert y.tolist() == [[10, 10], [8, 8], [10, 10]]
    operator(TABLE, np.arange(10), out := np.empty_like(TABLE))
    assert_close(out, TABLE + TABLE.sum(0))
    with pytest.raises(kilnc.InputError, match="index 3 is out of range"):
        operator(x, ids + 1, y)


def planned_model():
    """Its weights are exact on every machine, and so is its fingerprint."""
    b, weights = Builder(), np.float32(np.arange(32).reshape(8, 4) * 7 % 11 - 5) / 4
    x = b.MatMul(b.input("x", ("n", 8)), weights, name="first")
    return b.model(b.Gemm(x, weights, transB=1, name="second")), weights


@pytest.mark.parametrize("name", ["format1.plan.json"])
def test_a_stored_plan_still_applies(name):
    proto, weights = planned_model()
    result = kilnc.compress(proto, plan=STORED / name)
    assert result.plan == json.loads((STORED / name).read_text("utf-8"))
    (ours,) = kilnc.compile(result.model).run({"x": TABLE}).values()
    assert_close(ours, TABLE @ weights @ weights.T, tolerance=0.02)


@pytest.mark.filterwarnings("ignore::kilnc.KilnWarning")
@pytest.mark.parametrize("name", ["format2.plan.json"])
def test_a_stored_plan_still_prunes(name):
    proto, weights = planned_model()
    result = kilnc.compress(proto, plan=STORED / name)
    assert result.plan == json.loads((STORED / name).read_text("utf-8"))
    left = weights[:, result.plan["pruner"]["groups"]["first"]["kept"]]
    (ours,) = kilnc.compile(result.model).run({"x": TABLE}).values()
    assert left.shape == (8, 3)
    assert_close(ours, TABLE @ left @ left.T, tolerance=0.03)


@pytest.mark.parametrize("name", ["format1.sqlite", "format1.jsonl"])
def test_stored_records_still_open(name, tmp_path):
    if name.endswith(".jsonl"):
        kilnc.tuning.merge_records(STORED / name, tmp_path / "db")
    else:
        shutil.copy(STORED / name, tmp_path / "db")
    assert kilnc.tuning.export_records(tmp_path / "lines", tmp_path / "db") == 2
    ours, theirs = (
        path.read_text("utf-8") for path in (tmp_path / "lines", STORED / "format1.jsonl")
    )
    for new, old in zip(ours.splitlines(), theirs.splitlines(), strict=True):
        assert json.loads(old).items() - {("format", 1)} <= json.loads(new).items()


def stateful_model():
    """Has a cache in panels, a plain one, and state that is fed back whole."""
    b = Builder()
    x, count = b.input("x", (1, "n", 8)), b.input("count", (1,))
    keys, values = (b.Concat(b.input(f"past_{y}", (1, "m", 8)), x, axis=1) for y in "kv")
    weights = b.Softmax(b.MatMul(x, b.Transpose(keys, perm=[0, 2, 1])))
    outputs = b.Add(b.MatMul(weights, values), count), keys, values, b.Add(count, 1.0)
    return named(b.model(*outputs), ["y", "present_k", "present_v", "new_count"])


@pytest.mark.parametrize("name", ["format5.kiln"])
@only_on_linux
def test_stored_state_still_streams(name):
    stream, rows = kilnc.load(STORED / name).stream(), TABLE[None]
    for count, (start, end) in enumerate([(0, 9), (9, 10)]):
        feeds = {"x": rows[:, start:end], "count": np.float32([count])}
        expected, *_ = reference(
            stateful_model(), feeds | {f"past_{y}": rows[:, :start] for y in "kv"}
        )
        assert_close(stream.run({"x": feeds["x"]})["y"], expected)


@pytest.mark.parametrize("name", ["format3.plan.json"])
def test_a_stored_plan_still_narrows(name):
    proto, weights = planned_model()
    result = kilnc.compress(proto, plan=STORED / name)
    assert result.plan == json.loads((STORED / name).read_text("utf-8"))
    (ours,) = kilnc.compile(result.model).run({"x": TABLE}).values()
    assert_close(ours, TABLE @ weights @ weights.T, tolerance=0.02)
