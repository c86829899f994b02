"""What `kilnc` exports of the compiler."""

from kilnc.api.compiling import compile
from kilnc.api.conformance import OnnxBackend as onnx_backend
from kilnc.partition import register_estimator

__all__ = ["compile", "onnx_backend", "register_estimator"]
