"""A model on a GPU. Its weights and arena stay there, and each set of shapes has a CUDA graph."""

from __future__ import annotations

import json
import math
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import numpy as np

from kilnc.base.dtypes import Array
from kilnc.base.errors import ArtifactError, DeviceError, InputError
from kilnc.runtime.arguments.dimensions import Shape, bind_dimensions
from kilnc.runtime.arguments.inputs import Misdeclared, as_array
from kilnc.runtime.arguments.outputs import OutputBuffers, check_shape
from kilnc.runtime.gpu.arrays import AnyArray, DeviceArray, borrow, data_pointer, may_overlap
from kilnc.runtime.gpu.discovery import find_device
from kilnc.runtime.gpu.driver import DeviceArena, LaunchPlan, LoadedProgram, StepFailed
from kilnc.runtime.gpu.kernels import LoadedKernel
from kilnc.runtime.models.model import Feeds, NativeModel

_MAX_PLANS = 128


class GpuModel(NativeModel):
    """The GPU is opened on first use, so a machine without one can compile and save this."""

    def _link(self) -> None:
        self._program: LoadedProgram | None = None
        self._arenas: list[DeviceArena] = []
        self._starting = threading.Lock()

    def rest(self) -> None:
        pass

    def _drop_idle_memory(self) -> None:
        self._arenas.clear()
        super()._drop_idle_memory()

    def start(self) -> None:
        self._started()

    def _started(self) -> LoadedProgram:
        with self._starting:
            self._program = self._program or self._load()
        return self._program

    def _load(self) -> LoadedProgram:
        if self.obstacle:
            raise ArtifactError(f"The model {self.obstacle}")
        variant, sections = self.variant, self.artifact.sections
        device = find_device(variant["gpu"]["is_emulated"], variant["gpu"]["capability"])
        loaded = [
            LoadedKernel(
                device, bytes(sections[kernel["code"]]), kernel["grids"], kernel.get("sizes", ())
            )
            for kernel in variant["kernels"]
        ]
        steps = enumerate(variant["steps"])
        kernels = {at: loaded[step["kernel"]] for at, step in steps if step["kind"] == "launch"}
        weights = device.upload(np.frombuffer(sections[variant["weights"]], np.uint8))
        instructions = json.loads(bytes(sections[variant["driver"]]))
        return LoadedProgram(device, instructions, kernels, weights)

    def run(self, feeds: Feeds, out: Feeds | None = None) -> dict[str, Array]:
        """Inputs, and the buffers in `out`, may also be on the GPU."""
        arrays, on_device = self._inputs(feeds), self._on_device(out)
        given = {name: out[name] for name in on_device} if out else {}
        if out and given:
            out = {name: buffer for name, buffer in out.items() if name not in given}
        buffers = None if out is None else OutputBuffers(out, self.outputs)
        try:
            with self._run_in_arena(arrays) as (arena, plan):
                results = self._results(arena, plan, on_device, buffers)
        except Misdeclared as error:
            return self._run_misdeclared(error, feeds, {**(out or {}), **given} or None)
        return (buffers.deliver(results) if buffers else results) | given

    def time_steps(self, feeds: Feeds) -> tuple[list[float], dict[str, int]]:
        seconds = [0.0] * len(self.variant["steps"])
        with self._run_in_arena(self._inputs(feeds)) as (arena, plan):
            times = arena.device.time([launches for _, launches in plan.launches])
            for (number, _), elapsed in zip(plan.launches, times, strict=True):
                seconds[number] += elapsed
        return seconds, plan.sizes

    def _inputs(self, feeds: Feeds) -> list[AnyArray]:
        self._check_names(feeds)
        device = self._started().device
        return [
            borrow(feeds[spec.name], device, f"Input {spec.name!r}", spec.dtype)
            or as_array(feeds[spec.name], spec)
            for spec in self.inputs
        ]

    def _on_device(self, out: Feeds | None) -> dict[str, DeviceArray]:
        device, on_device = self._started().device, dict[str, DeviceArray]()
        for spec in self.outputs if isinstance(out, Mapping) else ():
            given = (out or {}).get(spec.name)
            if array := borrow(given, device, f"Output {spec.name!r}", spec.dtype, True):
                if any(may_overlap(array, other) for other in on_device.values()):
                    raise InputError(f"The buffer for output {spec.name!r} overlaps another's.")
                on_device[spec.name] = array
        return on_device

    @contextmanager
    def _run_in_arena(self, arrays: list[AnyArray]) -> Iterator[tuple[DeviceArena, LaunchPlan]]:
        shapes = tuple(array.shape for array in arrays)
        try:
            arena = self._arenas.pop()
        except IndexError:
            arena = DeviceArena(self._started())
        try:
            yield arena, self._execute(arena, arrays, shapes)
        except StepFailed as failure:
            raise self._failure(failure.number, failure.sizes, failure.fault, shapes) from None
        finally:
            with suppress(DeviceError):  # The next call may use another thread's stream.
                arena.device.finish()
                self._arenas.append(arena)

    def _execute(
        self, arena: DeviceArena, arrays: list[AnyArray], shapes: tuple[Shape, ...]
    ) -> LaunchPlan:
        device, plan = arena.device, arena.plans.get(shapes)
        sizes = (
            plan.sizes if plan else bind_dimensions(self.inputs, shapes, self._scalars_or_vectors)
        )
        for number, array in enumerate(arrays):
            address = arena.reserve("tensor", number, array.nbytes)
            device.copy(address, data_pointer(array), array.nbytes)
        plan = plan or self._plan(arena, sizes, shapes)
        if plan.replay:
            plan.replay()
        else:
            device.launch(plan.remaining)
        arena.check_indices(plan.sizes)
        return plan

    def _plan(self, arena: DeviceArena, sizes: dict[str, int], key: object) -> LaunchPlan:
        for number, spec in enumerate(self.outputs):
            if self.variant["output_blocks"][number] is None:
                size = math.prod(self._output_shape(number, sizes)) * spec.dtype.itemsize
                arena.reserve(*self._slot(number), size)
        seeds = {self.variant["sizes"][at]: draw() for at, draw in self._seeds}
        plan = arena.make_plan(dict.fromkeys(self.variant["sizes"], 0) | sizes | seeds)
        if not (plan.launched or seeds):  # Otherwise the next call's launches may differ.
            if len(arena.plans) >= _MAX_PLANS:
                del arena.plans[next(iter(arena.plans))]
            plan.replay, arena.plans[key] = arena.device.record(plan.remaining), plan
        return plan

    def _slot(self, output: int) -> tuple[str, int]:
        block = self.variant["output_blocks"][output]
        return ("tensor", len(self.inputs) + output) if block is None else ("block", block)

    def _results(
        self,
        arena: DeviceArena,
        plan: LaunchPlan,
        on_device: dict[str, DeviceArray],
        buffers: OutputBuffers | None,
    ) -> dict[str, Array]:
        """Copies the outputs out of the arena. Those in `on_device` are None in the result."""
        shapes = {x.name: self._output_shape(at, plan.sizes) for at, x in enumerate(self.outputs)}
        for name, array in on_device.items():
            check_shape(name, shapes[name], array.shape)
        results = self._no_results | (
            buffers.direct(shapes, []) if buffers and not self._ranks else {}
        )
        for number, spec in enumerate(self.outputs):
            if spec.name not in on_device and results[spec.name] is None:
                results[spec.name] = np.empty(shapes[spec.name], spec.dtype)
            into, source = on_device.get(spec.name, results[spec.name]), self._slot(number)
            arena.device.copy(data_pointer(into), arena.address(*source), into.nbytes)
        arena.device.finish()
        return self._with_ranks(results, plan.sizes)
