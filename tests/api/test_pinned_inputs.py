"""`values=` pins an input."""

import numpy as np
import onnx
import pytest

import kilnc
from tests.support.commands import kilnc as command  # noqa: F401
from tests.support.models import Builder, assert_close, normal, reference

X = normal(np.random.default_rng(0), 3, 4)


def scaled(has_fallback=False):
    b = Builder()
    x, rate = b.input("x", ("n", 4)), b.input("sr", (), np.int64)
    y = b.ReduceSum(b.Mul(x, b.Cast(rate, to=1)), b.input("axes", (1,), np.int64), keepdims=0)
    return b.model(b.Binarizer(y, domain="ai.onnx.ml") if has_fallback else y)


def expected(has_fallback=False):
    return reference(scaled(has_fallback), {"x": X, "sr": np.array(16000), "axes": np.array([1])})[
        0
    ]


@pytest.mark.filterwarnings("ignore::kilnc.KilnWarning")
@pytest.mark.parametrize("has_fallback", [False, True])
def test_a_call_leaves_it_out_or_feeds_the_same(has_fallback, tmp_path):
    compiled = kilnc.compile(scaled(has_fallback), values={"sr": 16000, "axes": 1})
    compiled.save(tmp_path / "m.kiln")
    for model in compiled, kilnc.load(tmp_path / "m.kiln"):
        assert [spec.name for spec in model.inputs] == ["x"]
        assert model.pinned["axes"].tolist() == [1]
        for fed in {}, {"sr": np.array(16000)}, {"sr": np.array([16000]), "axes": [1]}:
            assert_close(*model.run({"x": X, **fed}).values(), expected(has_fallback))
        for other in np.array(8000), np.array([16000, 16000]):
            with pytest.raises(kilnc.InputError, match=r"'sr' is pinned to 16000, but is \[?[18]"):
                model.run({"x": X, "sr": other})
        with pytest.raises(kilnc.InputError, match="Missing input: 'x'"):
            model.run({"sr": np.array(16000)})


def test_beside_an_input_that_is_specialized_on():
    model = kilnc.compile(scaled(), values={"sr": 16000})
    feeds = {"x": X, "axes": np.array([1])}
    assert_close(*model.run(feeds | {"sr": np.array(16000)}).values(), expected())
    with pytest.raises(kilnc.InputError, match="pinned to 16000"):
        model.run(feeds | {"sr": np.array(8000)})


def test_it_replaces_a_default_and_may_be_an_output():
    b = Builder()
    y = b.Add(b.input("x", (3, 4)), np.float32([1, 2, 3, 4]))
    proto, value = b.model(y, b.input("w0", (4,))), [0.1, np.nan, 0, 2]
    before = proto.SerializeToString()
    results = kilnc.compile(proto, values={"w0": value}).run({"x": X, "w0": np.float32(value)})
    np.testing.assert_array_equal(results[y], X + np.float32(value))
    np.testing.assert_array_equal(results["w0"], np.float32(value))
    assert proto.SerializeToString() == before


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([16000], "must be a dictionary"),
        ({"rs": 1}, "Cannot apply `values`.*'rs'"),
        ({"sr": 0.5}, "'sr' holds int64, so it cannot be 0.5"),
        ({"sr": 2**63}, "'sr' holds int64"),
        ({"sr": "16000"}, "'sr' holds int64"),
        ({"sr": None}, "'sr' holds int64"),
        ({"x": [[1e40] * 4]}, "'x' holds float32"),
        ({"x": [[1, 2], [3]]}, "'x' holds float32"),
        ({"axes": [0, 1]}, r"has shape \(1\), so its value cannot have shape \(2,\)"),
    ],
)
def test_a_wrong_value_is_refused(values, message):
    with pytest.raises(kilnc.InputError, match=message):
        kilnc.compile(scaled(), values=values)


def test_the_onnx_runtime_interface():
    session = kilnc.InferenceSession(
        scaled().SerializeToString(), values={"sr": 16000, "axes": [1]}
    )
    assert_close(*session.run(None, {"x": X, "sr": np.array(16000), "axes": [1]}), expected())


def test_the_commands(command, tmp_path):  # noqa: F811
    onnx.save(scaled(), "m.onnx")
    np.savez("in.npz", x=X)
    assert "--value axes=" in command("compile m.onnx -o m.kiln", status=2)
    pins = "--value sr=16000 --value axes=[1]"
    command(f"compile m.onnx -o m.kiln {pins}")
    for model in "m.kiln", f"m.onnx {pins}":
        command(f"run {model} --inputs in.npz -o out.npz")
        assert_close(*np.load("out.npz").values(), expected())
    assert "input sr" not in command(f"inspect m.onnx {pins}")
    command(f"bench m.onnx {pins} --vs onnxruntime --rounds 1")
    command(f"export m.onnx -o out {pins}")
    assert "axes" not in (tmp_path / "out" / "model.h").read_text("utf-8")
    assert "already compiled" in command(f"inspect m.kiln {pins}", status=2)
    assert "should look like" in command("inspect m.onnx --value sr", status=2)
