"""The backend that runs PyTorch's eager kernels, on the GPU if the target is one."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import onnx

from kilnc.base.errors import DeviceError
from kilnc.runtime.backends.interface import Backend, Pattern, Runner, Settings

_OMP_PAUSE_SOFT = 1


class Torch(Backend):
    package = "torch"

    def patterns(self) -> Sequence[Pattern]:
        from kilnc.runtime.backends.torch.operators import TABLE, supports

        return [Pattern(name, supports) for name in TABLE]

    def load(self, model: onnx.ModelProto, settings: Settings) -> Runner:
        import torch

        from kilnc.runtime.backends.torch.interpreter import Interpreter, torch_threads

        device = "cuda" if settings.wants_gpu else "cpu"
        if settings.wants_gpu and not torch.cuda.is_available():
            raise DeviceError("PyTorch finds no GPU. Install its CUDA build, or target the CPU.")
        interpreter = Interpreter(model, device=device)
        autocast = settings.wants_gpu and settings.precision == "bf16"

        def run(feeds: Mapping[str, Any]) -> list[Any]:
            with (
                torch_threads(settings.threads),
                torch.inference_mode(),
                torch.autocast(device, torch.bfloat16, autocast),
                tf32_if(settings.precision == "tf32") if settings.wants_gpu else nullcontext(),
            ):
                inputs = {name: torch.tensor(x, device=device) for name, x in feeds.items()}
                outputs = interpreter(inputs)
                results = (x.float() if x.dtype is torch.bfloat16 else x for x in outputs)
                # A result may be a view of a weight, or of another result.
                return [result.cpu().numpy().copy() for result in results]

        return run

    def rest(self) -> None:
        """OpenMP's threads would spin for milliseconds."""
        if pause := _pause_openmp():
            pause(_OMP_PAUSE_SOFT)


@contextmanager
def tf32_if(is_wanted: bool) -> Iterator[None]:
    """By default cuDNN rounds float32 operands to TF32, and the error would seem to be kilnc's."""
    from torch import backends

    kinds = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    before = [kind.fp32_precision for kind in kinds]
    try:
        for kind in kinds:
            kind.fp32_precision = "tf32" if is_wanted else "ieee"
        yield
    finally:
        for kind, precision in zip(kinds, before, strict=True):
            kind.fp32_precision = precision


@cache
def _pause_openmp() -> Any:
    import torch

    return getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
