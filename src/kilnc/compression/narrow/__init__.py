"""Weight-only compression: 4 or 8 bits by blocks, or float16. Activations stay in float.

`methods` turns strategies into a plan, `rounding` finds the codes, and `writer` edits the graph.
"""
