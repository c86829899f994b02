"""Whole models for a GPU match the CPU when emulated, and assemble for real GPUs."""

import numpy as np
import pytest

import kilnc
from kilnc.measure.accuracy import relative_error
from tests.fuzz.random_graphs import check
from tests.support.gpu_networks import compiled, network
from tests.support.gpus import EMULATED, assemble, has_gpu, ptx_of
from tests.support.models import Builder, assert_matches_reference, normal, reference, run

TOLERANCES = {"f32": 1e-5, "tf32": 3e-3, "bf16": 3e-2}


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", ["transformer", "residual"])
def test_a_network_matches_the_cpu(name, precision):
    for target in [EMULATED] + ["cuda"] * has_gpu():
        for feeds in network(name)[1]:
            ours = run(compiled(name, target, precision), feeds)
            assert relative_error(ours, run(compiled(name, "host"), feeds)) < TOLERANCES[precision]


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", ["transformer", "residual"])
def test_every_kernel_assembles_and_spills_nothing(name, precision, tmp_path):
    kernels = ptx_of(compiled(name, "cuda", precision))
    assert kernels and all(".entry " in ptx for ptx in kernels)
    for ptx in kernels:
        assert [assemble(ptx, sm, tmp_path)[0] for sm in ("sm_80", "sm_90")] == [0, 0]


def test_ptxas_refuses_a_kernel_for_a_newer_gpu(tmp_path):
    ptx = ptx_of(compiled("residual", "cuda"))[0]
    with pytest.raises(AssertionError, match="ptxas fatal"):
        assemble(ptx, "sm_75", tmp_path)


def attention(queries, keys, width, is_causal=False):
    b = Builder()
    q, k = b.input("q", (2, queries, width)), b.input("k", (2, keys, width))
    scores = b.Mul(b.MatMul(q, b.Transpose(k, perm=[0, 2, 1])), np.float32(width**-0.5))
    if is_causal:
        scores = b.Add(scores, b.input("mask", (queries, keys)))
    return b.model(b.MatMul(b.Softmax(scores), k))


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(
    ("queries", "keys", "width", "sizes"),
    [("m", "n", 16, [(20, 1), (3, 64), (70, 4001)]), (33, 1100, 72, [(33, 1100)])],
)
def test_attention_is_one_launch_at_any_length(queries, keys, width, sizes, precision, tmp_path):
    proto, random = attention(queries, keys, width), np.random.default_rng(0)
    model = kilnc.compile(proto, target=EMULATED, precision=precision)
    (softmax,) = (x for x in model.variant["kernels"] if "online_softmax" in str(x["schedule"]))
    assert len(softmax["grids"]) == 1
    for m, n in sizes:
        feeds = {"q": 2 * normal(random, 2, m, width), "k": normal(random, 2, n, width)}
        assert relative_error(run(model, feeds), reference(proto, feeds)) < TOLERANCES[precision]
    for ptx in ptx_of(kilnc.compile(proto, target="cuda", precision=precision)):
        assert assemble(ptx, "sm_80", tmp_path)[0] == 0


def test_attention_skips_the_blocks_of_keys_that_a_mask_hides():
    proto, random = attention("n", "n", 16, is_causal=True), np.random.default_rng(0)
    mask = np.triu(np.full((300, 300), -np.inf, np.float32), 1)
    feeds = {"q": normal(random, 2, 300, 16), "k": normal(random, 2, 300, 16), "mask": mask}
    model = assert_matches_reference(proto, feeds, feeds | {"mask": mask.T.copy()}, target=EMULATED)
    feeds["k"][:, -1] = np.nan  # Only a query that looks at that block can meet it.
    assert np.isfinite(run(model, feeds)[0][:, :256]).all()


@pytest.mark.parametrize("seed", range(8))
def test_a_random_graph_agrees_with_onnx_runtime(seed):
    check(seed, target=EMULATED)


def test_loops_scatters_and_data_dependent_shapes_run_on_the_gpu():
    b, random = Builder(), np.random.default_rng(0)
    x = b.input("x", ("steps", 2, 5))
    states = b.GRU(x, normal(random, 1, 12, 5), normal(random, 1, 12, 4), hidden_size=4)
    changed = b.ScatterND(x, np.array([[0], [1]]), normal(random, 2, 2, 5), reduction="add")
    proto = b.model(states, changed, b.NonZero(b.Relu(x)))
    feeds = [{"x": normal(random, length, 2, 5)} for length in (3, 3, 6)]
    assert_matches_reference(proto, *feeds, target=EMULATED)


def test_the_tuner_searches_a_gpu_s_schedules(tmp_path):
    b, random = Builder(), np.random.default_rng(0)
    proto = b.model(b.Relu(b.MatMul(b.input("x", (40, 64)), normal(random, 64, 48))))
    result = kilnc.tune(proto, 6, target=EMULATED, precision="bf16", records=tmp_path / "db")
    assert set(result.trials) == {"ok"}
