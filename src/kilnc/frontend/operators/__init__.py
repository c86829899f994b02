"""Importing these modules fills the operator table."""

from kilnc.frontend.operators import indexing, layers, maths, quantized, reductions, shapes

__all__ = ["indexing", "layers", "maths", "quantized", "reductions", "shapes"]
