"""Random operands for a kernel, and the check that two schedules give the same results."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

import numpy as np

from kilnc import te
from kilnc.base import dims, dtypes
from kilnc.base.dtypes import Array, DType
from kilnc.compiler.graph import constant
from kilnc.compiler.graph.bufferize.constants import ConstantEvaluator
from kilnc.compiler.schedule import Definition
from kilnc.ir.layout import Layout
from kilnc.runtime.native.memory import aligned_bytes

_PERIOD = 100_003  # Of the random values. A prime, so that no stride is a multiple of it.
_TOLERANCES = {2: 2e-2, 4: 1e-4, 8: 1e-10}  # By the bytes of the narrowest float that is computed.
_INTEGER_BOUND = 8

_evaluator = cache(ConstantEvaluator)


class Operands:
    def __init__(self, definition: Definition, sizes: Mapping[str, int], threads: int) -> None:
        self._definition, self.sizes, self._threads = definition, sizes, threads
        self._bodies = [stage.body for stage in definition.stages if stage.body is not None]
        lookups = [x for body in self._bodies for x in body.atoms if isinstance(x, te.Lookup)]
        # The tensors that hold indices, whose values must stay in range.
        self.indices = {load.source.name for lookup in lookups for load in lookup.value.loads}
        self._bound = min([_INTEGER_BOUND, *(dims.evaluate(x.extent, sizes) for x in lookups)])
        self._buffers: dict[tuple[str, Layout], Array] = {}
        for seed, tensor in enumerate(definition.arguments):
            buffer = self._allocate(tensor, layout := definition.layouts[tensor.name])
            self._buffers[tensor.name, layout] = buffer
            if tensor.body is None:
                buffer[...] = np.resize(self._random(tensor, seed), len(buffer))

    def _allocate(self, tensor: te.Tensor, layout: Layout) -> Array:
        size = dims.evaluate(layout.bytes(tensor.dtype), self.sizes)
        (memory := aligned_bytes(size))[...] = 0
        return memory.view(tensor.dtype.numpy)

    def _random(self, tensor: te.Tensor, seed: int) -> Array:
        random, dtype = np.random.default_rng(seed), tensor.dtype
        if tensor.name in self.indices or dtype is dtypes.bool_:
            values = random.integers(0, 2 if dtype is dtypes.bool_ else self._bound or 1, _PERIOD)
        elif dtype in (dtypes.int7, dtypes.summable_int7):  # Small enough for both.
            values = random.integers(-dtypes.INT7_BOUND // 2, dtypes.INT7_BOUND // 2, _PERIOD)
        elif dtype.is_float:  # Mostly positive, so that roots and logarithms are rarely NaN.
            values = random.uniform(-0.5, 1, _PERIOD)  # type: ignore[assignment]
        else:
            values = random.integers(0, 256 if dtype.bytes == 1 else _INTEGER_BOUND, _PERIOD)
        return values.astype(dtype.numpy)

    def buffer(self, tensor: te.Tensor, layout: Layout) -> Array:
        """A constant has the same values in whichever layout a schedule wants it."""
        if (known := self._buffers.get((tensor.name, layout))) is not None:
            return known
        given = self._definition.layouts[tensor.name]
        plain = self._buffers[tensor.name, given].reshape(list(map(dims.typical, given.extents)))
        node, evaluator = constant(plain), _evaluator(self._threads)
        packed = self._allocate(tensor, layout)
        evaluator.run(node, evaluator.plan(node, layout.tag), packed)
        return packed

    @property
    def outputs(self) -> list[Array]:
        written = (tensor for tensor in self._definition.arguments if tensor.body is not None)
        return [self._buffers[x.name, self._definition.layouts[x.name]] for x in written]

    def mismatch(self, expected: list[Array]) -> str:
        """How the outputs differ from `expected`, beyond what reassociating a sum explains."""
        floats = [x.dtype for body in self._bodies for x in te.walk(body) if x.dtype.is_float]
        narrowest = min(floats, key=lambda dtype: dtype.bytes, default=None)
        for ours, theirs in zip(self.outputs, expected, strict=True):
            if count := _count_wrong(ours, theirs, narrowest):
                return f"{count} of {ours.size} elements differ from the untuned kernel's."
        return ""


def _count_wrong(ours: Array, theirs: Array, narrowest: DType | None) -> int:
    differs = (ours != theirs).nonzero()
    if narrowest is None:
        return len(differs[0])
    with np.errstate(all="ignore"):
        new, old = ours[differs].astype(np.float64), theirs[differs].astype(np.float64)
        if not dtypes.as_dtype(ours.dtype).is_float:  # A float's last bit may flip a rounding.
            is_rare = len(new) <= max(ours.size / 1000, 1)
            return int((abs(new - old) > 1).sum()) if is_rare else len(new)
        sample = abs(theirs[:: max(len(theirs) // _PERIOD, 1) | 1].astype(np.float64))
        typical = sample[np.isfinite(sample)].sum() / max(np.count_nonzero(sample), 1)
        near = abs(new - old) <= _TOLERANCES[narrowest.bytes] * np.maximum(abs(old), typical)
        return int((~(near & np.isfinite(old)) & ~(np.isnan(new) & np.isnan(old))).sum())
