"""`kilnc.export`: libraries called from C, and artifacts with a variant for each CPU level."""

import ctypes
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import kilnc
from kilnc.api.c_export import linux
from kilnc.api.c_export.interface import Interface, Status
from kilnc.api.c_export.library import _HandleWord
from kilnc.base import target
from kilnc.compiler.codegen import cpu_detection, machine
from kilnc.runtime.native.loader import Library
from tests.support.models import Builder, assert_close, reference
from tests.support.networks import beam_search, encoder, tokens
from tests.support.systems import needs_export, needs_x86

pytestmark = needs_export
NASTY = '*/ "x"\n??/ \\ é'

CHECKS = r"""
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include "net.h"

enum { N = 1 << 16 };
static float x[N];
static const int64_t good = 1, bad = N;

static void *call_often(void *weights) {
    static _Thread_local float y[N];
    net_handle *net;
    assert(net_open(weights, 0, &net) == NET_OK);
    for (int64_t n = N; n > 2; n = n * 9 / 10) {
        int64_t shape[NET_MAX_RANK];
        assert(net_run(net, &n, (const void *[]){x, &good}, (void *[]){y, 0, 0}) == NET_OK);
        assert(y[n - 1] == 1 - n && net_result(net, 0, 0) == y);
        const int64_t *found = net_result(net, 1, shape);
        assert(shape[0] == 1 && shape[1] == n - 1 && found[n - 2] == n - 1);
    }
    net_close(net);
    return 0;
}

int main(int count, char **paths) {
    net_handle *net;
    int64_t n = 5, shape[NET_MAX_RANK];
    for (int at = 0; at < N; at++) x[at] = at;
    for (int at = 2; at < count; at++) assert(net_open(paths[at], 0, &net) == NET_BAD_WEIGHTS);
    assert(net_open(0, 0, &net) == NET_BAD_ARGUMENT && net_open(paths[1], 1, &net) == NET_OK);
    assert(net_output_shape(1, &n, shape) == NET_OK && shape[0] == 1 && shape[1] == -1);
    assert(net_input_shape(NET_INPUT_X, &n, shape) == NET_OK && shape[0] == 5);
    assert(net_input_shape(NET_INPUT_COUNT, &n, shape) == NET_BAD_ARGUMENT);

    const void *inputs[] = {x, &good};
    assert(net_run(net, &n, (const void *[]){x, &bad}, 0) == NET_BAD_INDEX);
    assert(!net_result(net, 0, 0));
    puts(net_error(net));
    assert(net_run(net, &n, (const void *[]){0, &good}, 0) == NET_BAD_ARGUMENT);
    assert(net_run(net, &n, (const void *[]){(char *)x + 1, &good}, 0) == NET_BAD_ARGUMENT);
    assert(net_run(net, &n, inputs, (void *[]){0, x, 0}) == NET_BAD_ARGUMENT);
    assert(net_run(net, &(int64_t){-1}, inputs, 0) == NET_BAD_SIZES);
    assert(net_run(0, &n, inputs, 0) == NET_BAD_ARGUMENT);
    assert(net_run(net, &n, inputs, 0) == NET_OK && !*net_error(net));
    assert(*(const float *)net_result(net, 2, 0) == 3);
    net_close(net);
    puts(net_inputs[0].name);

    pthread_t threads[4];
    for (int at = 0; at < 4; at++) pthread_create(&threads[at], 0, call_often, paths[1]);
    fflush(stdout);
    if (!fork()) _exit(call_often(paths[1]) != 0);
    for (int at = 0; at < 4; at++) pthread_join(threads[at], 0);
    int status;
    wait(&status);
    return status != 0;
}
"""


def test_a_c_program_gets_answers_and_error_codes(tmp_path, build_c):
    b = Builder()
    x, at = b.input(NASTY, ("n",)), b.input("X", (), np.int64)
    picked = b.Mul(b.Gather(x, at, name=NASTY), b.Gather(np.arange(2, 99, dtype="f4"), at))
    kilnc.export(kilnc.compile(b.model(b.Neg(x), b.NonZero(x), picked)), tmp_path, name="net")
    whole, broken = (weights := tmp_path / "net.weights").read_bytes(), [tmp_path / "missing"]
    for content in b"", whole[:-1], whole + b"0", whole[:70] + b"!" + whole[71:], b"!" + whole[1:]:
        broken.append(tmp_path / f"broken{len(broken)}")
        broken[-1].write_bytes(content)
    line = [build_c(CHECKS, tmp_path, "net"), weights, *broken]
    done = subprocess.run(line, capture_output=True, env={}, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")
    assert repr(NASTY) in done.stdout.decode() and done.stdout.decode().endswith(f"{NASTY}\n")


def test_control_flow_runs_from_c(tmp_path, build_c):
    proto, x = beam_search(), np.cos(np.arange(80, dtype=np.float32)).reshape(2, 40)
    kilnc.export(kilnc.compile(proto, backends=["native"]), tmp_path)
    source = Path(__file__).parents[1] / "compiler/codegen/run_exported.c"
    line = [build_c(source.read_text("utf-8"), tmp_path, "model"), tmp_path / "model.weights", "2"]
    done = subprocess.run(line, input=x.tobytes(), capture_output=True, check=True, timeout=120)
    (expected,) = reference(proto, {"x": x})
    assert 3 < len(expected) < 32, "the loop ends on its condition"
    assert_close(np.frombuffer(done.stdout, np.float32).reshape(-1, 40), expected, 1e-3)


def test_a_narrow_element_takes_one_byte(tmp_path, build_c):
    b = Builder(21)
    y = b.Cast(b.input("x", (3,), ml_dtypes.int4), to=onnx.TensorProto.FLOAT8E4M3FN)
    kilnc.export(kilnc.compile(b.model(y), backends=["native"]), tmp_path, name="net")
    program = """
    #include <string.h>
    #include "net.h"
    int main(int count, char **paths) {
        net_handle *net;
        unsigned char x[] = {1, 15, 8}, y[3], expected[] = {0x38, 0xB8, 0xD0}; /* 1, -1, -8 */
        return count != 2 || net_open(paths[1], 1, &net)
            || net_run(net, 0, (const void *[]){x}, (void *[]){y}) || memcmp(y, expected, 3)
            || strcmp(net_inputs[0].type, "int4") || net_inputs[0].element_bytes != 1;
    }
    """
    line = [build_c(program, tmp_path, "net"), tmp_path / "net.weights"]
    subprocess.run(line, check=True, timeout=120)


@pytest.fixture(scope="module")
def multi_variant(tmp_path_factory):
    proto, path = encoder(1), tmp_path_factory.mktemp("multi_variant") / "m.kiln"
    kilnc.compile(proto, {"mask": (2, 7)}, target="x86-64").save(path)
    return proto, path


@needs_x86
def test_loading_takes_the_best_level_that_the_cpu_has(multi_variant, monkeypatch):
    (proto, path), feeds, real = multi_variant, tokens(2, 7), target.host_features()
    for name in "x86-64-v4", "x86-64-v3", "x86-64-v2":
        if real >= (features := frozenset(target.find_target(name).features)):
            monkeypatch.setattr(target, "host_features", lambda features=features: features)
            model = kilnc.load(path)
            assert model.variant["target"] == name
            assert_close(*model.run(feeds).values(), *reference(proto, feeds))
    monkeypatch.setattr(target, "host_features", frozenset)
    with pytest.raises(kilnc.ArtifactError, match="x86-64-v2, and this CPU lacks"):
        kilnc.load(path)


@needs_x86
@pytest.mark.parametrize("lacking", [(), ("avx512f",), ("avx2",), ("sse3",)])
def test_a_library_skips_variants_that_the_cpu_lacks(multi_variant, lacking, tmp_path, monkeypatch):
    (proto, path), feeds = multi_variant, tokens(2, 7)
    # A reserved CPUID bit, which is always clear, stands in for the feature.
    monkeypatch.setitem(cpu_detection._BITS, (1, 0, 3), dict.fromkeys(lacking, 10))
    library = ctypes.CDLL(kilnc.export(model := kilnc.load(path), tmp_path)[1])
    handle, result = ctypes.c_void_p(), np.empty((2, 7, 32), np.float32)
    status = library.model_open(bytes(tmp_path / "model.weights"), 0, ctypes.byref(handle))
    assert status == (Status.UNSUPPORTED_CPU if "sse3" in lacking else Status.OK)
    if handle:
        inputs = (ctypes.c_void_p * 2)(*(array.ctypes.data for array in feeds.values()))
        outputs = (ctypes.c_void_p * 1)(result.ctypes.data)
        assert library.model_run(handle, None, inputs, outputs) == Status.OK
        assert_close(result, *reference(proto, feeds))
        chosen = ctypes.cast(handle, ctypes.POINTER(ctypes.c_int64))[_HandleWord.VARIANT]
        usable = [
            not {*lacking} & {*x["features"]} and not target.missing_features(x["features"])
            for x in Interface("model", model.artifact.manifest).variants
        ]
        assert chosen == usable.index(True)


@needs_x86
@pytest.mark.parametrize("features", [level.features for level in target.LEVELS])
def test_generated_code_and_llvm_agree_on_what_this_cpu_has(features):
    module = machine.new_module(host := target.baseline("x86_64"))
    with module.function("has", "i1", [], linkage="") as builder:
        linux.emit_has_features(builder, features)
    library = Library([machine.object_code(module, host)], "has")
    assert ctypes.CFUNCTYPE(ctypes.c_uint8)(library.address)() & 1 != bool(
        target.missing_features(features)
    )


def test_what_cannot_be_exported_leaves_nothing(tmp_path, monkeypatch):
    b = Builder()
    proto = b.model(b.Neg(b.input("x", (3,))))
    with pytest.raises(kilnc.UnsupportedError, match=r"Only native code.*onnxruntime"):
        kilnc.export(kilnc.compile(proto, backends=["onnxruntime"]), tmp_path)
    with pytest.raises(kilnc.ArtifactError, match="must be a C identifier"):
        kilnc.export(model := kilnc.compile(proto), tmp_path, name="../a b")
    for linker, message in ("no-such-linker", "needs a linker"), ("false", "The linker failed"):
        monkeypatch.setenv("CC", linker)
        with pytest.raises(kilnc.ArtifactError, match=message):
            kilnc.export(model, tmp_path / "out")
    assert not list(Path(tmp_path).iterdir())
