"""The typed operator graph, and the passes over it. `kilnc.pipeline` puts them in order."""

from kilnc.graph.folding import apply, known
from kilnc.graph.nodes import Constant, Graph, Input, Node, Operation, constant, topological

__all__ = [
    "Constant",
    "Graph",
    "Input",
    "Node",
    "Operation",
    "apply",
    "constant",
    "known",
    "topological",
]
