"""Control flow, state and narrow weights on the emulated GPU."""

import itertools

import numpy as np
import pytest

import kilnc
from tests.compiler.onnx.operators.contrib.test_blockwise import product
from tests.support.decoders import WORDS, decoder, empty_state, token_feeds, write_folder
from tests.support.gpus import EMULATED, assemble, ptx_of
from tests.support.models import Builder, assert_close, assert_matches_reference, normal, reference

NATIVE = {"target": EMULATED, "backends": ["native"]}


@pytest.mark.parametrize("spelled_out", [False, True])
def test_a_stream_of_a_four_bit_decoder_gives_what_one_long_call_does(spelled_out):
    proto, ids = decoder(spelled_out, 1), np.random.default_rng(0).integers(WORDS, size=(2, 150))
    logits, *_ = reference(proto, token_feeds(ids) | empty_state(proto, 2))
    stream = kilnc.compile(proto, state="auto", **NATIVE).stream()
    for start, end in itertools.pairwise([0, 5, 6, 149, 150]):
        (actual,) = stream.run(token_feeds(ids[:, :end], start)).values()
        assert_close(actual, logits[:, start:end], 1e-4)


def test_generation_gives_the_tokens_of_the_cpu(tmp_path):
    folder = write_folder(tmp_path, decoder(layers=1))
    on_gpu, on_cpu = (kilnc.TextGenerator(folder, target=x) for x in (EMULATED, "host"))
    for prompt in [300, 301, 302], [300, 301, 9, 9]:
        ours, expected = (
            list(x.generate_ids(prompt, 6, ignore_eos=True)) for x in (on_gpu, on_cpu)
        )
        assert ours == expected


def test_a_decoder_assembles_for_a_real_gpu(tmp_path):
    model = kilnc.compile(decoder(layers=1), state="auto", target="cuda", precision="bf16")
    assert {assemble(ptx, "sm_80", tmp_path)[0] for ptx in ptx_of(model)} == {0}


@pytest.mark.parametrize(("bits", "zeros"), [(2, "packed"), (4, None), (4, "float"), (8, "packed")])
def test_weights_in_blocks(bits, zeros):
    proto, _ = product(("n", 3), 37, 70, bits, 32, zeros)
    feeds = [{"x": normal(np.random.default_rng(0), rows, 3, 70)} for rows in (1, 9)]
    assert_matches_reference(proto, *feeds, **NATIVE)


def test_float16_weights():
    b, random = Builder(), np.random.default_rng(0)
    proto = b.model(b.MatMul(b.input("x", (5, 64)), normal(random, 64, 48)))
    narrow = kilnc.compress(proto, weights="float16").model
    assert_matches_reference(narrow, {"x": normal(random, 5, 64)}, **NATIVE)


def test_a_branch_inside_a_loop_that_ends_on_data():
    b = Builder()
    x = b.input("x", ("n", 4))

    def step(_, condition, rows):
        is_large = b.Greater(b.ReduceMax(rows, keepdims=0), np.float32(8))
        doubled = b.subgraph([], lambda: [b.Concat(rows, rows, axis=0)])
        scaled = b.subgraph([], lambda: [b.Mul(rows, np.float32(3))])
        return [b.Not(is_large), b.If(is_large, then_branch=doubled, else_branch=scaled)]

    body = b.subgraph([(np.int64, 0), (bool, 0), (np.float32, 2)], step)
    proto = b.model(b.Loop(9, np.array(True), x, body=body))
    feeds = [{"x": np.full((3, 4), start, np.float32)} for start in (1, 20, 0, 1)]
    assert_matches_reference(proto, *feeds, **NATIVE)


def test_a_loop_appends_rows_that_are_no_multiple_of_a_vector():
    b, random = Builder(), np.random.default_rng(0)
    x = b.input("x", ("steps", 3, 8))
    states = b.RNN(x, normal(random, 1, 7, 8), normal(random, 1, 7, 7), hidden_size=7)
    assert_matches_reference(b.model(states), {"x": normal(random, 5, 3, 8)}, **NATIVE)
