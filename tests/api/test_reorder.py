"""`kilnc.Reorder`. A few worked examples, then random problems against a NumPy reference."""

import ml_dtypes
import numpy as np
import pytest

from kilnc import Reorder
from kilnc.api.reorder import kernels
from kilnc.base import target
from kilnc.ir.layout import Tag, resolve_tag
from kilnc.runtime.native import memory
from kilnc.tools.benchdnn import reference
from kilnc.tools.benchdnn.attributes import Attribute
from kilnc.tools.benchdnn.problems import Problem
from kilnc.tools.benchdnn.reference import TYPES, Inputs, Memory
from tests.support.models import fenced, pick

LEVELS = [level.name for level in target.LEVELS if not level.missing_features()]


@pytest.mark.parametrize(
    ("text", "rank", "meaning"),
    [
        *[("nchw", 4, "abcd"), ("nhwc", 4, "acdb"), ("hwio", 4, "cdba"), ("nChw16c", 4, "aBcd16b")],
        *[
            ("OIhw4i16o4i", 4, "ABcd4b16a4b"),
            ("hwigo", 5, "decab"),
            ("x", 1, "a"),
            ("ntc", 3, "bac"),
        ],
        *[("ldgoi", 5, "abdec"), ("ldio", 4, "abcd"), ("ldgo", 4, "abcd"), ("cn", 2, "ba")],
        *[("abx", 4, "abcd"), ("axb", 4, "acdb"), ("xba", 4, "cdba"), ("aBx16b", 4, "aBcd16b")],
        *[("xcab", 4, "dcab"), ("aBx16b", 1, "a"), ("aBxC16b4c", 5, "aBdeC16b4c")],
    ],
)
def test_aliases_and_meta_tags(text, rank, meaning):
    assert str(resolve_tag(text, rank)) == meaning


def test_padding_is_zero_even_with_a_zero_point():
    reorder = Reorder((1, 3, 2), "abc", "aBc4b", "s8", "u8")
    out = np.full(reorder.dst_bytes, 0xFF, np.uint8)
    assert reorder(np.int8([1, 2, 3, 4, 5, -120]), out, dst_zero_point=10) is out
    assert out.tolist() == [11, 13, 15, 0, 12, 14, 0, 0]


def test_the_order_of_the_arithmetic():
    reorder = Reorder((2,), "a", "a", "u8", "s32", src_scale_mask=1, dst_scale_mask=0, sum=0.5)
    out = np.int32([10, -6])
    reorder(np.uint8([7, 3]), out, src_scales=[2, 4], dst_scales=4, src_zero_point=2)
    assert out.tolist() == [4, 0]  # 15 / 4 and 1 / 4.


def test_integers_saturate_and_round_ties_to_even():
    values = np.float32([0.5, 1.5, 2.5, -0.5, -1.5, 1e10, -1e10, np.nan])
    as_s32, as_s4 = (Reorder((8,), ddt=ddt)(values) for ddt in ("s32", "s4"))
    assert as_s32.view(np.int32).tolist() == [0, 2, 2, 0, -2, 2147483520, -(2**31), -(2**31)]
    assert as_s4.tolist() == [0x20, 0x02, 0x7E, 0x88]


def test_compensation_follows_the_stored_weights():
    reorder = Reorder(
        (3, 2), "ab", "Ab2a", "s8", "s8", oflag="ZP_COMP:1+s8s8_comp:1", scale_adjust=0.5
    )
    out = reorder(np.int8([2, 4, -6, 1, 3, 127]))
    assert out[:8].view(np.int8).tolist() == [1, -3, 2, 0, 2, 0, 64, 0]
    assert out[8:].view(np.int32).tolist() == [-384, 384, -8448, 0, -3, 3, -66, 0]


def test_equal_types_keep_every_bit():
    bits = np.uint32([0x7FA00001, 0x80000000, 1, 0xFFFFFFFF])
    assert (
        Reorder((2, 2), dtag="ba")(bits.view(np.float32)).tobytes() == bits[[0, 2, 1, 3]].tobytes()
    )


@pytest.mark.parametrize("name", ["f16", "bf16", "f8_e5m2", "f8_e4m3", "f4_e2m1"])
def test_narrow_floats_convert_as_ml_dtypes_does(name, level):
    """Every value, each point halfway between two, and the neighbours of those."""
    dtype = np.dtype(TYPES[name])
    codes = np.arange(1 << ml_dtypes.finfo(dtype).bits).astype(f"u{dtype.itemsize}").view(dtype)
    side = Memory((len(codes),), name, Tag.plain(1))
    values = Reorder((None,), sdt=name, target=level)(side.to_buffer(codes), dims=side.dims)
    np.testing.assert_array_equal(values.view(np.float32), codes.astype(np.float32))

    finite = np.unique(np.nan_to_num(codes.astype(np.float32), posinf=0, neginf=0)).astype(float)
    beyond = finite[-1] + (finite[-1] - finite[-2]) / 2
    ties = np.float32([*(finite[1:] + finite[:-1]) / 2, beyond, -beyond, 3e38, np.inf, -np.inf])
    values = np.concatenate(
        [np.float32(finite), ties, *(np.nextafter(ties, x) for x in np.float32([-np.inf, np.inf]))]
    )
    values = np.append(values, np.float32([np.nan] * (name != "f4_e2m1")))
    side = Memory(values.shape, name, Tag.plain(1))
    actual = Reorder((None,), ddt=name, target=level)(values, dims=values.shape)
    with np.errstate(all="ignore"):
        assert side.errors(actual, side.to_buffer(reference.convert(values, name))) == 0


def random_tag(random, rank):
    sizes = [2, 3, 4, 4, 8, 16, 16]
    blocks = [
        (int(random.integers(rank)), pick(random, sizes))
        for _ in range(pick(random, [0, 0, 1, 2, 3]))
    ]
    return str(Tag(tuple(random.permutation(rank).tolist()), tuple(blocks)))


def random_dims(random):
    rank = int(random.integers(1, 6))
    sizes = [1, 2, 3, 4, 7, 9, 16, 17, 32, 50, 131][: 15 - 2 * rank]
    return tuple(pick(random, sizes) for _ in range(rank))


def random_strides(random, dims):
    strides, reach = [0] * len(dims), pick(random, [1, 1, 2, 5])
    for axis in random.permutation(len(dims)):
        strides[axis], reach = reach, reach * dims[axis] + pick(random, [0, 0, 3])
    return tuple(strides)


def some_dynamic(random, dims):
    chance = pick(random, [0, 0, 0.5, 1])
    return [None if random.random() < chance else size for size in dims]


@pytest.mark.parametrize("seed", range(30))
def test_a_round_trip_is_the_identity(seed):
    random = np.random.default_rng(seed)
    dims, name = random_dims(random), list(TYPES)[seed % 12]
    first, second = (random_tag(random, len(dims)) for _ in range(2))
    wider = pick(random, [name, "f64" if name in ("f64", "f32") else "f32"])
    values = reference.convert(random.normal(0, 40, dims).astype(np.float32), name)
    src = Memory(dims, name, Tag.parse(first)).to_buffer(values)
    options = {"target": pick(random, LEVELS)}
    there = Reorder(some_dynamic(random, dims), first, second, name, wider, **options)
    back = Reorder(some_dynamic(random, dims), second, first, wider, name, **options)
    assert back(fenced(there(fenced(src), dims=dims)), dims=dims).tobytes() == src.tobytes()


@pytest.mark.parametrize("seed", range(50))
def test_a_random_reorder_equals_the_reference(seed):
    random = np.random.default_rng([1, seed])
    dims, (sdt, ddt) = (
        random_dims(random),
        (pick(random, [*TYPES, "f32", "f32", "s8"]) for _ in "sd"),
    )
    rank, beta = len(dims), pick(random, [None, None, None, 1.0, -0.3])
    strides = tuple(random_strides(random, dims) if random.random() < 0.15 else () for _ in "sd")
    masks, given = {}, {}
    for name, applies in [
        *[("src_scales", True), ("dst_scales", True)],
        *[("src_zero_point", sdt[0] in "su"), ("dst_zero_point", ddt[0] in "su" and not beta)],
    ]:
        if applies and random.random() < 0.3:
            mask = masks[f"{name.removesuffix('s')}_mask"] = int(random.integers(1 << rank))
            shape = [size if mask >> axis & 1 else 1 for axis, size in enumerate(dims)]
            is_scale = name.endswith("s")
            given[name] = (
                random.uniform(0.1, 3, shape).astype(np.float32)
                if is_scale
                else random.integers(-5, 5, shape)
            )
    has_tables = ddt == "s8" and not strides[1]
    oflag = tuple(
        (name, int(random.integers(1 << rank)))
        for name in ("s8s8_comp", "zp_comp")
        if has_tables and random.random() < 0.7
    )
    tags = random_tag(random, rank), random_tag(random, rank)
    any_attribute = (Attribute("src", "common"),) * bool(given)
    problem = Problem(dims, "", sdt, ddt, *tags, strides, oflag, scales=any_attribute, sum=beta)

    source, destination = Memory.of(problem)
    values, old = (
        reference.convert(random.normal(0, 30, dims).astype(np.float32), x) for x in (sdt, ddt)
    )
    stored = reference.reordered(problem, Inputs(values, old, **given))
    expected = [destination.to_buffer(stored, 0x77 * bool(strides[1]))]
    if oflag:
        expected += [np.zeros(-destination.bytes % 4, np.uint8)]
        expected += reference.compensation_tables(problem, stored)
    expected = np.concatenate(expected)

    reorder = Reorder(
        *(some_dynamic(random, dims), *tags, sdt, ddt),
        **masks,
        sum=beta,
        oflag=problem.options()["oflag"],
        src_strides=strides[0] or None,
        dst_strides=strides[1] or None,
        target=pick(random, LEVELS),
    )
    out = fenced(np.full(len(expected), 0x77, np.uint8), seed % 2)
    out[: destination.bytes] = destination.to_buffer(old, 0x77)
    reorder(fenced(source.to_buffer(values, 0x77), seed % 2), out, dims=dims, **given)
    assert destination.errors(out, expected) == 0


def test_groups_share_a_scale_and_a_zero_point():
    reorder = Reorder(
        (4, 2), sdt="u4", src_scale_mask=3, src_scale_groups=(2, 1), src_zero_point_groups=(4, 1)
    )
    out = reorder(
        np.uint8([0x21, 0x43, 0x65, 0x87]), src_scales=[1, 10, 100, 1000], src_zero_point=[1, 2]
    )
    assert out.view(np.float32).tolist() == [0, 0, 2, 20, 400, 4000, 600, 6000]


@pytest.mark.parametrize("start", [0, 4, 16])
@pytest.mark.parametrize("dtag", ["ba", "Ab16a"])
def test_a_result_too_large_for_the_caches(start, dtag):
    """Whether or not it is aligned, which decides how it is stored."""
    src = np.arange(1801 * 1792, dtype=np.int32).reshape(1792, 1801)
    out = memory.aligned_bytes(src.nbytes + start)[start:]
    reorder = Reorder(src.shape, "ab", dtag, "s32", "s32")
    assert "nontemporal" in reorder.show("llvm")
    assert np.array_equal(
        reorder(src, out), Memory(src.shape, "s32", Tag.parse(dtag)).to_buffer(src)
    )


def test_one_kernel_serves_all_sizes_and_ranks():
    Reorder([None] * 3, "abx", "axb")(np.zeros(8, np.float32), dims=(2, 2, 2))
    before = kernels._copy_kernel.cache_info().misses
    for dims in [(2, 33, 5, 7), (1, 3, 2, 2, 9), (0, 4, 4)]:
        src = np.random.default_rng(0).random(dims, np.float32)
        out = Reorder([None] * len(dims), "abx", "axb")(src, dims=dims)
        assert out.tobytes() == np.moveaxis(src, 1, -1).tobytes()
    assert kernels._copy_kernel.cache_info().misses == before
