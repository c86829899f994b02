"""`kilnc.InferenceSession` and its companions, compared with ONNX Runtime's own."""

import threading

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import kilnc
from tests.support.processes import python

X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    proto = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20], producer_name: "maker", model_version: 7,
         domain: "example", doc_string: "About it", metadata_props: ["classes": "a,b"]>
        net (float[n, 3] x, int64[?] k, float[1] gain = {2})
          => (float[n, 3] y, int64[?] twice, float[] total) {
            y = Mul(x, gain)  twice = Add(k, k)  total = ReduceSum<keepdims = 0>(x)
        }""")
    for value in proto.graph.input[0], proto.graph.output[0]:  # Old parsers take no such name.
        value.type.tensor_type.shape.dim[0].dim_param = "batch size"
    onnx.save(proto, path := tmp_path_factory.mktemp("session") / "m.onnx")
    return path


def described(session):
    meta = session.get_modelmeta()
    tensors = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    return (
        [[(x.name, x.type, x.shape) for x in own] for own in tensors],
        {name: getattr(meta, name) for name in dir(onnxruntime.ModelMetadata) if name[0] != "_"},
        session.get_providers(),
    )


def calls(ort, path):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort.InferenceSession(str(path), options, providers=[("CPUExecutionProvider", {})])
    feeds = {"x": X, "k": np.array([1, 2, 3])}
    values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in feeds.items()}
    return described(session), [
        session.run(None, feeds),
        session.run([], feeds, ort.RunOptions()),
        session.run(["twice", "y"], {"x": X.tolist(), "k": [5]}),
        session.run(output_names=["y"], input_feed=feeds | {"gain": np.float32([3])}),
        [value.numpy() for value in session.run_with_ort_values(["y"], values)],
    ]


def bound(ort, path):
    session, y = ort.InferenceSession(path.read_bytes()), torch.zeros(2, 3)
    binding, k = session.io_binding(), np.array([4, 5])
    binding.bind_cpu_input("x", X)
    binding.bind_input("k", "cpu", 0, np.int64, k.shape, k.ctypes.data)
    binding.bind_output("total")
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, (2, 3), y.data_ptr())
    twice = ort.OrtValue.ortvalue_from_shape_and_type([2], np.int64)
    binding.bind_ortvalue_output("twice", twice)
    session.run_with_iobinding(binding)
    facts = [(value.shape(), value.data_type()) for value in binding.get_outputs()]
    return facts, [[y.numpy(), twice.numpy()], binding.copy_outputs_to_cpu()]


@pytest.mark.parametrize("program", [calls, bound])
def test_a_program_gets_the_same_results_from_both_runtimes(program, path):
    (our_facts, ours), (their_facts, theirs) = program(kilnc, path), program(onnxruntime, path)
    assert our_facts == their_facts
    for own, other in zip(ours, theirs, strict=True):
        assert type(own) is list
        for pair in zip(own, other, strict=True):
            np.testing.assert_array_equal(*pair, strict=True)


def test_a_saved_model_is_described_alike_without_the_compiler(path, tmp_path):
    (session := kilnc.InferenceSession(path)).model.save(saved := tmp_path / "m.kiln")
    loaded = kilnc.InferenceSession(saved)
    for ask in "get_inputs", "get_outputs", "get_modelmeta":
        assert getattr(loaded, ask)() == getattr(session, ask)()
    code = "import kilnc, sys; kilnc.InferenceSession(sys.argv[1]); print('onnx' in sys.modules)"
    assert python(code, saved) == "False"


def test_update_inplace_keeps_the_type_and_the_size():
    value = kilnc.OrtValue.ortvalue_from_numpy(array := X.copy())
    value.update_inplace(-X.ravel())
    with pytest.raises(kilnc.InputError, match=r"needs 6 float32 elements.*but got 8 int64"):
        value.update_inplace(np.zeros(8, np.int64))
    np.testing.assert_array_equal(array, -X)


def test_options(path):
    (theirs := onnxruntime.SessionOptions()).intra_op_num_threads = 1
    assert kilnc.InferenceSession(path, theirs).model.threads == 1
    (ours := kilnc.SessionOptions()).add_free_dimension_override_by_name("batch size", 2)
    assert kilnc.InferenceSession(path, ours).get_inputs()[0].shape == [2, 3]
    with pytest.warns(kilnc.KilnWarning, match="no provider 'CUDAExecutionProvider'"):
        kilnc.InferenceSession(path, providers=["CUDAExecutionProvider", "CPUExecutionProvider"])
    with pytest.raises(kilnc.KilnError, match="Did you mean 'precision'"):
        kilnc.InferenceSession(path, precison="bf16")


def test_mistakes_in_a_call(path):
    session, feeds = kilnc.InferenceSession(path), {"x": X, "k": [1]}
    for names, own, message in [
        (["twise"], feeds, "Did you mean 'twice'"),
        ("y", feeds, "output_names must be a list"),
        (None, feeds | {"x": [[1], [2, 3]]}, "'x' cannot be converted to float32"),
        (None, [X], "Expected a dictionary"),
    ]:
        with pytest.raises(kilnc.InputError, match=message):
            session.run(names, own)
    heard, done = [], threading.Event()
    session.run_async(None, {}, lambda *answer: (heard.extend(answer), done.set()), "mine")
    assert done.wait(60) and heard[:2] == [[], "mine"] and "Missing inputs" in heard[2]


@pytest.mark.filterwarnings("ignore::kilnc.KilnWarning")
def test_an_optional_input_and_an_output_that_is_listed_twice():
    proto = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20]>
        net (optional(float[2, 3]) x) => (float[2, 3] y, float[2, 3] y) {
            given = OptionalGetElement(x)  y = Neg(given)
        }""")
    session = kilnc.InferenceSession(proto.SerializeToString())
    np.testing.assert_array_equal(session.run(None, {"x": X}), [-X, -X])
