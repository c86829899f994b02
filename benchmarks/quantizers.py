"""The peers' own quantizers, each set up as its documentation advises for x86."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import nncf
import onnx
import openvino
from onnxruntime import quantization
from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference
from onnxruntime.transformers import optimizer

from tasks import Feeds


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, calibration: list[Feeds]) -> None:
        self.remaining = iter(calibration)

    def get_next(self) -> Feeds | None:
        return next(self.remaining, None)


def _is_transformer(source: Path) -> bool:
    nodes = onnx.load(source, load_external_data=False).graph.node
    return any(node.op_type == "Softmax" for node in nodes)


def _with_scales_per_channel(source: Path) -> onnx.ModelProto:
    """Per-channel scales need opset 13. Without ranks, the converter would split up softmax."""
    model = onnx.load(source)
    if model.opset_import[0].version >= 13:
        return model
    return onnx.version_converter.convert_version(
        SymbolicShapeInference.infer_shapes(model, auto_merge=True), 13
    )


def onnxruntime_static(source: Path, calibration: list[Feeds], result: Path) -> None:
    quantization.quantize_static(
        _with_scales_per_channel(source),
        result,
        _Reader(calibration[:32]),  # The calibrator keeps every tensor's extremes for every sample.
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )


def onnxruntime_dynamic(source: Path, calibration: list[Feeds], result: Path) -> None:
    """Runs ONNX Runtime's transformer optimizer first, which fuses the attention it recognizes."""
    model = optimizer.optimize_model(str(source), opt_level=0).model
    del model.graph.value_info[:]
    if all(opset.domain != "com.microsoft" for opset in model.opset_import):
        model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(model, result, per_channel=True, extra_options=options)


def openvino_nncf(source: Path, calibration: list[Feeds], result: Path) -> None:
    model = openvino.Core().read_model(source)
    model.reshape({name: list(array.shape) for name, array in calibration[0].items()})
    kind = nncf.ModelType.TRANSFORMER if _is_transformer(source) else None
    dataset = nncf.Dataset(calibration)
    quantized = nncf.quantize(model, dataset, model_type=kind, subset_size=len(calibration))
    openvino.save_model(quantized, result, compress_to_fp16=False)


def peer_files(source: Path, calibration: list[Feeds]) -> dict[str, tuple[str, Path]]:
    """Each peer's runtime and quantized file, by title. Files are cached beside the source."""
    recipes: list[tuple[str, str, str, Callable[[Path, list[Feeds], Path], None]]] = [
        ("OpenVINO, NNCF", "openvino", "nncf.xml", openvino_nncf),
        ("ONNX Runtime, static", "onnxruntime", "static.onnx", onnxruntime_static),
    ]
    if _is_transformer(source):
        recipes.append(
            ("ONNX Runtime, dynamic", "onnxruntime", "dynamic.onnx", onnxruntime_dynamic)
        )
    files = {}
    for title, runtime, ending, make in recipes:
        files[title] = runtime, (path := source.with_name(f"{source.stem}-{ending}"))
        if not path.exists():
            make(source, calibration, path)
    return files
