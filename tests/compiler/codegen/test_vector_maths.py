"""`pow` and Softplus in vector code are as good as with the C library."""

import numpy as np

import kilnc
from kilnc import te
from tests.support.models import Builder

SPECIAL = [0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -2.5, 1e-40, -1e-45, 3e38, np.inf, -np.inf, np.nan]


def powers(bases, exponents, level):
    """Ours, and those in float64 rounded to float32."""
    x, y = (np.float32(z).ravel() for z in np.broadcast_arrays(bases, exponents))
    left, right = (te.placeholder(x.shape, name=name) for name in "xy")
    result = te.compute(x.shape, lambda i: te.power(left[i], right[i]))
    kilnc.build([left, right, result], target=level)(x, y, ours := np.empty_like(x))
    with np.errstate(all="ignore"):
        return ours, np.power(x.astype(float), y.astype(float)).astype(np.float32)


def test_special_cases_are_those_of_c(level):
    ours, exact = powers(np.array(SPECIAL)[:, None], SPECIAL, level)
    np.testing.assert_array_equal(ours, exact)
    is_number = ~np.isnan(exact)
    np.testing.assert_array_equal(np.signbit(ours[is_number]), np.signbit(exact[is_number]))


def test_whole_results_are_exact(level):
    ours, exact = powers(np.arange(-40, 4100)[:, None], np.arange(25), level)
    fits = np.abs(exact) < 2**24
    np.testing.assert_array_equal(ours[fits], exact[fits])


def test_any_result_is_within_one_unit(level):
    random = np.random.default_rng(0)
    bases = np.concatenate([10 ** random.uniform(-44, 38, 9000), random.uniform(0.7, 1.4, 9000)])
    exponents = random.uniform(-155, 130, len(bases)) / np.log2(bases)
    np.testing.assert_array_max_ulp(*powers(bases, exponents, level), 1)


def test_softplus_keeps_its_digits_on_both_sides(level):
    x, b = np.float32([*np.linspace(-85, 85, 8001), *SPECIAL]), Builder()
    model = kilnc.compile(b.model(b.Softplus(b.input("x", x.shape))), target=level)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(
            *model.run({"x": x}).values(), np.logaddexp(0, x.astype(float)), 5e-7
        )
