"""`SourceModel`: an ONNX model as it was read, with lazy access to its weights."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path, PurePosixPath

import numpy as np
import onnx
from onnx import numpy_helper

from kilnc.base import dtypes
from kilnc.base.dtypes import Array, DType
from kilnc.base.errors import ModelError, UnsupportedError
from kilnc.compiler.graph import Constant
from kilnc.compiler.onnx.limits import check_tensor
from kilnc.compiler.onnx.protos import all_tensors, live_nodes
from kilnc.ir.layout.elements import CODES

LFS_POINTER = b"version https://git-lfs"
LFS_ADVICE = "a Git LFS pointer, not the file it stands for. Run `git lfs pull`"


@dataclass(frozen=True)
class SourceModel:
    """An ONNX model with its external weights, and the structure of its graph.

    The importer, the partitioner and the compression tools all read ONNX through this class.
    """

    proto: onnx.ModelProto
    label: str  # For messages.
    path: Path | None = None  # External weights lie beside it.
    # The `file_stamp` of `path`, if `proto` is just what it held. An altered copy has none.
    stamp: tuple[int, int] | None = field(default=None, init=False, compare=False)

    @staticmethod
    def of_file(proto: onnx.ModelProto, label: str, path: Path) -> SourceModel:
        object.__setattr__(source := SourceModel(proto, label, path), "stamp", file_stamp(path))
        return source

    @property
    def outputs(self) -> list[str]:
        return [info.name for info in self.proto.graph.output]

    @cached_property
    def nodes(self) -> dict[str, onnx.NodeProto]:
        """The live nodes in topological order. The key is a unique name or first output."""
        live = live_nodes(self.proto.graph)
        outputs = [next(filter(None, node.output)) for node in live]
        names = [(node.name, output) for node, output in zip(live, outputs, strict=True)]
        counts = Counter(name for pair in names for name in set(pair))
        return {
            name if name and counts[name] == 1 else output: node
            for node, (name, output) in zip(live, names, strict=True)
        }

    @cached_property
    def producers(self) -> dict[str, str]:
        """The name of the node that produces each value."""
        return {value: name for name, node in self.nodes.items() for value in node.output if value}

    @cached_property
    def consumers(self) -> dict[str, list[str]]:
        """The names of the nodes that have each value as an input."""
        found: dict[str, list[str]] = defaultdict(list)
        for name, node in self.nodes.items():
            for value in dict.fromkeys(node.input):
                found[value].append(name)
        return found

    @property
    def files(self) -> list[Path]:
        """The model's file, and its files of external weights."""
        if self.path is None:
            return []
        return [self.path, *(self.path.parent / file for file in external_files(self.proto))]

    def constant(self, tensor: onnx.TensorProto) -> Constant:
        """A lazily read constant. A missing or truncated external file is reported at once."""
        dtype, shape = element_type(tensor.data_type), tuple(tensor.dims)
        if min(shape, default=0) < 0:
            raise ModelError(f"The tensor {tensor.name!r} has a negative dimension: {shape}.")
        check_tensor(f"The tensor {tensor.name!r}", shape, dtype)
        if tensor.data_location != onnx.TensorProto.EXTERNAL or 0 in shape:
            return Constant(lambda: _inline_array(tensor, dtype, shape), shape, dtype)
        path, offset = self._locate(tensor, _stored_bytes(tensor))
        if dtype.is_code and CODES[dtype].bits < 8:  # The file has them packed.
            return Constant(lambda: _inline_array(self.inline(tensor), dtype, shape), shape, dtype)
        return Constant(
            lambda: np.memmap(path, dtype.numpy, "r", offset, math.prod(shape)).reshape(shape),
            shape,
            dtype,
        )

    def inline(self, tensor: onnx.TensorProto) -> onnx.TensorProto:
        """`tensor` with its external data embedded. Works for unsupported element types too."""
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return tensor
        given = next((x.value for x in tensor.external_data if x.key == "length"), "")
        length = int(given) if given.isdecimal() else _stored_bytes(tensor)
        path, offset = self._locate(tensor, length)
        with path.open("rb") as file:
            file.seek(offset)
            contents = file.read(length)
        return onnx.TensorProto(
            name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=contents
        )

    def _locate(self, tensor: onnx.TensorProto, length: int) -> tuple[Path, int]:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = fields.get("location", ""), fields.get("offset", "0")
        where = f"{self.label} keeps its weights in {location!r}"
        if self.path is None:
            raise ModelError(f"{where}, which cannot be found from memory. Pass the model's path.")
        relative = _relative(location)
        path = self.path.parent / (relative or "")
        if not relative or not any(map(path.resolve().is_relative_to, _homes(self.path))):
            raise ModelError(f"{where}, which is outside the model's folder. Move it there.")
        if not path.is_file():
            raise ModelError(f"{where}, and that file is missing. Put it beside the model.")
        try:
            with path.open("rb") as file:
                start = file.read(len(LFS_POINTER))
        except OSError as error:
            raise ModelError(f"{where}, which cannot be read: {error.strerror}.") from None
        if start == LFS_POINTER:
            raise ModelError(f"{where}, which is {LFS_ADVICE}.")
        if not offset.isdecimal() or int(offset) + length > path.stat().st_size:
            raise ModelError(f"{where}, which is truncated: it ends before {tensor.name!r} does.")
        return path, int(offset)


def _homes(model: Path) -> list[Path]:
    """The folders that a link to external weights may lead into."""
    homes = [model.parent.resolve(), model.resolve().parent]
    # The hub's cache links `models--NAME/snapshots/REVISION/FILE` to `models--NAME/blobs/`,
    # and files in Xet storage on from there to the `blobs/` that all repositories share.
    for folder in homes[0].parents:
        if folder.name == "snapshots" and "--" in (repository := folder.parent).name:
            homes += [repository / "blobs", repository.parent / "blobs"]
    return homes


def file_stamp(path: Path) -> tuple[int, int] | None:
    """The file's size and time of modification, if it exists."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _stored_bytes(tensor: onnx.TensorProto) -> int:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    widths = {code.name: element.bits for code, element in CODES.items()}
    return (math.prod(tensor.dims) * widths.get(dtype.name, 8 * dtype.itemsize) + 7) // 8


def _relative(location: str) -> PurePosixPath | None:
    path = PurePosixPath(location.replace("\\", "/"))
    escapes = Path(path).anchor or ".." in path.parts
    return None if escapes or "\0" in location or not path.parts else path


def external_files(proto: onnx.ModelProto) -> list[PurePosixPath]:
    entries = (entry for tensor in all_tensors(proto) for entry in tensor.external_data)
    locations = (_relative(entry.value) for entry in entries if entry.key == "location")
    return [location for location in dict.fromkeys(locations) if location]


def _inline_array(tensor: onnx.TensorProto, dtype: DType, shape: tuple[int, ...]) -> Array:
    try:
        return np.empty(shape, dtype.numpy) if 0 in shape else numpy_helper.to_array(tensor)
    except ValueError:
        raise ModelError(f"The data of {tensor.name!r} does not fit its shape {shape}.") from None


@cache
def element_type(code: int) -> DType:
    names = {number: name for name, number in onnx.TensorProto.DataType.items()}
    if code and code in names:
        name = onnx.helper.tensor_dtype_to_np_dtype(code).name
        if found := [dtype for dtype in dtypes.COMPUTABLE + dtypes.NARROW if dtype.name == name]:
            return found[0]
    raise UnsupportedError(f"kilnc does not support the element type {names.get(code, code)}.")
