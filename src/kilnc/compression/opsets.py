"""Bringing an old model up to an operator set that has a scale for each channel."""

from __future__ import annotations

import onnx
from onnx import version_converter

from kilnc import frontend
from kilnc.errors import UnsupportedError
from kilnc.frontend.importer import opset_of

_LEAST = 13


def with_recent_opset(source: frontend.Source) -> onnx.ModelProto:
    proto = source.proto
    if opset_of(proto) >= _LEAST:
        return proto
    try:
        converted = version_converter.convert_version(proto, _LEAST)
    except (RuntimeError, ValueError, version_converter.ConvertError) as error:
        raise UnsupportedError(
            f"{source.label} uses operator set {opset_of(proto)}. Quantization needs {_LEAST}, "
            f"and converting failed: {' '.join(str(error).split()[:40])}"
        ) from None
    # The converter writes down the shapes that it inferred. Outputs should stay as declared.
    del converted.graph.output[:]
    converted.graph.output.extend(proto.graph.output)
    return converted
