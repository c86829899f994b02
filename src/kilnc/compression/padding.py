"""Taking the padding off batches of tokens. It costs most of the time, and teaches nothing."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from kilnc.compression.network import Network, compile_model
from kilnc.compression.samples import Arrays, Batch, Samples
from kilnc.errors import InputError
from kilnc.report.racing import relative_error

_TOLERANCE = 1e-3


def unpadded(samples: Samples, network: Network) -> Samples:
    """Only where the length is open, an input looks like a mask, and the answers stay the same."""
    shapes = {name: network.tensors[name].shape for name in samples.first.feeds}
    mask = next((x for x in shapes if _is_mask(network, x, samples)), None)
    if mask is None:
        return samples
    batch_size, length = shapes[mask]
    splits = not isinstance(batch_size, int) and all(
        x[:1] == (batch_size,) for x in shapes.values()
    )

    def trimmed(feeds: Arrays) -> Arrays:
        used = slice(int(feeds[mask].sum(1).max()))
        cuts = {
            k: tuple(used if x == length else slice(None) for x in own) for k, own in shapes.items()
        }
        return {name: array[cuts[name]] for name, array in feeds.items()}

    def pieces(batch: Batch) -> list[Arrays]:
        rows = range(len(batch.feeds[mask]) if splits else 0)
        return [{k: x[at : at + 1] for k, x in batch.feeds.items()} for at in rows] or [batch.feeds]

    def read() -> Iterator[Batch]:
        for batch in samples:
            yield from (Batch(trimmed(x), None, len(x[mask])) for x in pieces(batch))

    padded = next(x for batch in samples for x in pieces(batch) if not x[mask].all())
    model = compile_model(network.source, {}, network.threads)
    try:
        short, whole = (list(model.run(feeds).values()) for feeds in (trimmed(padded), padded))
    except InputError:
        return samples
    starts = [x[tuple(map(slice, own.shape))] for x, own in zip(whole, short, strict=True)]
    if not relative_error(short, starts) <= _TOLERANCE:
        return samples
    return Samples(read, sum(len(pieces(batch)) for batch in samples), {})


def _is_mask(network: Network, name: str, samples: Samples) -> bool:
    """In each row ones and then zeros, and somewhere a zero."""
    shape = network.tensors[name].shape
    if len(shape) != 2 or isinstance(shape[1], int):
        return False
    pads = False
    for values in (batch.feeds[name] for batch in samples):
        ones = np.arange(values.shape[1]) < np.maximum((values != 0).sum(1, keepdims=True), 1)
        if not np.array_equal(values, ones):
            return False
        pads |= not ones.all()
    return pads
