"""`Influence`: which errors in a tensor of tokens matter to the model's outputs.

To first order, an error `e` in a token's features moves an output by `g @ e`, where `g` is the
gradient. A classifier's gradients are large for few tokens, and lie in few directions. As in
K-FAC, their second moment is taken to be a weight for each token times one matrix for all.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from kilnc.base.dtypes import Array


@dataclass(frozen=True)
class Influence:
    directions: Array  # An error counts as `|e @ directions|^2`.
    tokens: Sequence[Array]  # For each batch, the weight of each row.
