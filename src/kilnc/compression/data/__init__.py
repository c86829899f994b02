"""Calibration, scoring and training data. `reader` checks it, and `samples` streams it.

On disk it is a `dataset`: one of the `folders` or `tables`. `processors` turn its items into feeds
that fit the model's `signature`, and `labels` numbers their classes. `layerwise` carries the
samples through a model.
"""
