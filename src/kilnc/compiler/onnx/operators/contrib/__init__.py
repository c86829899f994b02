"""ONNX Runtime's own operators, which its optimizer and quantizer write into models.

No standard defines them, so each follows ONNX Runtime's CPU kernel, or its schema if it has none.
They are spelled as an exporter would spell them, so that the same rewrites and fusion apply.
"""

from kilnc.compiler.onnx.operators.contrib import (  # noqa: F401
    attention,
    blockwise,
    contractions,
    decoding,
    elementwise,
    normalization,
    quantized,
)
