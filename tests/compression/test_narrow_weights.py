"""`compress(weights=...)`."""

import numpy as np
import pytest
from onnx.helper import make_attribute

import kilnc
from kilnc.compression.graph.moments import Moments
from kilnc.compression.narrow.rounding import Compensation, round_rows
from kilnc.compression.storage.plans import WeightFormat
from kilnc.measure.accuracy import relative_error
from tests.support.decoders import WORDS, decoder, empty_state, token_feeds, write_folder
from tests.support.models import Builder, assert_close, normal, reference

random = np.random.default_rng(0)
MIXING = normal(random, 6, 72)


def correlated(rows):
    return normal(random, rows, 6) @ MIXING + normal(random, rows, 72) / 10


def layers():
    b, own = Builder(), np.random.default_rng(1)
    x = b.Gemm(
        b.input("x", ("n", 72)),
        normal(own, 48, 72),
        normal(own, 48),
        transB=1,
        alpha=0.5,
        beta=2.0,
        name="gemm",
    )
    image = b.Conv(b.Reshape(x, [-1, 3, 4, 4]), normal(own, 10, 3, 3, 3), name="conv")
    rows = b.Gather(normal(own, 1024, 40), b.input("i", ("n",), np.int64), name="table")
    return b.model(b.MatMul(b.Add(b.Flatten(image), rows), normal(own, 40, 9), name="head"))


FEEDS = {"x": correlated(64), "i": np.arange(64) * 7}


@pytest.mark.parametrize(
    ("weights", "share", "error"),
    [("int4", 0.3, 0.15), ("int8", 0.5, 0.02), ("float16", 0.51, 1e-3)],
)
def test_each_kind_of_layer_runs_in_both_runtimes(weights, share, error):
    result = kilnc.compress(layers(), weights=weights)
    assert result.model.ByteSize() < share * layers().ByteSize()
    ours = list(kilnc.compile(result.model, backends=["native"]).run(FEEDS).values())
    assert relative_error(ours, reference(layers(), FEEDS)) < error
    assert_close(*ours, *reference(result.model, FEEDS), 0.01)
    assert kilnc.compress(layers(), plan=result.plan).model == result.model


def rounding_error(rows, calibration, unseen, symmetric=False):
    (moments := Moments("x", 72)).add(calibration)
    blocks = round_rows(
        rows, WeightFormat(type="int4", symmetric=symmetric), Compensation.of(moments, 0.01)
    )
    real = (blocks.codes - np.float32(blocks.zeros)[..., None]) * blocks.scales[..., None]
    return np.linalg.norm(unseen @ (real.reshape(len(rows), -1)[:, :72] - rows).T)


@pytest.mark.parametrize("symmetric", [False, True])
def test_data_makes_up_for_rounding(symmetric):
    rows, x, unseen = normal(random, 50, 72), correlated(2000), correlated(100)
    rows[0], rows[1, :32] = 0, 3
    calibrated, blind, silent = (
        rounding_error(rows, data, unseen, symmetric) for data in (x, x[:0], 0 * x)
    )
    assert calibrated < 0.3 * blind
    assert silent == blind


@pytest.mark.parametrize("count", [8, 60, 200])
def test_chance_correlations_in_a_few_samples_do_little_harm(count):
    rows, x, unseen = (normal(random, size, 72) for size in (200, count, 1000))
    assert rounding_error(rows, x, unseen) < 1.12 * rounding_error(rows, x[:0], unseen)


def test_strategies_choose_by_layer():
    config = [
        {"methods": {"weight": {"method_name": "int8", "block_size": 16}}, "op_names": "head"},
        {"methods": {"weight": "skip"}, "op_types": "Gather"},
    ]
    result = kilnc.compress(layers(), FEEDS, config, weights="int4")
    chosen = {name: (x["type"], x.get("rounding")) for name, x in result.plan["weights"].items()}
    assert chosen == {
        "gemm": ("int4", "gptq"),
        "conv": ("float16", None),
        "head": ("int8", "nearest"),
    }
    assert kilnc.compress(layers(), FEEDS, plan=result.plan).model == result.model
    with pytest.warns(kilnc.KilnWarning, match="not compensated"):
        kilnc.compress(layers(), plan=result.plan)
    assert list(kilnc.compress(layers(), config=config[:1]).plan["weights"]) == ["head"]


def test_a_cache_that_evicts_still_does_after_narrowing(tmp_path):
    proto, text = decoder(), tmp_path / "text.txt"
    for node in (x for x in proto.graph.node if x.op_type == "GroupQueryAttention"):
        node.attribute.extend(
            make_attribute(x, 1) for x in ("local_window_size", "sliding_window_cache")
        )
    folder = write_folder(tmp_path, proto)
    (settings := folder / "tokenizer_config.json").write_text(settings.read_text("utf-8-sig"))
    text.write_text("The quick brown fox.\n" * 20)
    result = kilnc.compress(folder / "model.onnx", text, weights="int4")
    attributes = (x for node in result.model.graph.node for x in node.attribute)
    assert [x.i for x in attributes if x.name == "sliding_window_cache"] == [1, 1]
    rows = kilnc.track(folder / "model.onnx", result.model, text)
    assert rows and all(row["compiled_to_compressed"] < 0.1 for row in rows)


def test_a_language_model_from_text(tmp_path):
    folder, text = write_folder(tmp_path, proto := decoder()), tmp_path / "text.TXT"
    text.write_text("The quick brown fox.\r\n" * 60, "utf-8-sig")
    with pytest.raises(kilnc.InputError, match="BOM"):  # transformers refuses one in its files.
        kilnc.compress(folder / "model.onnx", text, weights="int8")
    settings = folder / "tokenizer_config.json"
    settings.write_text(settings.read_text("utf-8-sig"))
    result = kilnc.compress(folder / "model.onnx", text, weights="int8")
    assert (
        sum(
            x.dims[0] == WORDS and x.name.endswith("codes")
            for x in result.model.graph.initializer
            if x.dims
        )
        == 1
    )
    ids, stream = np.arange(40)[None], kilnc.compile(result.model, state="auto").stream()
    expected = reference(proto, token_feeds(ids) | empty_state(proto))[0]
    for start, end in (0, 39), (39, 40):
        assert_close(
            stream.run(token_feeds(ids[:, :end], start))["logits"], expected[:, start:end], 0.1
        )
    with pytest.raises(kilnc.InputError, match=r"no tokenizer"):
        kilnc.compress(proto, text, weights="int4")
    text.write_text("é", "utf-16")
    with pytest.raises(kilnc.InputError, match="not in UTF-8"):
        kilnc.compress(folder / "model.onnx", text, weights="int4")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int3"}, "int4, int8, float16"),
        ({"weights": "int4", "prune": 0.5}, "call of their own"),
        (
            {"config": [{"methods": {"weight": "int4"}, "op_types": "Conv"}]},
            "'conv' can have float16",
        ),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(kilnc.ConfigurationError, match=message):
        kilnc.compress(layers(), **options)
