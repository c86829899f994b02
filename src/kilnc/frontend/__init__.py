"""ONNX to graph: reading the file, then one table entry for each operator and range of opsets."""

from kilnc.frontend.context import NeedsValues
from kilnc.frontend.importer import import_model, is_quantized
from kilnc.frontend.protos import optional_inputs, required_inputs
from kilnc.frontend.source import ModelSource, Source, read_source

__all__ = [
    "ModelSource",
    "NeedsValues",
    "Source",
    "import_model",
    "is_quantized",
    "optional_inputs",
    "read_source",
    "required_inputs",
]
