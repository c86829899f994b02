"""What the graph passes make of whole models."""

import gc

import numpy as np
import pytest
from onnx import numpy_helper

import kilnc
from kilnc.compiler.codegen import machine
from kilnc.compiler.job import Job
from tests.support.models import (
    Builder,
    assert_close,
    assert_matches_reference,
    launches,
    normal,
    reference,
)
from tests.support.networks import encoder, random, tokens, weight
from tests.support.systems import IS_X86


def test_one_artifact_serves_every_batch_and_length_without_compiling(tmp_path, monkeypatch, level):
    proto = encoder()
    kilnc.compile(proto, target=level).save(tmp_path / "encoder.kiln")
    monkeypatch.delattr(machine, "object_code")
    model = kilnc.load(tmp_path / "encoder.kiln")
    for batch in (1, 3, 8):
        for length in (1, 7, 128, 333):
            feeds = tokens(batch, length)
            assert_close(*model.run(feeds).values(), *reference(proto, feeds), tolerance=1e-4)


def test_a_transformer_layer_fuses_and_equal_layers_share_kernels():
    short, long = (kilnc.compile(encoder(layers)) for layers in (2, 5))
    assert len(short.variant["kernels"]) == len(long.variant["kernels"])
    kernels = launches(short)
    assert sum({"matmul", "attend"} <= {*kernel} for kernel in kernels) == 2
    assert sum(kernel.count("mean") == 2 for kernel in kernels) == 5
    assert kernels.count(["matmul", "add", "gelu"]) == 2


def test_shapes_fixes_a_dynamic_dimension_in_every_input():
    model = kilnc.compile(encoder(1), shapes={"input_ids": (2, 9)})
    assert [spec.shape for spec in model.inputs] == [(2, 9), (2, 9)]
    assert model.outputs[0].shape == (2, 9, 32)


def test_a_deep_model_reuses_its_arena():
    def arena(layers):
        program = Job.of(encoder(layers), {"input_ids": (1, 64)}, threads=1).run().program
        return next(
            step["values"][0] for step in program.steps if "memory" in step.get("message", "")
        )

    assert arena(8) == arena(3)


def test_batch_norm_folds_and_padding_needs_no_copy():
    b = Builder()
    x = b.input("x", (1, 3, "height", "width"))
    for channels in (3, 16):
        y = b.Conv(x, weight(16, channels, 3, 3), weight(16), pads=[1] * 4)
        x = b.Relu(b.BatchNormalization(y, weight(16), weight(16), weight(16), abs(weight(16))))
    feeds = [{"x": normal(random, 1, 3, *size)} for size in ((9, 14), (1, 1), (30, 5))]
    kernels = launches(assert_matches_reference(b.model(b.GlobalAveragePool(x)), *feeds))
    assert not any("mul" in kernel for kernel in kernels)
    assert kernels.count(["copy"]) == 1, "only the model's input has to be moved into a halo"


def test_shared_weights_are_not_folded_into():
    b = Builder()
    x, shared = b.input("x", (1, 4, 5, 5)), b.Identity(weight(4, 4, 1, 1))
    scaled = b.Mul(b.Conv(x, shared), weight(4, 1, 1))
    assert_matches_reference(
        b.model(scaled, b.Conv(b.Relu(x), shared)), {"x": normal(random, 1, 4, 5, 5)}
    )


def test_a_concatenation_is_written_by_its_producers():
    b = Builder()
    x = b.input("x", ("n", 40))
    joined = b.Concat(b.MatMul(x, weight(40, 700)), b.Relu(b.MatMul(x, weight(40, 500))), axis=1)
    model = assert_matches_reference(b.model(b.Softmax(joined)), {"x": normal(random, 3, 40)})
    assert launches(model) == [["matmul"], ["matmul", "relu"], ["softmax"]]


def test_outputs_may_be_inputs_constants_or_one_another():
    b = Builder()
    x = b.input("x", ("n", 2))
    y = b.Relu(x)
    proto = b.model(b.Identity(x), y, b.Identity(y), b.Neg(weight(100)), b.Shape(x), b.Transpose(y))
    assert_matches_reference(proto, {"x": normal(random, 5, 2)}, {"x": normal(random, 0, 2)})


def test_dimensions_with_different_names_broadcast_at_run_time():
    b = Builder()
    proto = b.model(b.Add(b.input("a", ("p", None)), b.input("b", ("q", None))))
    shapes = [((3, 20), (3, 20)), ((1, 20), (4, 1)), ((2, 1), (1, 33)), ((0, 1), (1, 1))]
    feeds = [{"a": normal(random, *left), "b": normal(random, *right)} for left, right in shapes]
    model = assert_matches_reference(proto, *feeds)
    with pytest.raises(kilnc.InputError, match=r"'Add0'.*2 and 3 do not broadcast.*'a' \(2, 5\)"):
        model.run({"a": normal(random, 2, 5), "b": normal(random, 3, 5)})


def test_nonzero_defines_a_dimension_that_later_kernels_use(tmp_path):
    b = Builder()
    x = b.input("x", ("rows", "columns"))
    where = b.NonZero(b.Greater(x, 0.5))
    picked = b.GatherND(x, b.Transpose(where))
    again = b.NonZero(b.Greater(picked, 1.0))
    proto = b.model(where, b.Softmax(picked), b.ReduceSum(picked), again)
    feeds = [{"x": normal(random, *shape)} for shape in ((3, 4), (1, 1), (70, 131), (0, 3))]
    assert_matches_reference(proto, *feeds, {"x": np.zeros((2, 2), np.float32)}).save(
        tmp_path / "m.kiln"
    )
    assert_close(
        kilnc.load(tmp_path / "m.kiln").run(feeds[2])[where],
        np.array(np.nonzero(feeds[2]["x"] > 0.5)),
    )


def test_a_range_up_to_a_computed_length(tmp_path):
    b = Builder()
    length = b.ReduceSum(b.input("durations", ("n",), np.int64), keepdims=0)
    steps = b.Cast(b.Range(0, length, 1), to=1)
    table = b.Expand(b.Unsqueeze(steps, [1]), b.Concat([1], b.Unsqueeze(length, [0]), axis=0))
    feeds = [{"durations": np.array(values, np.int64)} for values in ([3, 1, 4], [0], [90, 7])]
    model = assert_matches_reference(b.model(b.MatMul(b.Softmax(table), table)), *feeds)
    model.save(tmp_path / "range.kiln")
    with pytest.raises(kilnc.InputError, match="negative"):
        model.run({"durations": np.array([-4])})
    with pytest.raises(kilnc.InputError, match="too large"):
        model.run({"durations": np.array([2**61])})
    with pytest.raises(kilnc.InputError, match="memory"):
        model.run({"durations": np.array([2**31 - 1])})
    assert_matches_reference(b.model(steps), feeds[0])


def test_a_fed_shape_specialises_and_saves_for_all_values(tmp_path):
    b = Builder()
    proto = b.model(b.Softmax(b.Reshape(b.input("x", (2, 6)), b.input("to", (2,), np.int64))))
    x = normal(random, 2, 6)
    model = assert_matches_reference(
        proto, *({"x": x, "to": np.array(to)} for to in ([3, 4], [-1, 2], [3, 4]))
    )
    with pytest.raises(kilnc.InputError, match=r"'to'.*12 elements"):
        model.run({"x": x, "to": np.array([5, 5])})
    model.save(tmp_path / "m.kiln")
    for to in [3, 4], [-1, 2], [0, -1]:
        feeds = {"x": x, "to": np.array(to)}
        assert_close(*kilnc.load(tmp_path / "m.kiln").run(feeds).values(), *reference(proto, feeds))
    assert all(path.exists() for path in kilnc.export(model, tmp_path))


def test_a_fed_axis_cannot_be_saved(tmp_path):
    b = Builder()
    model = kilnc.compile(b.model(b.CumSum(b.input("x", (2, 6)), b.input("axis", (), np.int64))))
    with pytest.raises(kilnc.ArtifactError, match=r"input 'axis' decides.*values=\{'axis'"):
        model.save(tmp_path / "never.kiln")
    assert not list(tmp_path.iterdir())


def test_specialisations_are_bounded():
    b = Builder()
    model = kilnc.compile(b.model(b.ConstantOfShape(b.input("shape", (1,), np.int64))))
    for size in range(20):
        assert next(iter(model.run({"shape": np.array([size])}).values())).shape == (size,)
    assert len(model._compiled) == 16


def test_an_inputs_default_value_can_be_replaced(tmp_path):
    b = Builder()
    y = b.MatMul(b.input("x", (2, 3)), weight(3, 4))
    b.input("w0", (3, 4))
    feeds = {"x": normal(random, 2, 3), "w0": weight(3, 4)}
    assert_matches_reference(b.model(y), {"x": feeds["x"]}, feeds).save(tmp_path / "m.kiln")
    with pytest.raises(kilnc.InputError, match="'w0' cannot be fed: its default value is compiled"):
        kilnc.load(tmp_path / "m.kiln").run(feeds)


def test_a_chain_deeper_than_pythons_stack():
    b = Builder()
    x = b.input("x", (3, 4))
    for step in range(1200):
        x = b.Tanh(b.Add(x, x)) if step < 600 else b.Reshape(b.Transpose(x), [3, 4])
    assert_matches_reference(b.model(x), {"x": normal(random, 3, 4)})


def test_placement_names_every_node():
    b = Builder()
    proto = b.model(b.Neg(b.Relu(b.input("x", (2,)), name="first")))
    proto.graph.node[1].name = ""
    assert kilnc.compile(proto).placement == [kilnc.Region("native", ("first", "Neg1.0"), None)]


@pytest.mark.parametrize(
    ("batch", "height", "width", "pads"),
    [(1, 14, 14, [1] * 4), ("n", 9, 21, [0] * 4), (2, "h", "w", [2, 0, 1, 1]), (1, 3, 4, [1] * 4)],
)
@pytest.mark.parametrize(
    "level", ["x86-64-v3", "x86-64-v4"] if IS_X86 else ["aarch64"], indirect=True
)
def test_winograd_convolution(batch, height, width, pads, level):
    b = Builder()
    x = b.input("x", (batch, 131, height, width))
    y = b.Relu(b.Conv(x, weight(137, 131, 3, 3), weight(137), pads=pads))
    y = b.Conv(y, weight(5, 137, 1, 1))
    shapes = ({"n": 1, "h": 13, "w": 6}, {"n": 3, "h": 1, "w": 18})
    sizes = [[own.get(size, size) for size in (batch, 131, height, width)] for own in shapes]
    feeds = ({"x": normal(random, *shape)} for shape in sizes)
    kernels = launches(assert_matches_reference(b.model(y), *feeds, target=level))
    forms = "winograd_result", "winograd_strips", "line_result"
    assert height == 3 or any([form, "add", "relu"] in kernels for form in forms)


@pytest.mark.parametrize("token", [0, -1])
def test_a_classifier_runs_its_last_layer_on_one_token(token):
    proto = encoder(layers=1)
    b = Builder()
    proto.graph.output[0].name = b.Gather(proto.graph.output[0].name, "token", axis=1, name="pick")
    proto.graph.node.extend(b.nodes)
    proto.graph.initializer.append(numpy_helper.from_array(np.array(token), "token"))
    model = assert_matches_reference(proto, tokens(1, 1), tokens(3, 17), tolerance=1e-4)
    shapes = [step["shape"] for step in model.variant["steps"] if step["kind"] == "launch"]
    assert ["batch", 1, 64] in shapes
    assert shapes.count(["batch", "length", 64]) == 1, "only the keys and values, side by side"
    with pytest.raises(kilnc.InputError, match=r"'pick'.*out of range"):
        model.run({name: array[:, :0] for name, array in tokens(1, 1).items()})


def test_dynamic_rows_are_tiled_even_if_they_look_like_a_batch():
    b = Builder()
    model = kilnc.compile(b.model(b.MatMul(b.input("x", ("batch", 64)), weight(64, 96))))
    one_row, many = model.variant["kernels"][0]["schedule"]
    assert one_row["when"]
    assert next(s["factor"] for s in many["steps"] if s.get("outer") == "i0.tile") > 1


@pytest.mark.parametrize("how", ["div", "mod", "float", "data"])
def test_a_minus_one_beside_a_computed_size(how):
    b = Builder()
    x = b.input("x", ("n", 12))
    n = b.Shape(x, end=1)
    size = {
        "div": lambda: b.Add(b.Div(b.Sub(n, 3), 2), 2),
        "mod": lambda: b.Add(b.Mod(n, 2), 1),
        "float": lambda: b.Cast(b.Ceil(b.Sqrt(b.Cast(n, to=1))), to=7),
        "data": lambda: b.Unsqueeze(
            b.Add(b.ArgMax(b.ReduceSum(b.Mul(x, 0.0), [1], keepdims=0), keepdims=0), 2), [0]
        ),
    }[how]()
    proto = b.model(b.Softmax(b.Reshape(x, b.Concat(size, [-1], axis=0))))
    assert_matches_reference(proto, *({"x": normal(random, rows, 12)} for rows in (1, 2, 5, 8)))


def test_a_padding_that_crops_all_of_its_input():
    b = Builder()
    padded = b.Pad(b.input("x", (2, 3)), np.array([0, -3, 0, 2]), b.input("filler", ()))
    feeds = {"x": np.ones((2, 3), np.float32), "filler": np.array(5, np.float32)}
    (out,) = kilnc.compile(b.model(padded)).run(feeds).values()
    assert out.tolist() == [[5, 5], [5, 5]]


def test_a_large_output_from_the_arena_outlives_later_calls_and_the_model():
    b = Builder()
    model = kilnc.compile(b.model(b.NonZero(b.input("x", ("n",), bool))))
    results = [model.run({"x": np.arange(1 << 20) % step == 0}) for step in (2, 3, 1000, 2)]
    del model
    gc.collect()
    for result, step in zip(results, (2, 3, 1000, 2), strict=True):
        (positions,) = result.values()
        assert positions.flags.writeable and (positions == np.arange(0, 1 << 20, step)).all()
