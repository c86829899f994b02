"""The graph IR and its passes. `pipeline.py` puts them in order.

Read `nodes.py`, then `operator_analysis.py`. Passes go from `folding.py` through `quantize/` and
`rewrites/` to `layouts.py`, operator fusion in `fusion/`, and buffer liveness in `bufferize/`.
"""

from kilnc.compiler.graph.folding import apply, known
from kilnc.compiler.graph.nodes import (
    Constant,
    Graph,
    Input,
    Node,
    Operation,
    constant,
)

__all__ = [
    "Constant",
    "Graph",
    "Input",
    "Node",
    "Operation",
    "apply",
    "constant",
    "known",
]
