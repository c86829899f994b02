"""Importing these modules fills the operator table."""

from kilnc.frontend.operators import indexing, layers, maths, reductions, shapes

__all__ = ["indexing", "layers", "maths", "reductions", "shapes"]
