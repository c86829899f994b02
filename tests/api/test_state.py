"""`state=`, `last_position=` and streams."""

import ctypes
import itertools

import numpy as np
import pytest
from onnx.helper import make_attribute

import kilnc
from kilnc.compiler import ops
from kilnc.compiler.job import Job
from kilnc.compiler.onnx.state import state_pairs
from tests.support.decoders import GROUPS, WORDS, decoder, empty_state, named, token_feeds
from tests.support.models import Builder, assert_close, reference

IDS = np.random.default_rng(0).integers(WORDS, size=(2, 420))
STEPS = [0, 5, 6, 7, 300, 301, 419, 420]  # The capacity grows on the way.


@pytest.fixture(scope="module", params=[False, True], ids=["fused", "spelled out"])
def language_model(request):
    proto = decoder(request.param)
    return proto, kilnc.compile(proto, state="auto", backends=["native"])


def expected_outputs(proto, ids, dtype=np.float32):
    return reference(proto, token_feeds(ids) | empty_state(proto, len(ids), dtype))


def accumulator():
    """Adds up the rows of a table that it is given indices into."""
    b = Builder()
    table, total = np.arange(12, dtype=np.float32).reshape(4, 3), b.input("state", (None, 3))
    total = b.Add(
        total, b.ReduceSum(b.Gather(table, b.input("ids", ("n", 2), np.int64)), [1], keepdims=0)
    )
    return named(b.model(total, b.Neg(total)), ["stateN", "y"])


def test_a_stream_gives_what_one_long_call_does(language_model, tmp_path):
    proto, model = language_model
    model.save(tmp_path / "model.kiln")
    (logits, *presents), stream = (
        expected_outputs(proto, IDS),
        kilnc.load(tmp_path / "model.kiln").stream(),
    )
    for start, end in itertools.pairwise(STEPS):
        (actual,) = stream.run(token_feeds(IDS[:, :end], start)).values()
        assert_close(actual, logits[:, start:end], 1e-4)
    for actual, expected in zip(stream.state.values(), presents, strict=True):
        assert_close(actual, expected, 1e-4)


def test_a_cache_that_would_evict_grows_as_state():
    def with_attributes(**attributes):
        proto = decoder()
        for node in (x for x in proto.graph.node if x.op_type == "GroupQueryAttention"):
            node.attribute.extend(itertools.starmap(make_attribute, attributes.items()))
        return proto

    evicting = with_attributes(local_window_size=4, sliding_window_cache=1)
    logits, *_ = expected_outputs(with_attributes(local_window_size=4), IDS[:, :20])
    stream = kilnc.compile(evicting, state="auto", backends=["native"]).stream()
    for start, end in itertools.pairwise([0, 9, 10, 20]):
        (actual,) = stream.run(token_feeds(IDS[:, :end], start)).values()
        assert_close(actual, logits[:, start:end], 1e-4)
    with pytest.raises(kilnc.UnsupportedError, match="set `state`"):
        kilnc.compile(evicting, backends=["native"])


def test_the_cache_is_never_copied_and_its_keys_are_read_once(language_model):
    graph = Job.of(language_model[0], state="auto").run().graph
    assert not any(x.is_a(ops.concat, ops.append_ragged) for x in graph.nodes if not x.is_constant)
    assert [node.shape[1] for node in graph.nodes if node.is_a(ops.attend)] == [GROUPS] * 2


def test_run_still_takes_and_gives_the_state(language_model):
    proto, model = language_model
    _, *past = expected_outputs(proto, IDS[:, :20])
    feeds = token_feeds(IDS[:, :21], 20) | dict(zip(empty_state(proto), past, strict=True))
    results = model.run(feeds)
    assert list(results) == [x.name for x in proto.graph.output]
    for actual, expected in zip(results.values(), reference(proto, feeds), strict=True):
        assert_close(actual, expected, 1e-4)


def test_streams_are_apart_and_survive_failures(language_model):
    proto, model = language_model
    streams, logits = [model.stream(), model.stream()], expected_outputs(proto, IDS[:, :12])[0]
    with pytest.raises(kilnc.InputError, match="out of range"):
        streams[0].run(token_feeds(IDS[:, :3] + WORDS))
    for start, end in (0, 9), (9, 12):
        for row, stream in enumerate(streams):
            feeds = token_feeds(IDS[row : row + 1, :end], start)
            assert_close(stream.run(feeds)["logits"], logits[row : row + 1, start:end], 1e-4)
            for bad in (
                token_feeds(IDS[:, : end + 1], end),
                token_feeds(IDS[:1, : end + 1] + WORDS, end),
            ):
                with pytest.raises(kilnc.InputError):
                    stream.run(bad)


def test_truncating_and_resetting(language_model):
    proto, model = language_model
    stream, logits = model.stream(), expected_outputs(proto, IDS[:, :9])[0]
    stream.run(token_feeds(np.hstack([IDS[:, :4], IDS[:, 50:80]])))
    stream.truncate(4)
    saved = stream.state
    assert_close(stream.run(token_feeds(IDS[:, :9], 4))["logits"], logits[:, 4:], 1e-4)
    stream.reset(saved)
    assert_close(stream.run(token_feeds(IDS[:, :5], 4))["logits"], logits[:, 4:5], 1e-4)
    stream.reset()
    assert_close(stream.run(token_feeds(IDS[:1, :9]))["logits"], logits[:1], 1e-4)


@pytest.mark.parametrize("spelled_out", [False, True])
def test_a_float16_cache_stays_narrow(spelled_out):
    proto = decoder(spelled_out, 1, np.float16)
    model = kilnc.compile(proto, state="auto", last_position="logits", backends=["native"])
    assert [x["dtype"] for x in model.artifact.manifest["caches"]] == ["float16"] * 2
    stream, logits = model.stream(), expected_outputs(proto, IDS[:, :41], np.float16)[0]
    for start, end in (0, 40), (40, 41):
        assert_close(
            stream.run(token_feeds(IDS[:, :end], start))["logits"], logits[:, end - 1 : end], 1e-2
        )


@pytest.mark.parametrize(
    "options", [{}, {"backends": ["onnxruntime"]}, {"target": "cuda-emulated"}]
)
def test_state_that_does_not_grow(options):
    stream = kilnc.compile(accumulator(), state="auto", **options).stream()
    ids = np.array([[0, 1], [3, 3]])
    for count in 1, 2:
        assert stream.run({"ids": ids})["y"][:, 0].tolist() == [-3 * count, -18 * count]
        with pytest.raises(kilnc.InputError):
            stream.run({"ids": ids + 1})
    with pytest.raises(kilnc.InputError, match="does not grow"):
        stream.truncate(1)
    with pytest.raises(kilnc.InputError, match="keeps 'state' itself"):
        stream.run({"ids": ids, **stream.state})


@pytest.mark.parametrize(
    ("past", "present"),
    [
        ("past_0", "present_0"),
        ("h0", "hn"),
        ("in_cache3", "out_cache3"),
        ("cached_len", "new_cached_len"),
        ("h", "h_out"),
    ],
)
def test_pairs_are_found_by_name(past, present):
    b = Builder()
    model = named(
        b.model(b.Neg(b.input("input", (2,))), b.Neg(b.input(past, (2,)))), ["output", present]
    )
    assert state_pairs(model, "auto") == {past: present}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": {"stat": "stateN"}}, "'state'"),
        ({"state": {"state": "z"}}, "output"),
        ({"state": ["state"]}, "must be 'auto'"),
        ({"last_position": "logits"}, "last_position"),
        ({}, "has no state"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(kilnc.InputError, match=message):
        kilnc.compile(accumulator(), **options).stream()


class Handle:
    def __init__(self, model, folder):
        _, library, weights = kilnc.export(model, folder)
        self.library, self.pointer = ctypes.CDLL(str(library)), ctypes.c_void_p()
        assert self.library.model_open(bytes(weights), 0, ctypes.byref(self.pointer)) == 0

    def run(self, sizes, inputs, shape):
        inputs, result = list(map(np.ascontiguousarray, inputs)), np.empty(shape, np.float32)
        tables = [
            np.array(x, np.int64)
            for x in (sizes, [y.ctypes.data for y in inputs], [result.ctypes.data])
        ]
        failed = self.library.model_run(
            self.pointer, *(ctypes.c_void_p(x.ctypes.data) for x in tables)
        )
        return None if failed else result


def test_an_exported_cache(language_model, tmp_path):
    proto, model = language_model
    handle, logits = Handle(model, tmp_path), expected_outputs(proto, IDS)[0]

    def step(ids, start):
        batch, end = ids.shape
        return handle.run(
            [batch, end - start, end], token_feeds(ids, start).values(), (batch, end - start, WORDS)
        )

    for start, end in itertools.pairwise(STEPS):
        assert step(IDS[:, :end] + WORDS, start) is None
        assert_close(step(IDS[:, :end], start), logits[:, start:end], 1e-4)
        assert step(IDS[:1, : end + 1], end - 1) is None
    handle.library.model_reset(handle.pointer)
    assert_close(step(IDS[:1, :9], 0), logits[:1, :9], 1e-4)
    handle.library.model_close(handle.pointer)


def test_exported_state_that_does_not_grow(tmp_path):
    handle, ids = (
        Handle(kilnc.compile(accumulator(), state="auto"), tmp_path),
        np.array([[0, 1], [3, 3]]),
    )
    for count in 1, 2, 3:
        assert handle.run([2], [ids], (2, 3))[:, 0].tolist() == [-3 * count, -18 * count]
        assert handle.run([2], [ids + 1], (2, 3)) is None
    handle.library.model_reset(handle.pointer)
    assert handle.run([1], [ids[1:]], (1, 3))[:, 0].tolist() == [-18]
