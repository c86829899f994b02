"""Mixing samples for training."""

import numpy as np
import pytest

from kilnc.compression.distill.batches import _mix


@pytest.mark.parametrize("seed", range(5))
def test_one_run_of_tokens_is_swapped_in_all_inputs_alike(seed):
    first, second = ({name: np.full((2, 40), n) for name in ("ids", "types")} for n in (0, 1))
    first["rate"], second["rate"] = np.array([8]), np.array([16])
    mixed = _mix(first, second, 0.5, np.random.default_rng(seed))
    (swapped,) = np.nonzero(mixed["ids"][0])
    assert 0 < len(swapped) == swapped[-1] - swapped[0] + 1 <= 20
    assert np.array_equal(mixed["ids"], mixed["types"]) and mixed["rate"] == 8
