"""One definition to object code, by way of the cache."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache, cached_property

from kilnc import dims, loops, schedule
from kilnc.codegen import machine
from kilnc.codegen.kernel import Needs, emit_kernel
from kilnc.codegen.pool import emit_runtime
from kilnc.kernels import cache as disk
from kilnc.layout import Layout
from kilnc.schedule import Definition, Schedule
from kilnc.target import Target


@dataclass(frozen=True, eq=False)
class Kernel:
    definition: Definition
    schedule: Schedule
    target: Target

    @cached_property
    def layouts(self) -> list[Layout]:
        """Of the arguments, in their order."""
        layouts = self.schedule.layouts(self.definition)
        return [layouts[tensor.name] for tensor in self.definition.arguments]

    @cached_property
    def key(self) -> str:
        # The number of threads matters only through the schedule.
        return disk.key_of(self.definition, self.schedule, replace(self.target, threads=1))

    @property
    def symbol(self) -> str:
        return f"kernel_{self.key[:24]}"

    @property
    def code(self) -> bytes:
        return self._compiled[0]

    @property
    def needs(self) -> Needs:
        return self._compiled[1]

    @cached_property
    def _compiled(self) -> tuple[bytes, Needs]:
        if cached := disk.fetch(self.key):
            (*sizes, can_fault), code = cached
            shared, thread = (dims.decode(size, self.definition.sizes) for size in sizes)
            return code, Needs(shared, thread, can_fault)
        module, needs = emit_kernel(self._ready_loops(), self.symbol, self.target)
        code = machine.object_code(module, self.target)
        sizes = [dims.encode(needs.shared_bytes), dims.encode(needs.thread_bytes)]
        disk.store(self.key, [*sizes, needs.can_fault], code)
        return code, needs

    def _loops(self) -> loops.Function:
        return schedule.lower(self.definition, self.schedule, self.target.lanes)

    def _ready_loops(self) -> loops.Function:
        return loops.run_passes(self._loops(), self.target.lanes)

    def show(self, level: str) -> str:
        """The kernel as "te", "schedule", "loops", "unrolled", "llvm" or "asm"."""
        if level in ("te", "schedule"):
            return str(self.definition if level == "te" else self.schedule)
        if level in ("loops", "unrolled"):
            return loops.format_function(self._loops() if level == "loops" else self._ready_loops())
        module, _ = emit_kernel(self._ready_loops(), self.symbol, self.target)
        return str(module) if level == "llvm" else machine.assembly(module, self.target)


def make_kernel(definition: Definition, target: Target, chosen: Schedule | None = None) -> Kernel:
    """Code is generated when it is first asked for."""
    return Kernel(definition, chosen or schedule.choose_schedule(definition, target), target)


@cache
def runtime_code(architecture: str) -> bytes:
    """The thread pool, for any CPU of the architecture: one copy serves all of a process."""
    key = disk.key_of("runtime", architecture)
    if cached := disk.fetch(key):
        return cached[1]
    baseline = Target("baseline", architecture, "", (), 16, 16, False)
    code = machine.object_code(emit_runtime(baseline), baseline)
    disk.store(key, None, code)
    return code
