"""Models for Arm servers: exported from this machine, and run under `qemu-aarch64`."""

import re
import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import kilnc
from kilnc.base import target
from kilnc.compiler.codegen import machine
from kilnc.compiler.codegen.thread_pool import emit_runtime
from kilnc.measure.accuracy import relative_error
from tests.support import networks
from tests.support.arm import INSTRUCTIONS, assembly_of, inner_loop
from tests.support.models import Builder, any_bytes, normal
from tests.support.networks import images, tokens

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
# With no dot instruction, with `sdot`, and with `bfdot`, `bfmmla` and `smmla` too.
PLAIN, GRAVITON2, NEWEST = "cortex-a72", "neoverse-n1", "max"

needs_emulator = pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)),
    reason="needs qemu-user and gcc-aarch64-linux-gnu",
)


def on_arm(model, feeds, folder, processors):
    """The first output on each processor."""
    kilnc.export(model, folder)
    source, program = Path(__file__).with_name("run_exported.c"), folder / "program"
    paths = [f"-I{folder}", f"-L{folder}", f"-Wl,-rpath,{folder}", "-lmodel"]
    subprocess.run([COMPILER, source, *paths, "-o", program], check=True)
    where = subprocess.check_output([COMPILER, "-print-file-name=libc.so.6"], text=True)
    root = Path(where.strip()).resolve().parent.parent
    pairs = (zip(spec.shape, feeds[spec.name].shape, strict=True) for spec in model.inputs)
    sizes = {name: str(size) for own in pairs for name, size in own if isinstance(name, str)}
    given = b"".join(feeds[spec.name].tobytes() for spec in model.inputs)
    for processor in processors:
        line = [EMULATOR, "-L", root, "-cpu", processor, program, folder / "model.weights"]
        done = subprocess.run([*line, *sizes.values()], input=given, capture_output=True)
        assert (done.returncode, done.stderr) == (0, b"")
        yield np.frombuffer(done.stdout, model.outputs[0].dtype)


@needs_emulator
@pytest.mark.parametrize("name", ["transformer", "residual"])
def test_a_network_matches_this_cpu_and_uses_bfloat16_where_it_can(name, tmp_path):
    networks.reseed()
    proto, feeds = networks.residual_network(), images(3)
    if name == "transformer":
        proto, feeds = networks.encoder(), tokens(2, 19)
    (expected,) = kilnc.compile(proto).run(feeds).values()
    model = kilnc.compile(proto, target="aarch64", precision="bf16")
    results = on_arm(model, feeds, tmp_path, [GRAVITON2, NEWEST])
    exact, rounded = (relative_error([ours], [expected.ravel()]) for ours in results)
    assert exact < 1e-5 < rounded < 3e-2


@needs_emulator
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_integer_sums_are_exact_at_every_level(dtype, tmp_path):
    random, b = np.random.default_rng(0), Builder()
    left, right = any_bytes(random, dtype, 13, 67), any_bytes(random, np.int8, 67, 23)
    proto = b.model(b.MatMulInteger(b.input("a", ("rows", 67), dtype), right, dtype(9)))
    model = kilnc.compile(proto, target="aarch64")
    for sums in on_arm(model, {"a": left}, tmp_path, [PLAIN, GRAVITON2, NEWEST]):
        np.testing.assert_array_equal(sums, ((left.astype(int) - 9) @ right).ravel())


def rounded(array):
    return array.astype(ml_dtypes.bfloat16).astype(np.float32)


@needs_emulator
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "dynamic"),
    [(1, 64, 40, ""), (7, 37, 21, ""), (33, 70, 19, "m"), (40, 45, 31, "mn"), (1, 40, 17, "m")],
)
def test_bfmmla_takes_odd_rows_short_steps_and_partial_panels(
    rows, depth, columns, dynamic, tmp_path
):
    random, b = np.random.default_rng(0), Builder()
    x, y = rounded(normal(random, rows, depth)), rounded(normal(random, depth, columns))
    m, k, n = (
        z if z in dynamic else size for z, size in zip("mkn", (rows, depth, columns), strict=True)
    )
    feeds = {"x": x, "y": y} if "n" in dynamic else {"x": x}
    proto = b.model(b.MatMul(b.input("x", (m, k)), b.input("y", (k, n)) if "y" in feeds else y))
    assert "bfmmla" in assembly_of(proto, "aarch64-bf16", "bf16")
    model = kilnc.compile(proto, target="aarch64-bf16", precision="bf16")
    (ours,) = on_arm(model, feeds, tmp_path, [NEWEST])
    assert relative_error([ours], [(x @ y).ravel()]) < 1e-6


@needs_emulator
@pytest.mark.parametrize(("channels", "filters", "side"), [(8, 16, 9), (27, 13, 6), (64, 2, 5)])
def test_smmla_is_exact_in_a_convolution(channels, filters, side, tmp_path):
    random, b = np.random.default_rng(0), Builder()
    x = any_bytes(random, np.uint8, 2, channels, side, side)
    weights = any_bytes(random, np.int8, filters, channels, 3, 3)
    given = b.input("x", ("n", channels, side, side), np.uint8)
    proto = b.model(b.ConvInteger(given, weights, np.uint8(7), pads=[1] * 4))
    assert ("smmla" in assembly_of(proto, "aarch64-i8mm")) == (filters > 2)
    (ours,) = on_arm(kilnc.compile(proto, target="aarch64-i8mm"), {"x": x}, tmp_path, [NEWEST])
    np.testing.assert_array_equal(
        ours, *(y.ravel() for y in kilnc.compile(proto).run({"x": x}).values())
    )


@pytest.mark.parametrize("instruction", INSTRUCTIONS)
def test_a_register_tile_stays_in_neon_registers(instruction):
    loop = inner_loop(instruction)
    assert len(set(re.findall(rf"{instruction}\t(v\d+)", loop))) >= 20 and "[sp" not in loop


@pytest.mark.parametrize("name", ["transformer", "residual"])
def test_no_code_uses_the_registers_that_apple_reserves(name):
    """`x18` is the system's, and `x29` may only point to a frame record."""
    networks.reseed()
    proto = networks.encoder() if name == "transformer" else networks.residual_network()
    module = emit_runtime(arm := target.baseline("aarch64"))
    text = assembly_of(proto, "aarch64-bf16", "bf16") + machine.assembly(module, arm)
    assert "x28" in text and not re.search(r"\b[xw]18\b", text)
    uses = {line.split()[0] for line in text.splitlines() if re.match(r"\s*\w+\s+[xw]29,", line)}
    assert uses <= {"stp", "ldp", "str", "ldr", "mov", "add"}
