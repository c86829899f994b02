"""Reading an ONNX model from a file, the Hugging Face hub or memory, and diagnosing bad files."""

from __future__ import annotations

import os
from typing import TypeAlias

import onnx
from google.protobuf.message import DecodeError

from kilnc.base.errors import ModelError
from kilnc.base.hub import HUB, download, is_remote, local_path
from kilnc.compiler.onnx.limits import check_structure
from kilnc.compiler.onnx.source import LFS_ADVICE, LFS_POINTER, SourceModel, external_files
from kilnc.compiler.onnx.sparse import densified
from kilnc.runtime.artifacts.container import LIBRARY, MODEL

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto | SourceModel

_OTHER_FORMATS = {
    LFS_POINTER: LFS_ADVICE,
    LIBRARY.magic: "an operator library, not an ONNX model. Open it with kilnc.load_library",
    MODEL.magic: "a compiled .kiln file, not an ONNX model. Open it with kilnc.load",
    b"PK\x03\x04": "a ZIP archive, such as a PyTorch checkpoint or an .npz. Export it to ONNX",
    b"\x1f\x8b": "compressed with gzip. Unpack it",
    b"GGUF": "a GGUF model, not an ONNX model",
    b"\x89HDF": "an HDF5 file, not an ONNX model",
    b"\x93NUMPY": "a NumPy array, not an ONNX model",
    b"<": "a web page or other markup, not an ONNX model. The download may have failed",
}


def read_source(source: ModelSource) -> SourceModel:
    if isinstance(source, SourceModel):
        return source
    return densified(_read(source))


def _read(source: ModelSource) -> SourceModel:
    if isinstance(source, onnx.ModelProto):
        return SourceModel(_checked(source, "The model"), "The model")
    if isinstance(source, bytes | bytearray | memoryview):
        return SourceModel(_parse(bytes(source), "The model"), "The model")
    if not isinstance(source, str | os.PathLike):
        raise ModelError(
            f"Expected a path, an {HUB} address, bytes or a ModelProto, "
            f"not {type(source).__name__}."
        )
    label = os.fspath(source)
    path = local_path(label)
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for some errors)
        raise ModelError(f"{label} is a folder. Name the .onnx file in it.")
    try:
        proto = _parse(path.read_bytes(), label)
    except FileNotFoundError:
        raise ModelError(f"{label} does not exist.") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot read {label}: {getattr(error, 'strerror', error)}.") from None
    for location in external_files(proto) if is_remote(label) else ():
        download(label, location)
    return SourceModel.of_file(proto, label, path)


def _parse(content: bytes, label: str) -> onnx.ModelProto:
    if not content:
        raise ModelError(f"{label} is empty.")
    start = content[:64].removeprefix(b"\xef\xbb\xbf")
    for magic, description in _OTHER_FORMATS.items():
        if start.lstrip(b" \r\n").startswith(magic):
            raise ModelError(f"{label} is {description}.")
    if start[8:10] == b'{"':
        raise ModelError(f"{label} holds safetensors weights. Export the model to ONNX.")
    starts_like_onnx = content[0] == 0x08  # The tag of the first field, the IR version.
    try:
        proto = onnx.ModelProto.FromString(content)
    except DecodeError:
        if starts_like_onnx:
            raise ModelError(f"{label} is truncated or damaged. Copy it again.") from None
        proto = onnx.ModelProto()
    if not starts_like_onnx and not proto.HasField("graph"):
        raise ModelError(f"{label} is not an ONNX model.")
    return _checked(proto, label)


def _checked(proto: onnx.ModelProto, label: str) -> onnx.ModelProto:
    for present, part in ((proto.graph.output, "outputs"), (proto.opset_import, "opset")):
        if not present:
            raise ModelError(f"{label} has no {part}, so it is truncated or not an ONNX model.")
    check_structure(proto, label)
    if not proto.functions:
        return proto
    from onnx import inliner

    try:
        return inliner.inline_local_functions(proto)
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise ModelError(f"{label} has functions that cannot be inlined: {error}") from None
