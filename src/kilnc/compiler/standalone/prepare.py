"""From a user's tensors to a scheduled kernel, and the manifest entry that says how to call it."""

from __future__ import annotations

import itertools
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass

from kilnc import te
from kilnc.base import dims, dtypes
from kilnc.base.dims import Atom, Dim, Requirement
from kilnc.base.dtypes import TypeLike
from kilnc.base.errors import ExpressionError, UnsupportedError
from kilnc.base.target import Target, find_target
from kilnc.compiler.kernel import Kernel, make_kernel
from kilnc.compiler.records import UNTUNED, Winners
from kilnc.compiler.schedule import Schedule, ScheduleLike, define, lower
from kilnc.compiler.schedule.aliasing import may_overwrite
from kilnc.compiler.standalone.bounds_checks import check_bounds
from kilnc.compiler.standalone.broadcasting import OwnSizes, adopt_loop_sizes, broadcast_inputs
from kilnc.compiler.standalone.write_requests import (
    OutputTypes,
    Requests,
    apply_request,
    checked_requests,
    for_each_output,
)
from kilnc.runtime.artifacts.manifest import ArgumentEntry, CallableEntry, RequirementEntry
from kilnc.runtime.native.thread_pool import thread_count


def kernel_target(name: str, threads: int | None) -> Target:
    return find_target(str(name).lower(), thread_count(threads), dots=dtypes.COMPUTABLE)


@dataclass(frozen=True)
class Prepared:
    """A scheduled standalone kernel. Calling `entry` generates its code."""

    kernel: Kernel
    arguments: list[ArgumentEntry]
    sizes: list[str]
    requirements: list[Requirement]
    pointers: list[int]  # The caller's position for each of the definition's arguments.
    own_sizes: list[OwnSizes]

    def entry(self) -> CallableEntry:
        kernel, needs = self.kernel, self.kernel.resources
        checks = [
            RequirementEntry(
                margins=list(map(dims.encode, needed.condition.margins)),
                message=needed.message,
                values=list(map(dims.encode, needed.values)),
            )
            for needed in self.requirements
        ]
        return CallableEntry(
            symbol=kernel.symbol,
            arguments=self.arguments,
            sizes=self.sizes,
            checks=checks,
            in_place=self._in_place(),
            pointers=self.pointers,
            passed_sizes=[size.name for size in kernel.definition.sizes],
            scratch=[dims.encode(needs.shared_bytes), dims.encode(needs.thread_bytes)],
            can_fault=needs.can_fault,
        )

    def _in_place(self) -> list[list[int]]:
        """The (output, input) positions that the caller may fill with the same array."""
        definition = self.kernel.definition
        nests = [variant.apply(definition) for variant in self.kernel.schedule.variants]
        passed = list(zip(self.pointers, definition.arguments, strict=True))
        outputs = [(at, tensor) for at, tensor in passed if tensor.body is not None]
        inputs = [(at, tensor) for at, tensor in passed if self.arguments[at]["request"] == "read"]
        pairs = []
        for (written, output), (read, source) in itertools.product(outputs, inputs):
            unbroadcast: dict[Atom, Dim] = {size: 2 for size in self.own_sizes[read] if size}
            if (source.rank, source.dtype.bytes) == (output.rank, output.dtype.bytes) and all(
                may_overwrite(nest, nest.stage(output.name), source, unbroadcast) for nest in nests
            ):
                pairs.append([written, read])
        return pairs


def prepare(
    tensors: Sequence[te.Tensor],
    schedule: ScheduleLike | None,
    target: Target,
    req: Requests = "write",
    otype: OutputTypes = None,
    auto_broadcast: bool = False,
    winners: Winners = UNTUNED,
) -> Prepared:
    _check_tensors(tensors)
    requests = checked_requests(tensors, req)
    otypes: dict[int, TypeLike | None] = for_each_output(tensors, otype, "otype")
    declared = adopt_loop_sizes(tensors) if auto_broadcast else tensors
    sizes = list(dict.fromkeys(size.name for size in define(declared).sizes))
    checked, requirements = check_bounds(declared)
    own_sizes: list[OwnSizes] = [[None] * tensor.rank for tensor in checked]
    if auto_broadcast:
        checked, own_sizes = broadcast_inputs(checked)

    passed: list[tuple[int, te.Tensor]] = []
    arguments = []
    read = {source for stage in te.stages_of(checked) for source in stage.inputs}
    for at, (tensor, request) in enumerate(zip(checked, requests, strict=True)):
        old = None
        if request != "read":
            tensor, old = apply_request(tensor, request, otypes[at], tensor in read)
        passed += [(at, x) for x in (old, tensor) if x is not None and request != "null"]
        arguments.append(_argument_entry(declared[at], tensor.dtype, request, own_sizes[at]))
    definition = define([tensor for _, tensor in passed])
    chosen = None if schedule is None else Schedule.given(schedule, definition.sizes)
    kernel = make_kernel(definition, target, chosen or winners.schedule(definition, target))
    if chosen:
        lower(definition, chosen, kernel.target.lanes)  # Refuse an illegal schedule right away.
    return Prepared(kernel, arguments, sizes, requirements, [at for at, _ in passed], own_sizes)


def _check_tensors(tensors: Sequence[te.Tensor]) -> None:
    if not isinstance(tensors, list | tuple) or not all(isinstance(x, te.Tensor) for x in tensors):
        raise ExpressionError(
            f"The kernel's arguments are {reprlib.repr(tensors)}. "
            "Give a list of tensors, from te.placeholder and te.compute."
        )
    if all(tensor.body is None for tensor in tensors):
        raise ExpressionError("The kernel has no output. Add a tensor from te.compute to its list.")
    for tensor in tensors:
        if tensors.count(tensor) > 1:
            raise ExpressionError(f"{tensor.name!r} is among the arguments twice. List it once.")


def _argument_entry(
    tensor: te.Tensor, dtype: dtypes.DType, request: str, own: OwnSizes
) -> ArgumentEntry:
    if dtype not in dtypes.COMPUTABLE:
        raise UnsupportedError(
            f"{tensor.name!r} is {dtype}, which kernels cannot compute with. Use a wider type."
        )
    return ArgumentEntry(
        name=tensor.name,
        dtype=dtype.name,
        shape=list(map(dims.encode, tensor.shape)),
        request=request,
        own_sizes=[size.name if size else None for size in own],
    )
