"""Files written by earlier releases still open. Add one for each format version; replace none."""

import sys
from pathlib import Path

import numpy as np
import pytest
from support import Builder, assert_close

import kilnc
from kilnc import target

STORED = Path(__file__).parent / "stored"
TABLE = np.linspace(-1, 1, 80, dtype=np.float32).reshape(10, 8)
WEIGHTS = np.cos(np.arange(96, dtype=np.float32)).reshape(8, 12)


def stored_model():
    """Uses weights, the pool, a checked index, and a size that a kernel defines."""
    b = Builder()
    ids = b.input("ids", ("n",), np.int64)
    return b.model(b.MatMul(b.Gather(TABLE, ids), WEIGHTS), b.NonZero(ids))


@pytest.mark.skipif(
    (sys.platform, target.host_architecture()) != ("linux", "x86_64"),
    reason="the files hold code for x86-64-v2 on Linux",
)
@pytest.mark.parametrize("name", ["format1.kiln"])
def test_a_stored_artifact_still_runs(name):
    model, ids = kilnc.load(STORED / name), np.arange(700) % 10
    product, positions = model.run({"ids": ids}).values()
    assert_close(product, TABLE[ids] @ WEIGHTS)
    assert_close(positions, np.array(np.nonzero(ids)))
    with pytest.raises(kilnc.InputError, match="index 10, from input 'ids'"):
        model.run({"ids": ids + 1})
