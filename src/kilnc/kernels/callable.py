"""A kernel loaded into this process, and called on NumPy arrays."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence

import numpy as np

from kilnc import dims, te
from kilnc.dtypes import Array
from kilnc.errors import InputError, UnsupportedError
from kilnc.kernels.compiler import Kernel, make_kernel, runtime_code
from kilnc.runtime import abi
from kilnc.runtime.arguments import address_of
from kilnc.runtime.linker import Library
from kilnc.runtime.pool import start_pool, thread_count
from kilnc.runtime.workspace import Workspace, words
from kilnc.schedule import Schedule, define
from kilnc.target import Target, find_target


class LoadedKernel:
    def __init__(self, kernel: Kernel) -> None:
        if missing := kernel.target.missing_features():
            raise UnsupportedError(f"This CPU lacks {', '.join(missing)} for {kernel.target.name}.")
        self.kernel = kernel
        self._pool = start_pool(runtime_code(kernel.target.architecture))
        self._library = Library([kernel.code], kernel.symbol)
        self._function = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(
            self._library.address
        )

    def __call__(self, *arrays: Array, sizes: Mapping[str, int] | None = None) -> None:
        """Each array is a contiguous buffer in its argument's layout.

        A size that is the whole of an axis of a row-major argument need not be given.
        """
        kernel, threads = self.kernel, self.kernel.target.threads
        known = self._check(arrays, sizes or {})
        scratch = np.empty(
            dims.evaluate(kernel.needs.scratch_bytes(threads), known) + abi.ALIGNMENT, np.uint8
        )
        workspace = Workspace(self._pool, threads)
        workspace.call[abi.Call.SCRATCH] = -(-address_of(scratch) // abi.ALIGNMENT) * abi.ALIGNMENT
        values = [*map(address_of, arrays), *(known[size.name] for size in kernel.definition.sizes)]
        arguments = words(len(values))
        arguments[:] = [*values]
        self._function(workspace.address, ctypes.addressof(arguments))
        if fault := workspace.take_fault():
            raise InputError(
                f"The index {fault[0]} is out of range for an axis of size {fault[1]}."
            )

    def _check(self, arrays: Sequence[Array], sizes: Mapping[str, int]) -> dict[str, int]:
        tensors, known = self.kernel.definition.arguments, dict(sizes)
        if len(arrays) != len(tensors):
            raise InputError(f"The kernel takes {len(tensors)} arrays, not {len(arrays)}.")
        for tensor, array in zip(tensors, arrays, strict=True):
            for extent, actual in zip(tensor.shape, array.shape, strict=False):
                if isinstance(symbol := dims.as_atom(extent), dims.Symbol):
                    known.setdefault(symbol.name, actual)
        if unknown := [
            size.name for size in self.kernel.definition.sizes if size.name not in known
        ]:
            raise InputError(f"No argument gives the size {unknown[0]}.")
        for tensor, layout, array in zip(tensors, self.kernel.layouts, arrays, strict=True):
            elements = dims.evaluate(layout.elements, known)
            fits = array.dtype == tensor.dtype.numpy and array.size == elements
            if not (
                fits and array.flags.c_contiguous and (array.flags.writeable or tensor.body is None)
            ):
                raise InputError(
                    f"Argument {tensor.name!r} must be {elements} contiguous "
                    f"elements of {tensor.dtype}."
                )
        return known


def build(
    tensors: Sequence[te.Tensor], schedule: Schedule | None = None, target: Target | None = None
) -> LoadedKernel:
    """The kernel whose arguments are `tensors`: it reads the placeholders and writes the others."""
    target = target or find_target(threads=thread_count(None))
    return LoadedKernel(make_kernel(define(tensors), target, schedule))
