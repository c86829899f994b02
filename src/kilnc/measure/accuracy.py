"""How far one runtime's outputs are from another's, and how far they may be."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import starmap

import numpy as np

from kilnc.base.dtypes import Array

# A larger relative error is a wrong answer. In int8, one bit can flip a rounding and so change
# every later layer's: two correct runtimes differ by as much as quantization itself costs.
TOLERANCES = {"f32": 1e-4, "tf32": 1e-2, "bf16": 5e-2, "int8": 0.15}


def relative_error(outputs: Sequence[Array], references: Sequence[Array]) -> float:
    """The largest |ours - reference| / |reference|. NaN and infinity must match in place."""
    return largest_ratio(starmap(squared_norms, zip(outputs, references, strict=True)))


def largest_ratio(squares: Iterable[Iterable[float]]) -> float:
    """The relative error, from each output's `squared_norms` or their sums over several calls."""
    return math.sqrt(max((difference / (size or 1) for difference, size in squares), default=0))


def squared_norms(output: Array, reference: Array) -> tuple[float, float]:
    """Of the difference and of the reference."""
    ours, theirs = (np.asarray(array, np.float64) for array in (output, reference))
    finite = np.isfinite(theirs)
    if ours.shape != theirs.shape or not np.isfinite(ours[finite]).all():
        return math.inf, 0
    if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        return math.inf, 0
    # Not `linalg.norm`: the threads that BLAS starts would spin on through the benchmark.
    ours, theirs = ours[finite], theirs[finite]
    return float(np.square(ours - theirs).sum()), float(np.square(theirs).sum())
