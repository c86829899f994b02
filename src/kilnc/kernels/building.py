"""`kilnc.build`: from a user's tensors to a kernel, and to the entry that says how to call it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from kilnc import dims, dtypes, te
from kilnc.dims import Atom, Dim, Requirement
from kilnc.dtypes import TypeLike
from kilnc.errors import ExpressionError, UnsupportedError
from kilnc.kernels.bounds import check_bounds
from kilnc.kernels.broadcasting import OwnSizes, adopt_loop_sizes, broadcast_inputs
from kilnc.kernels.compiler import Kernel, compiling, make_kernel
from kilnc.kernels.records import UNTUNED, RecordsPath, Winners
from kilnc.kernels.requests import (
    OutputTypes,
    Requests,
    assigned,
    checked_requests,
    for_each_output,
)
from kilnc.runtime.arguments import contiguous
from kilnc.runtime.gpu import DeviceArray, borrow
from kilnc.runtime.gpu.kernels import DeviceLauncher
from kilnc.runtime.kernel import NativeKernel
from kilnc.runtime.manifest import ArgumentEntry, CallableEntry, RequirementEntry
from kilnc.runtime.pool import thread_count
from kilnc.schedule import Schedule, ScheduleLike, define, lower
from kilnc.schedule.aliasing import may_overwrite
from kilnc.target import Target, find_target


class BuiltKernel(NativeKernel):
    """What `kilnc.build` returns. Call it with an array for each of its tensors."""

    def __init__(self, prepared: Prepared) -> None:
        self._kernel = prepared.kernel
        super().__init__(prepared.entry(), self._kernel.link, self._kernel.target.threads)

    @staticmethod
    def of(prepared: Prepared) -> BuiltKernel:
        return (DeviceKernel if prepared.kernel.target.gpu else BuiltKernel)(prepared)

    @property
    def schedule(self) -> Schedule:
        """The one that was given or chosen."""
        return self._kernel.schedule

    def show(self, level: str = "loops") -> str:
        """The kernel as text: "te", "schedule", "loops", "unrolled", "llvm" or "asm"."""
        with compiling():
            return self._kernel.show(level)

    def __repr__(self) -> str:
        return f"<kernel({', '.join(f'{spec.name}: {spec}' for spec in self.arguments)})>"


class DeviceKernel(BuiltKernel):
    """One for a GPU. Arrays that are there already are used in place, and others are copied."""

    @cached_property
    def _on_device(self) -> DeviceLauncher:
        with compiling():
            return self._kernel.link_to_device()

    def __call__(self, *arrays: Any, sizes: Mapping[str, int] | None = None) -> None:
        views, buffers, values = self._ready(arrays, sizes)
        if self._outputs:
            self._on_device.run([buffers[at] for at in self._pointers], values)
        for at in self._outputs:
            if buffers[at] is not views[at]:
                views[at][...] = buffers[at]

    def seconds(self, *arrays: Any, sizes: Mapping[str, int] | None = None) -> float:
        """The GPU's own time for such a call, with no copies. The outputs may be overwritten."""
        _, buffers, values = self._ready(arrays, sizes)
        return self._on_device.seconds([buffers[at] for at in self._pointers], values)

    def _view(self, position: int, given: Any) -> Any:
        spec, device = self.arguments[position], self._on_device.kernel.device
        array = borrow(
            given, device, f"Argument {spec.name!r}", spec.dtype, position in self._outputs
        )
        # An output that is also an input must be told from it, so that it gets memory of its own.
        return replace(array) if array else super()._view(position, given)[...]

    def _ready(
        self, arrays: Sequence[Any], sizes: Mapping[str, int] | None
    ) -> tuple[dict[int, Any], dict[int, Any], list[int]]:
        views = self._views(arrays)
        plan = self._plan(
            [views.get(at) for at in range(len(arrays))], {} if sizes is None else sizes
        )
        buffers = {
            at: view
            if isinstance(view, DeviceArray)
            else contiguous(view, self.arguments[at], "Argument")
            for at, view in views.items()
        }
        return views, buffers, plan.sizes


def build(
    tensors: Sequence[te.Tensor],
    schedule: ScheduleLike | None = None,
    target: str = "host",
    threads: int | None = None,
    req: Requests = "write",
    otype: OutputTypes = None,
    auto_broadcast: bool = False,
    records: RecordsPath = None,
) -> BuiltKernel:
    """Compile a kernel that reads the placeholders among `tensors` and writes the others.

    Args:
        tensors: The kernel's arguments, in the order that it takes them.
        schedule: A list of `kilnc.steps`. By default one is chosen for the target.
        target: `"host"`, a level of CPU such as `"x86-64-v3"`, or `"cuda"`.
        threads: At most this many run a call. By default `KILNC_NUM_THREADS`, or all we may use.
        req: `"write"`, `"add"` to what the output holds, or `"null"` to leave it alone. A list
            has one for each output.
        otype: The outputs' type, to which results are converted before they are written or added.
        auto_broadcast: Any axis of an input may be 1 long, and is then repeated.
        records: The tuning database that may have a schedule. By default the user's own.

    Raises:
        KilnError: The expression is malformed or reads out of range, or a step is illegal.
    """
    with compiling(), te.refusing_deep_expressions():
        machine = kernel_target(target, threads)
        winners = Winners.stored(records, machine)
        return BuiltKernel.of(
            prepare(tensors, schedule, machine, req, otype, auto_broadcast, winners)
        )


def kernel_target(name: str, threads: int | None) -> Target:
    return find_target(str(name).lower(), thread_count(threads), dots=dtypes.COMPUTABLE)


@dataclass(frozen=True)
class Prepared:
    """A user's kernel, scheduled. Asking for its entry generates the code."""

    kernel: Kernel
    arguments: list[ArgumentEntry]
    sizes: list[str]
    requirements: list[Requirement]
    pointers: list[int]  # For each of the definition's arguments, which of the caller's it is.
    own_sizes: list[OwnSizes]

    def entry(self) -> CallableEntry:
        kernel, needs = self.kernel, self.kernel.needs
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
        definition = self.kernel.definition
        nests = [variant.apply(definition) for variant in self.kernel.schedule.variants]
        passed = list(zip(self.pointers, definition.arguments, strict=True))
        pairs = []
        for written, output in (pair for pair in passed if pair[1].body is not None):
            for read, source in (
                pair for pair in passed if self.arguments[pair[0]]["request"] == "read"
            ):
                not_repeated: dict[Atom, Dim] = {size: 2 for size in self.own_sizes[read] if size}
                if (source.rank, source.dtype.bytes) == (output.rank, output.dtype.bytes) and all(
                    may_overwrite(nest, nest.stage(output.name), source, not_repeated)
                    for nest in nests
                ):
                    pairs.append([written, read])
        return pairs


def prepare(
    tensors: Sequence[te.Tensor],
    schedule: ScheduleLike | None,
    target: Target,
    req: Requests,
    otype: OutputTypes,
    auto_broadcast: bool,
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
            tensor, old = assigned(tensor, request, otypes[at], tensor in read)
        passed += [(at, one) for one in (old, tensor) if one is not None and request != "null"]
        arguments.append(_argument_entry(declared[at], tensor.dtype, request, own_sizes[at]))
    definition = define([tensor for _, tensor in passed])
    chosen = None if schedule is None else Schedule.given(schedule, definition.sizes)
    kernel = make_kernel(definition, target, chosen or winners.schedule(definition, target))
    if chosen:
        lower(definition, chosen, kernel.target.lanes)  # An illegal one is refused here and now.
    return Prepared(kernel, arguments, sizes, requirements, [at for at, _ in passed], own_sizes)


def _check_tensors(tensors: Sequence[te.Tensor]) -> None:
    if not isinstance(tensors, list | tuple) or not all(isinstance(x, te.Tensor) for x in tensors):
        raise ExpressionError("Give a list of tensors, from te.placeholder and te.compute.")
    if all(tensor.body is None for tensor in tensors):
        raise ExpressionError("The kernel has no output. Add a tensor from te.compute to its list.")
    for tensor in tensors:
        if tensors.count(tensor) > 1:
            raise ExpressionError(f"{tensor.name!r} is among the arguments twice.")


def _argument_entry(
    tensor: te.Tensor, dtype: dtypes.DType, request: str, own: OwnSizes
) -> ArgumentEntry:
    if dtype not in dtypes.COMPUTABLE:
        raise UnsupportedError(f"{tensor.name!r} is {dtype}, which kernels cannot compute with.")
    return ArgumentEntry(
        name=tensor.name,
        dtype=dtype.name,
        shape=list(map(dims.encode, tensor.shape)),
        request=request,
        own_sizes=[size.name if size else None for size in own],
    )
