"""A tuning task: one kernel and the sizes to measure it at, picklable for worker processes."""

from __future__ import annotations

import dataclasses
import io
import json
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

from kilnc.base import dims, dtypes
from kilnc.base.target import Target
from kilnc.compiler.kernel import Kernel, make_kernel
from kilnc.compiler.records import kernel_key
from kilnc.compiler.schedule import Definition, Schedule


@dataclass(frozen=True, eq=False)
class TuningTask:
    definition: Definition
    target: Target
    sizes: tuple[Mapping[str, int], ...]  # Sets of values for the dynamic dimensions.
    weight_bytes: int = 0  # Of the whole model, which passes through the caches between two calls.

    @staticmethod
    def of(kernel: Kernel, sizes: Sequence[Mapping[str, int]], weight_bytes: int = 0) -> TuningTask:
        symbols = kernel.definition.sizes
        used = {tuple((x.name, given.get(x.name, x.typical)) for x in symbols) for given in sizes}
        distinct = tuple(map(dict, sorted(used)))
        return TuningTask(kernel.definition, kernel.target, distinct, weight_bytes)

    @cached_property
    def key(self) -> str:
        return kernel_key(self.definition)

    @cached_property
    def untuned(self) -> Kernel:
        return make_kernel(self.definition, self.target)

    def kernel(self, schedule: str) -> Kernel:
        chosen = Schedule.from_json(json.loads(schedule), self.definition.sizes)
        return make_kernel(self.definition, self.target, chosen)

    @cached_property
    def pickled(self) -> bytes:
        """Only ever sent to workers: no stored file holds a pickle."""
        _Pickler(file := io.BytesIO()).dump(self)
        return file.getvalue()


@lru_cache(maxsize=256)
def unpickle_task(pickled: bytes) -> TuningTask:
    task: TuningTask = pickle.loads(pickled)
    return task


class _Pickler(pickle.Pickler):
    """Rebuilds values through their constructors, which intern them in the worker."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, dtypes.DType) and value in dtypes.INTERNAL:
            return value.name  # As a global: users cannot name it.
        if isinstance(value, dtypes.DType):
            return dtypes.as_dtype, (value.name,)
        if isinstance(value, dims.Polynomial):
            return _polynomial, (list(value.terms.items()),)
        if isinstance(value, type) or not dataclasses.is_dataclass(value):
            return NotImplemented
        fields = [field for field in dataclasses.fields(value) if field.init]
        named = {field.name: getattr(value, field.name) for field in fields if field.kw_only}
        listed = tuple(getattr(value, field.name) for field in fields if not field.kw_only)
        kind: Any = type(value)
        return partial(kind, **named), listed


def _polynomial(terms: list[tuple[tuple[dims.Atom, ...], int]]) -> dims.Dim:
    return dims.from_terms(dict(terms))
