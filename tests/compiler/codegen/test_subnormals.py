"""Products treat subnormal numbers as zero, and nothing else in the process does."""

import numpy as np
import pytest

import kilnc
from tests.support.models import Builder
from tests.support.processes import python
from tests.support.systems import IS_X86

pytestmark = pytest.mark.skipif(not IS_X86, reason="only x86 flushes")
TINY = np.float32(1e-40)


def product(weight, rows="n"):
    b = Builder()
    return b.model(b.MatMul(b.input("x", (rows, 64)), np.full((64, 64), weight, np.float32)))


@pytest.mark.parametrize("rows", [1, 500])
@pytest.mark.parametrize(("weight", "activation"), [(TINY, 1e30), (1e30, TINY), (1e-20, 1e-22)])
def test_weights_activations_and_results(weight, activation, rows):
    model = kilnc.compile(product(weight, rows))
    (y,) = model.run({"x": np.full((rows, 64), activation, np.float32)}).values()
    assert not y.any()
    assert TINY * np.float32(2) > TINY > 0


def test_workers_that_a_product_starts_do_not_flush():
    program = """
import numpy as np, kilnc
from tests.compiler.codegen.test_subnormals import TINY, Builder, product
kilnc.compile(product(1.0), threads=1).save(path := tempfile.mkdtemp() + "/product.kiln")
kilnc.load(path, 4).run({"x": np.ones((5000, 64), "f")})
b = Builder()
doubled = kilnc.compile(b.model(b.Mul(b.input("x", ("n",)), 2.0)))
print(all((y == 2 * TINY).all() for y in doubled.run({"x": np.full(10**7, TINY)}).values()))
"""
    assert python("import tempfile" + program).strip() == "True"
