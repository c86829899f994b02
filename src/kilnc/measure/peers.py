"""Peers: other runtimes, each set up to do its best on the same model, inputs and threads."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from kilnc.base import dtypes
from kilnc.base.dtypes import Array, DType
from kilnc.base.errors import KilnError, brief
from kilnc.base.real_onnxruntime import real_onnxruntime
from kilnc.runtime import Model, NativeModel
from kilnc.runtime.backends import Settings, find_backend
from kilnc.runtime.models.model import Feeds

Runner = Callable[[], list[Array]]
Server = Callable[[Feeds], list[Array]]  # Any number of threads may call it.


def _require(module: str) -> Any:
    try:
        return real_onnxruntime() if module == "onnxruntime" else importlib.import_module(module)
    except ImportError:
        raise KilnError(f"{module} is not installed. Run: pip install {module}") from None


def _onnxruntime(path: Path, samples: Sequence[Feeds], settings: Settings, callers: int) -> Server:
    """Always in f32: it has no bfloat16 kernels for x86."""
    onnxruntime = _require("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    # Each caller works on its own call, and all share the other threads.
    options.intra_op_num_threads = max(settings.threads - callers + 1, 1)
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return partial(session.run, None)


def _openvino(path: Path, samples: Sequence[Feeds], settings: Settings, callers: int) -> Server:
    """Each dimension on which the samples agree is static."""
    core = _require("openvino").Core()
    model = core.read_model(path)
    extents = {name: zip(*(x[name].shape for x in samples), strict=True) for name in samples[0]}
    model.reshape(
        {name: [x[0] if len(set(x)) == 1 else -1 for x in own] for name, own in extents.items()}
    )
    options = {
        "INFERENCE_NUM_THREADS": settings.threads,
        # Its default is bf16 on CPUs that have it.
        "INFERENCE_PRECISION_HINT": "bf16" if settings.precision == "bf16" else "f32",
        "PERFORMANCE_HINT": "LATENCY" if callers == 1 else "THROUGHPUT",
    } | ({"NUM_STREAMS": min(callers, settings.threads)} if callers > 1 else {})
    compiled, own = core.compile_model(model, "CPU", options), threading.local()
    if callers == 1:
        infer = compiled.create_infer_request().infer
        return lambda feeds: list(infer(feeds, share_inputs=True, share_outputs=True).to_tuple())

    def serve(feeds: Feeds) -> list[Array]:
        own.request = request = getattr(own, "request", None) or compiled.create_infer_request()
        request.start_async(feeds, share_inputs=True)  # So that it queues for a stream.
        request.wait()
        return [tensor.data for tensor in request.output_tensors]

    return serve


def _torch(path: Path, samples: Sequence[Feeds], settings: Settings, callers: int) -> Server:
    """PyTorch's eager kernels, node by node, on the GPU if that is where the model runs."""
    import onnx

    own = replace(settings, threads=max(settings.threads // callers, 1))
    run = find_backend("torch").load(onnx.load(path), own)
    return lambda feeds: list(run(feeds))


PEERS = {"onnxruntime": _onnxruntime, "openvino": _openvino, "torch": _torch}


def precision_of(model: Model) -> str:
    """The precision that `model` was in fact compiled in, which its peers may use too."""
    return next((native.variant.get("precision", "f32") for native in model.natives), "f32")


def is_quantized(model: Model) -> bool:
    """Whether `model` rounds any activation to integers."""
    kernels = (kernel for native in model.natives for kernel in native.variant["kernels"])
    return any({"quantize", "requantize"} & set(kernel["operators"]) for kernel in kernels)


def operand_type(model: NativeModel) -> DType:
    """The narrowest type of the operands of `model`'s contractions."""
    usual = dtypes.bfloat16 if precision_of(model) == "bf16" else dtypes.float32
    return dtypes.as_dtype(model.variant.get("operands", usual))


def check_peer(name: str) -> None:
    if name not in PEERS:
        raise KilnError(f"Unknown runtime {name!r}. Choose from: {', '.join(PEERS)}.")
    _require(name)


def start_peer(
    name: str,
    path: Path,
    feeds: Mapping[str, Array],
    threads: int,
    precision: str = "f32",
    target: str = "host",
) -> Runner:
    return partial(start_server(name, path, [feeds], Settings(threads, precision, target)), feeds)


def start_server(
    name: str, path: Path, samples: Sequence[Feeds], settings: Settings, callers: int = 1
) -> Server:
    """With several `callers`, the peer is set up for throughput."""
    check_peer(name)
    try:
        server = PEERS[name](path, samples, settings, callers)
        server(samples[0])
    except Exception as error:  # Each runtime has exception classes of its own.
        raise KilnError(f"{name} cannot run this model: {brief(error)}") from None
    return server
