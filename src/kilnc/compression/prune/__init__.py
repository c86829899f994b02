"""Structured pruning of channels, attention heads and residual `blocks`. Start with `pruner`.

`propagation` follows channels through each operator and records `dependencies`. Those join channels
into `units`, and units into `groups`. `importance` ranks a group's units, `slicing` writes the
smaller model, and `refit` repairs its weights by least squares.
"""
