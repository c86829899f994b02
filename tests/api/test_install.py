"""`kilnc.install`, with ONNX Runtime and without, under clients in the styles of real packages."""

import sys
import types
import warnings

import numpy as np
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, InvalidProtobuf, NoSuchFile

import kilnc
from kilnc.base.real_onnxruntime import real_onnxruntime
from kilnc.measure.peers import start_peer
from tests.support.processes import python
from tests.support.sessions import FOREIGN, SCALED, X, parsed, saved, saved_with_external_weights

pytestmark = pytest.mark.filterwarnings("error::kilnc.KilnWarning")
Y = X * [1, 2, 3]
REAL = {"session": onnxruntime.InferenceSession}

# Prints the answers of a client in each style, and then who served them.
CLIENTS = """
import importlib.metadata, importlib.util, pathlib, sys
import numpy as np

assert importlib.util.find_spec("onnxruntime")
import onnxruntime as ort
from onnxruntime import GraphOptimizationLevel, InferenceSession, IOBinding, SessionOptions
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, NoSuchFile

assert importlib.metadata.version("onnxruntime") == ort.__version__
assert importlib.util.find_spec("onnxruntime.capi")
path, x = pathlib.Path(sys.argv[1]), np.float32([[1, 1, 2]])

def configured():  # OCR and embeddings: options, providers with settings, and metadata.
    options = SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = -1, False
    options.graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
    providers = [("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})]
    session = InferenceSession(str(path), sess_options=options, providers=providers)
    assert session.get_providers()[0] in ort.get_available_providers()
    assert session.get_modelmeta().custom_metadata_map == {}
    return session, session.run([y.name for y in session.get_outputs()], {"x": x})

def with_lists():  # A file classifier: every provider, and lists for arrays.
    ort.disable_telemetry_events()
    ort.set_default_logger_verbosity(0)
    session = ort.InferenceSession(path, providers=ort.get_available_providers())
    return session, session.run(["y"], {"x": x.tolist()})

def streaming():  # Speech: a subclass, bytes, and an output that is fed back.
    class Stream(ort.InferenceSession):
        def __init__(self, model):
            super().__init__(model, providers=["CPUExecutionProvider"])
    session = Stream(path.read_bytes())
    return session, session.run(None, {"x": session.run(None, {"x": x})[0]})

def bound():  # Optimum: private attributes, and its own buffers.
    session, y = InferenceSession(path), np.zeros_like(x)
    assert (session._model_path, session._providers) == (str(path), ["CPUExecutionProvider"])
    assert session._provider_options == session.get_provider_options()
    assert len({*session.get_inputs(), *session.get_outputs()}) == 2
    binding = IOBinding(session)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(y))
    session.run_with_iobinding(binding)
    assert isinstance(binding.get_outputs()[0], ort.OrtValue)
    return session, [y]

def careful():  # Catches ONNX Runtime's exceptions.
    try:
        InferenceSession(path.with_name("missing.onnx"))
    except NoSuchFile:
        session = InferenceSession(path)
    try:
        session.run(None, {"x": x.astype(np.float64)})
    except InvalidArgument:
        return session, session.run(None, {"x": x})

done = [client() for client in (configured, with_lists, streaming, bound, careful)]
print([outputs[0].tolist() for _, outputs in done])
print({type(getattr(session, "model", None)).__name__ for session, _ in done})
"""
WITHOUT_ONNXRUNTIME = """
import importlib.machinery, importlib.metadata, sys
class Finder(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, *rest):
        return None if name == "onnxruntime" else super().find_spec(name, *rest)
    @classmethod
    def find_distributions(cls, context):
        return () if context.name == "onnxruntime" else super().find_distributions(context)
sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = Finder
"""
INSTALL = "import kilnc, warnings; warnings.simplefilter('error'); kilnc.install()\n"


@pytest.fixture
def path(tmp_path):
    return saved(SCALED, tmp_path / "m.onnx")


@pytest.fixture
def installed():
    kilnc.install()
    yield
    kilnc.uninstall()


def answer(session):
    return session.run(None, {"x": X})[0]


@pytest.mark.parametrize("start", ["", WITHOUT_ONNXRUNTIME], ids=["present", "missing"])
def test_clients_get_onnx_runtimes_results(start, path):
    expected, _ = python(CLIENTS, path).splitlines()
    assert python(start + INSTALL + CLIENTS, path).splitlines() == [expected, "{'NativeModel'}"]


def test_the_stand_in_is_no_backend_and_goes_with_uninstall(tmp_path):
    code = """
import importlib.util, onnxruntime.capi.onnxruntime_pybind11_state as state
from kilnc.runtime.backends import registry
print(registry._is_installed("onnxruntime"), issubclass(state.NotImplemented, kilnc.KilnError))
kilnc.uninstall()
print(importlib.util.find_spec("onnxruntime"), "onnxruntime.capi" in sys.modules)"""
    assert python(WITHOUT_ONNXRUNTIME + INSTALL + code) == "False True\nNone False"


def test_names_imported_earlier_follow_install_and_uninstall(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "client", client := types.ModuleType("client"))
    exec("from onnxruntime import InferenceSession", vars(client))
    earlier = client.InferenceSession(path)
    kilnc.install(threads=2)
    kilnc.install(threads=1)
    try:
        session = client.InferenceSession(path)
        assert isinstance(earlier.io_binding(), real_onnxruntime().IOBinding)
    finally:
        kilnc.uninstall()
    assert client.InferenceSession is onnxruntime.InferenceSession is REAL["session"]
    assert isinstance(session, kilnc.InferenceSession) and session.model.threads == 1
    np.testing.assert_array_equal(answer(session), Y)
    with pytest.raises(kilnc.KilnError, match="Did you mean 'precision'"):
        kilnc.install(precison="bf16")


def test_the_fallback_and_peers_reach_onnx_runtime_under_a_patch(path, installed, monkeypatch):
    monkeypatch.setattr(onnxruntime, "InferenceSession", None)
    model = kilnc.compile(parsed(FOREIGN), backends=["onnxruntime"])
    np.testing.assert_array_equal(model.run({"x": X})["y"], X > 0.5)
    np.testing.assert_array_equal(start_peer("onnxruntime", path, {"x": X}, 1)()[0], Y)


def test_the_fallback_reaches_onnx_runtime_under_an_alias(tmp_path):
    code = """import sys, kilnc
sys.modules["onnxruntime"] = kilnc
import onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
print(session.run(None, {"x": [[0, 1, 2]]})[0], session.model.placement[0].backend)
print(sys.modules["onnxruntime"] is kilnc)"""
    assert python(code, saved(FOREIGN, tmp_path / "m.onnx")) == "[[0. 1. 1.]] onnxruntime\nTrue"


@pytest.mark.parametrize("cause", ["Binarizer", "AzureExecutionProvider", "optimized_model"])
def test_what_kilnc_cannot_serve_costs_one_warning(cause, path, installed):
    options, providers, expected = onnxruntime.SessionOptions(), None, Y
    if cause == "Binarizer":
        path, expected = saved(FOREIGN, path), X > 0.5
    elif cause == "optimized_model":
        options.optimized_model_filepath = str(path.with_name("optimized.onnx"))
    else:
        providers = [cause]
    with pytest.warns(kilnc.KilnWarning, match=f"ONNX Runtime serves .*{cause}") as heard:
        session = onnxruntime.InferenceSession(path, options, providers)
    assert len(heard) == 1 and session.model is None
    assert path.with_name("optimized.onnx").exists() == (cause == "optimized_model")
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal([answer(session), *binding.copy_outputs_to_cpu()], [expected] * 2)


def test_a_call_that_kilnc_refuses_goes_to_onnx_runtime(path, installed):
    kilnc.install(shapes={"x": (1, 3)})
    session = onnxruntime.InferenceSession(path)
    with pytest.warns(kilnc.KilnWarning, match="serves some calls") as heard:
        np.testing.assert_array_equal([answer(session), answer(session)], [Y, Y])
    assert len(heard) == 1


def test_mistakes_raise_onnx_runtimes_exceptions(path, installed):
    with pytest.raises(NoSuchFile):
        onnxruntime.InferenceSession(path.with_name("missing.onnx"))
    with pytest.raises(InvalidProtobuf):
        onnxruntime.InferenceSession(b"not a model")
    with pytest.raises(InvalidArgument):
        onnxruntime.InferenceSession(path).run(["z"], {"x": X})


def test_a_changed_file_is_not_given_to_onnx_runtime(path, installed):
    session = onnxruntime.InferenceSession(path)
    saved(FOREIGN.replace("3]", "4]"), path)
    with pytest.raises(kilnc.InputError, match="'x'"):
        session.run(None, {"x": np.zeros((1, 4), np.float32)})


@pytest.mark.parametrize("ort", [onnxruntime, kilnc])
def test_options_that_change_the_model(ort, tmp_path, installed):
    path = saved_with_external_weights(tmp_path / "m.onnx")
    weights = ort.OrtValue.ortvalue_from_numpy(np.float32([5, 6, 7]))
    located, replaced = ort.SessionOptions(), ort.SessionOptions()
    key = "session.model_external_initializers_file_folder_path"
    located.add_session_config_entry(key, str(tmp_path))
    replaced.add_external_initializers(["w"], [weights])
    replaced.add_free_dimension_override_by_name("n", 2)
    sessions = [ort.InferenceSession(path.read_bytes(), own) for own in (located, replaced)]
    np.testing.assert_array_equal(list(map(answer, sessions)), [Y, X * [5, 6, 7]])
    assert [session.model.inputs[0].shape for session in sessions] == [("n", 3), (2, 3)]


def test_kilncs_options_reach_onnx_runtime(tmp_path, installed):
    options = kilnc.SessionOptions(optimized_model_filepath=str(tmp_path / "optimized.onnx"))
    options.add_initializer("w", kilnc.OrtValue(np.float32([5, 6, 7])))
    with pytest.warns(kilnc.KilnWarning):
        session = onnxruntime.InferenceSession(saved(SCALED, tmp_path / "m.onnx"), options)
    np.testing.assert_array_equal(answer(session), X * [5, 6, 7])


def test_a_library_of_operators_is_left_to_onnx_runtime(path, installed):
    (options := kilnc.SessionOptions()).register_custom_ops_library(str(path.with_name("no.so")))
    with pytest.raises(Exception, match=r"load.*no\.so"):
        onnxruntime.InferenceSession(path, options)
    with pytest.warns(kilnc.KilnWarning, match="register_custom_ops_library"):
        kilnc.InferenceSession(path, options)


def test_options_from_before_install_are_checked_on_the_first_call(path):
    plain, changed = onnxruntime.SessionOptions(), onnxruntime.SessionOptions()
    weights = onnxruntime.OrtValue.ortvalue_from_numpy(np.float32([5, 6, 7]))
    changed.add_initializer("w", weights)
    kilnc.install()
    try:
        sessions = [onnxruntime.InferenceSession(path, options) for options in (plain, changed)]
    finally:
        kilnc.uninstall()
    with warnings.catch_warnings(record=True, action="always") as heard:
        np.testing.assert_array_equal(list(map(answer, sessions)), [Y, X * [5, 6, 7]])
    assert len(heard) == 1 and [session.model is None for session in sessions] == [False, True]


def test_output_names_may_be_any_iterable(path):
    session = kilnc.InferenceSession(path)
    for names in {"y": 0}.keys(), iter(["y"]), np.array(["y"]):
        np.testing.assert_array_equal(session.run(names, {"x": X}), [Y])
