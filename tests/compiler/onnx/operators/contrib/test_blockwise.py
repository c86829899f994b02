"""Weights in blocks: the right values on every level, and no wider copy of them."""

import ml_dtypes
import numpy as np
import pytest

import kilnc
from kilnc.compiler.job import Job
from tests.support.decoders import MICROSOFT, packed
from tests.support.models import (
    Builder,
    assert_close,
    assert_matches_reference,
    launches,
    normal,
    run,
)


def quantized(columns, depth, bits, block, zeros):
    """The operands of MatMulNBits, and the weights that they stand for."""
    random, count = np.random.default_rng(bits), -(-depth // block)
    codes = random.integers(1 << bits, size=(columns, count, block))
    codes[0], scales = (1 << bits) - 1, normal(random, columns, count) / (1 << bits)
    points = random.integers(1 << bits, size=scales.shape) if zeros else np.array(1 << bits - 1)
    real = ((codes - points[..., None]) * scales[..., None]).reshape(columns, -1)[:, :depth]
    given = {
        None: [],
        "packed": [packed(np.atleast_1d(points), bits)],
        "float": [np.float32(points)],
    }
    return [packed(codes, bits), scales, *given[zeros]], real


def product(rows, columns, depth, bits=4, block=32, zeros=None, level=0):
    b, (operands, real) = Builder(), quantized(columns, depth, bits, block, zeros)
    options = {"K": depth, "N": columns, "bits": bits, "block_size": block, **MICROSOFT}
    y = b.MatMulNBits(b.input("x", (*rows, depth)), *operands, accuracy_level=level, **options)
    return b.model(b.Relu(y)), real


def rounded_by_blocks(x, block):
    padded = np.pad(x, ((0, 0), (0, -x.shape[1] % block))).reshape(len(x), -1, block)
    steps = np.abs(padded).max(-1, keepdims=True) * np.float32(1 / 127)
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(np.rint(padded / steps) * steps).reshape(len(x), -1)[:, : x.shape[1]]


@pytest.mark.parametrize(
    ("bits", "block", "zeros", "depth"),
    [
        (4, 32, None, 96),
        (4, 16, "float", 40),
        (4, 128, "packed", 300),
        (2, 32, "packed", 70),
        (8, 64, "packed", 64),
    ],
)
def test_products_match_onnx_runtime(bits, block, zeros, depth):
    model, _ = product(("n", 3), 37, depth, bits, block, zeros)
    feeds = ({"x": normal(np.random.default_rng(n), n, 3, depth)} for n in (1, 23))
    compiled = assert_matches_reference(model, *feeds, backends=["native"])
    assert launches(compiled) == [["matmul_blocks", "relu"]]


@pytest.mark.parametrize(
    ("bits", "block", "zeros", "depth"),
    [
        (4, 32, None, 96),
        (4, 16, "packed", 16),
        (2, 128, "packed", 150),
        (8, 32, None, 70),
        (8, 32, "packed", 64),
    ],
)
def test_integer_products_are_exact_on_rounded_activations(
    integer_level, bits, block, zeros, depth
):
    model, real = product(("n",), 37, depth, bits, block, zeros, level=4)
    compiled = kilnc.compile(model, target=integer_level, backends=["native"])
    is_rounded = ["integer_matmul_blocks", "relu"] in launches(compiled)
    assert is_rounded or integer_level == "portable"
    for rows in 1, 3, 41:
        x = normal(np.random.default_rng(rows), rows, depth)
        x[0], x[-1, :32] = -9, 0 if rows > 1 else -9  # The largest sums, and a block with no scale.
        x[1:, -1] *= 1000
        expected = (rounded_by_blocks(x, min(block, 32)) if is_rounded else x) @ real.T
        assert_close(*run(compiled, {"x": x}), np.maximum(expected, 0))


@pytest.mark.parametrize("rows", [(1,), (2, 1), (40,)])
@pytest.mark.parametrize("columns", [1, 16])
@pytest.mark.parametrize("level", [0, 4])
def test_static_products(rows, columns, level):
    model, real = product(rows, columns, 64, level=level)
    x = normal(np.random.default_rng(0), *rows, 64)
    assert_close(
        *run(kilnc.compile(model), {"x": x}), np.maximum(x @ real.T, 0), 2e-2 if level else 2e-5, 1
    )


def test_nan_reaches_only_its_own_row():
    model, _ = product((2,), 16, 64, level=4)
    x = np.ones((2, 64), np.float32)
    x[1, 40] = np.nan
    (y,) = kilnc.compile(model).run({"x": x}).values()
    assert np.isnan(y).tolist() == [[False] * 16, [True] * 16]


@pytest.mark.parametrize(
    ("target", "bits", "instruction"),
    [
        ("x86-64-v3", 4, "vpmaddubsw"),
        ("x86-64-v4-vnni", 4, "vpdpbusd"),
        ("x86-64-v4", 8, "vpmaddwd"),
        ("aarch64-dot", 8, "sdot"),
    ],
)
def test_codes_are_decoded_in_registers_for_a_dot_instruction(target, bits, instruction):
    model, _ = product((1,), 64, 128, bits, level=4)
    *_, kernel = Job.of(model, target=target).run().program.kernels.values()
    assert instruction in kernel.show("asm") and "word(" not in kernel.show("unrolled")


def test_a_group_index_and_a_bias():
    b, (operands, _) = Builder(), quantized(20, 64, 4, 32, "float")
    groups = np.random.default_rng(0).permutation(np.arange(64, dtype=np.int32) // 32)
    bias, options = np.arange(20, dtype=np.float32), {"K": 64, "N": 20, "block_size": 32}
    y = b.MatMulNBits(b.input("x", (3, 64)), *operands, groups, bias, **options, **MICROSOFT)
    assert_matches_reference(
        b.model(y), {"x": normal(np.random.default_rng(0), 3, 64)}, backends=["native"]
    )


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_blocked_dequantize_linear_stays_narrow(dtype, has_zeros):
    b, random = Builder(21), np.random.default_rng(0)
    low = ml_dtypes.iinfo(dtype).min
    codes, zeros = (random.integers(low, low + 16, (n, 64)).astype(dtype) for n in (250, 8))
    weights = b.DequantizeLinear(
        codes, normal(random, 8, 64), *[zeros] * has_zeros, axis=0, block_size=32
    )
    model = b.model(b.MatMul(b.input("x", ("n", 250)), weights))
    compiled = assert_matches_reference(model, {"x": normal(random, 5, 250)}, backends=["native"])
    assert len(compiled.artifact.sections[-1]) < codes.size * ml_dtypes.iinfo(dtype).bits / 8 * 1.4


@pytest.mark.parametrize("axes", [(0, 1), (1, 0)])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_tables_of_4_bit_types(dtype, axes):
    b, random = Builder(21), np.random.default_rng(0)
    scales = np.moveaxis(normal(random, 40, 3), 1, axes[1])
    codes, zeros = (
        random.integers(0, 8, shape).astype(dtype) for shape in ((40, 40), scales.shape)
    )
    options = {"gather_axis": axes[0], "quantize_axis": axes[1], "block_size": 16, **MICROSOFT}
    rows = b.GatherBlockQuantized(codes, b.input("i", ("n", 2), np.int64), scales, zeros, **options)
    assert_matches_reference(
        b.model(rows), {"i": np.array([[3, -1], [0, 39]])}, backends=["native"]
    )


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, "packed"), (2, None), (8, "packed")])
def test_a_tied_table_is_stored_once(bits, zeros):
    b, (operands, _) = Builder(), quantized(512, 96, bits, 32, zeros)
    codes, *rest = map(b.Identity, operands)
    options = {"bits": bits, "block_size": 32, **MICROSOFT}
    ids = b.input("i", ("n",), np.int64)
    rows = b.GatherBlockQuantized(b.Reshape(codes, [512, -1]), ids, *rest, **options)
    model = b.model(rows, b.MatMulNBits(rows, codes, *rest, K=96, N=512, **options))
    compiled = assert_matches_reference(model, {"i": np.array([511, 0, 17])}, backends=["native"])
    assert len(compiled.artifact.sections[-1]) <= 512 * 3 * (4 * bits + 4 + bool(zeros))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_tied_floats_stay_at_their_size(dtype):
    b, table = Builder(), normal(np.random.default_rng(0), 480, 72).astype(dtype)
    wide = b.Cast(table, to=1)
    y = b.MatMul(b.Gather(wide, b.input("i", ("n",), np.int64)), b.Transpose(wide))
    feeds = ({"i": np.arange(n) * 3} for n in (1, 50))
    compiled = assert_matches_reference(b.model(y), *feeds, backends=["native"])
    assert len(compiled.artifact.sections[-1]) == table.nbytes
