"""`Kernel`: a scheduled definition, compiled to object code by way of the disk cache."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property
from operator import attrgetter
from typing import NamedTuple

from kilnc import te
from kilnc.base import dims
from kilnc.base.errors import ScheduleError, UnsupportedError
from kilnc.base.locks import fork_safe
from kilnc.base.progress import Progress
from kilnc.base.system.helpers import shared_with_helpers
from kilnc.base.target import Target, baseline
from kilnc.compiler import cache as disk
from kilnc.compiler import schedule
from kilnc.compiler.codegen import machine
from kilnc.compiler.codegen.builder import Module
from kilnc.compiler.codegen.gpu.kernel import emit_gpu_kernel
from kilnc.compiler.codegen.kernel import KernelResources, emit_kernel
from kilnc.compiler.codegen.thread_pool import emit_runtime
from kilnc.compiler.schedule import Definition, Schedule, steps
from kilnc.ir import loops
from kilnc.ir.layout import Layout
from kilnc.runtime.gpu import device_for
from kilnc.runtime.gpu.kernels import DeviceLauncher, LoadedKernel
from kilnc.runtime.kernels.launcher import Launcher
from kilnc.runtime.native.thread_pool import thread_count

# Expressions are interned in one table, and LLVM runs on one thread at a time anyway.
_lock = fork_safe(threading.RLock())

_YOUNG_OBJECTS = 2_000_000  # More than most compiles hold, and a bound on other threads' garbage.

LEVELS = ("te", "schedule", "loops", "unrolled", "llvm", "asm")


@contextmanager
def compiling() -> Iterator[None]:
    """The compiler's lock. It defers garbage collection, which would find little to free."""
    with _lock:
        young, middle, old = gc.get_threshold()
        gc.set_threshold(young and _YOUNG_OBJECTS, middle, 1 << 30)  # Zero turns them off.
        try:
            yield
        finally:
            gc.set_threshold(young, middle, old)


Scheduler = Callable[[Definition, Target], Schedule]


class _Compiled(NamedTuple):
    code: bytes
    resources: KernelResources
    schedule: Schedule
    symbol: str


@dataclass(frozen=True, eq=False)
class Kernel:
    """It is scheduled and compiled on first use, unless another process has done that."""

    definition: Definition
    scheduler: Schedule | Scheduler
    target: Target

    @cached_property
    def schedule(self) -> Schedule:
        if isinstance(self.scheduler, Schedule):
            return self.scheduler
        if compiled := self._fetched:
            return compiled.schedule
        return self.scheduler(self.definition, self.target)

    @cached_property
    def layouts(self) -> list[Layout]:
        """The arguments' layouts, in order."""
        layouts = self.schedule.layouts(self.definition)
        return [layouts[tensor.name] for tensor in self.definition.arguments]

    @cached_property
    def key(self) -> str:
        if isinstance(self.scheduler, Schedule):
            return self._scheduled_key
        typical = [size.typical for size in self.definition.sizes]
        return disk.key_of(self.definition, self.scheduler.__name__, typical, self.target)

    @cached_property
    def _scheduled_key(self) -> str:
        # The number of threads matters only through the schedule.
        return disk.key_of(self.definition, self.schedule, replace(self.target, threads=1))

    @property
    def symbol(self) -> str:
        return self._fetched.symbol if self._fetched else f"kernel_{self._scheduled_key[:24]}"

    @property
    def code(self) -> bytes:
        return self._compiled.code

    @property
    def resources(self) -> KernelResources:
        return self._compiled.resources

    @cached_property
    def _fetched(self) -> _Compiled | None:
        if not (cached := disk.fetch(self.key)):
            return None
        (*scratch, can_fault, grids, steps, symbol), code = cached
        shared, thread = (dims.decode(size, self.definition.sizes) for size in scratch)
        resources = KernelResources(shared, thread, can_fault, grids)
        return _Compiled(code, resources, Schedule.from_json(steps, self.definition.sizes), symbol)

    @cached_property
    def _compiled(self) -> _Compiled:
        if self._fetched:
            return self._fetched
        module, resources = self._emit()
        code = machine.object_code(module, self.target)
        scratch = map(dims.encode, (resources.shared_bytes, resources.thread_bytes))
        metadata = [*scratch, resources.can_fault, resources.grids, self.schedule.to_json()]
        disk.store(self.key, [*metadata, self.symbol], code)
        return _Compiled(code, resources, self.schedule, self.symbol)

    def link(self) -> Launcher:
        """Load the code into this process."""
        target = self.target
        if missing := target.missing_features():
            raise UnsupportedError(
                f"This CPU cannot run code for {target.name}: it lacks {', '.join(missing)}. "
                "Build for the target 'host'."
            )
        return Launcher(self.code, self.symbol, runtime_code(target.architecture), target.threads)

    def link_to_device(self) -> DeviceLauncher:
        """Load the code into the GPU."""
        arguments, resources = self.definition.arguments, self.resources
        names = [size.name for size in self.definition.sizes]
        return DeviceLauncher(
            LoadedKernel(device_for(self.target), self.code, resources.grids, names),
            [at for at, tensor in enumerate(arguments) if tensor.body is not None],
            dims.encode(resources.shared_bytes),
            resources.can_fault,
        )

    def _emit(self) -> tuple[Module, KernelResources]:
        if not self.target.gpu:
            return emit_kernel(self._ready_loops(), self.symbol, self.target)
        is_in_place = any(isinstance(stage.body, te.Put) for stage in self.definition.stages)
        return emit_gpu_kernel(self._ready_loops(), self.symbol, self.target, is_in_place)

    def _loops(self) -> loops.Function:
        return schedule.lower(self.definition, self.schedule, self.target.lanes)

    def _ready_loops(self) -> loops.Function:
        return loops.run_passes(self._loops(), self.target)

    def show(self, level: str) -> str:
        """The kernel as text, at one of `LEVELS`."""
        if level not in LEVELS:
            raise UnsupportedError(f"Unknown level {level!r}. Choose from: {', '.join(LEVELS)}.")
        if level in ("te", "schedule"):
            return str(self.definition if level == "te" else self.schedule)
        if level in ("loops", "unrolled"):
            return loops.format_function(self._loops() if level == "loops" else self._ready_loops())
        module, _ = self._emit()
        return str(module) if level == "llvm" else machine.assembly(module, self.target)


def make_kernel(
    definition: Definition, target: Target, chosen: Schedule | Scheduler | None = None
) -> Kernel:
    """By default, the analytic chooser schedules it."""
    variants = chosen.variants if isinstance(chosen, Schedule) else ()
    for step in (step for variant in variants for step in variant.steps):
        if isinstance(step, steps.Bind | steps.Pipeline) and not target.gpu:
            raise ScheduleError(
                f"{step} is for a GPU, and the target is {target.name}. To run such a schedule on "
                "the CPU, use the target 'cuda-emulated'."
            )
    sums = (stage.body for stage in definition.stages if isinstance(stage.body, te.Reduce))
    multiplies = any(body.dtype.is_float and te.factors(body.body) for body in sums)
    flushes = target.flushes_subnormals and multiplies
    target = replace(target, lane_bytes=schedule.lane_bytes(definition), flushes_subnormals=flushes)
    return Kernel(definition, chosen or schedule.choose_schedule, target)


def generate_code(kernels: Iterable[Kernel], progress: Progress = lambda *_: None) -> None:
    with generating_code(kernels, progress):
        pass


@contextmanager
def generating_code(
    kernels: Iterable[Kernel], progress: Progress = lambda *_: None
) -> Iterator[None]:
    """On all cores: helpers begin at once, and this process joins them after the block.

    They hand over their object code by way of the disk cache.
    """
    missing = [kernel for kernel in dict.fromkeys(kernels) if not disk.has(kernel.key)]
    missing.sort(key=_effort, reverse=True)  # No core should be left with a long one at the end.
    with shared_with_helpers(missing, attrgetter("code"), thread_count(None)) as own:
        if missing and not (target := missing[0].target).gpu:
            runtime_code(target.architecture)  # It is needed next, and the helpers have begun.
        yield
        for position, kernel in own:
            progress("Compiling kernels", position, len(missing))
            kernel.code  # noqa: B018


def _effort(kernel: Kernel) -> int:
    """A guess at how long it takes to compile: reductions are tiled and unrolled the most."""
    reductions = sum(isinstance(stage.body, te.Reduce) for stage in kernel.definition.stages)
    is_unrolled = kernel.scheduler is not schedule.compact_schedule
    return len(str(kernel.definition)) * (1 + reductions) * (1 + 3 * is_unrolled)


@cache
def runtime_code(architecture: str) -> bytes:
    """The thread pool, for any CPU of the architecture: one copy serves all of a process."""
    key = disk.key_of("runtime", architecture)
    if cached := disk.fetch(key):
        return cached[1]
    target = baseline(architecture)
    code = machine.object_code(emit_runtime(target), target)
    disk.store(key, None, code)
    return code
