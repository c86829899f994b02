"""Serializing ONNX models that may exceed Protocol Buffers' limit of 2 GB for a message."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import onnx

_MAX_WEIGHT_BYTES = 2**31 - 2**27  # Leaves room for the graph.


def assemble(parts: Sequence[bytes | memoryview]) -> onnx.ModelProto:
    """The inverse of `serialize_parts`: a model without its weights, and then each weight."""
    model = onnx.ModelProto.FromString(bytes(parts[0]))
    for part in parts[1:]:
        model.graph.initializer.add().ParseFromString(bytes(part))
    return model


def serialize_parts(model: onnx.ModelProto) -> list[bytes]:
    (bare := onnx.ModelProto()).CopyFrom(model)
    del bare.graph.initializer[:]
    return [part.SerializeToString() for part in (bare, *model.graph.initializer)]


@contextmanager
def readable(model: onnx.ModelProto) -> Iterator[bytes | str]:
    """The model's bytes or, if it is too large, the path of a copy with external weights."""
    if sum(tensor.ByteSize() for tensor in model.graph.initializer) < _MAX_WEIGHT_BYTES:
        yield model.SerializeToString()
        return
    with tempfile.TemporaryDirectory(prefix="kilnc-", ignore_cleanup_errors=True) as folder:
        onnx.save(model, path := str(Path(folder, "model.onnx")), save_as_external_data=True)
        yield path
