"""Runs tests. Every kernel is checked against the reference before it is timed."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from kilnc.api.reorder import Reorder, compile_reorders
from kilnc.base.dtypes import Array
from kilnc.base.errors import DeviceError, KilnError, UnsupportedError
from kilnc.base.system import host
from kilnc.base.target import host_architecture, host_features
from kilnc.measure.timer import sample, time_once
from kilnc.runtime.native.memory import aligned_bytes
from kilnc.tools.benchdnn import reference
from kilnc.tools.benchdnn.engines import download, open_device, target_of, upload
from kilnc.tools.benchdnn.inputs import inputs_for
from kilnc.tools.benchdnn.problems import Problem, Settings, Test, threads_of
from kilnc.tools.benchdnn.reference import Inputs, Memory
from kilnc.tools.benchdnn.reports import IMPLEMENTATION, Report, Result, Timing

_REFERENCE_BYTES = 40  # For each element: its offset, and a few copies in f32.
_GARBAGE = 0x5A  # In the destination's padding beforehand, and in the source's gaps.
_MIN_CALLS = 5
_COMPILE_BATCH = 128  # Tests whose kernels are compiled together.


def run_tests(tests: Sequence[Test]) -> Iterator[Report]:
    for settings in {test.settings for test in tests if test.settings.mode != "L"}:
        open_device(settings)
    for number, test in enumerate(tests):
        if number % _COMPILE_BATCH == 0:
            ahead = enumerate(tests[number : number + _COMPILE_BATCH], number)
            compile_reorders(filter(None, [_to_compile_ahead(*pair) for pair in ahead]))
        start = time.perf_counter()
        result = _result(number, test)
        yield Report(number, test, result, time.perf_counter() - start)


def _to_compile_ahead(number: int, test: Test) -> Reorder | None:
    """None for a timed test, which reports its compile time. Errors recur when the test runs."""
    settings = test.settings
    is_deferred = number < settings.start or settings.is_timed or settings.mode == "L"
    if is_deferred or _skip_reason(test):
        return None
    try:
        return _create(test.problem, settings)
    except KilnError:
        return None


def _result(number: int, test: Test) -> Result:
    if number < test.settings.start:
        return Result("SKIPPED", "Skip-start option hit")
    if test.settings.mode == "L":
        return Result("LISTED")
    try:
        return _skip_reason(test) or _run(test.problem, test.settings)
    except UnsupportedError as error:
        return Result("SKIPPED", "Case not supported", str(error))
    except DeviceError as error:
        return Result("FAILED", detail=str(error))
    except KilnError as error:
        return Result("INVALID_ARGUMENTS", detail=str(error))
    except MemoryError:
        return Result("SKIPPED", "Not enough RAM", "there is not enough memory for this problem.")


def _skip_reason(test: Test) -> Result | None:
    problem, settings = test.problem, test.settings
    sides = {"src": problem.sdt, "dst": problem.ddt}
    on_floats = any(not reference.is_integer(sides[point.side]) for point in problem.zero_points)
    if on_floats or (problem.zero_point("dst") and problem.sum is not None):
        return Result("SKIPPED", "Invalid case")
    if problem.cross_engine != "none" and settings.engine.startswith("cpu"):
        return Result("SKIPPED", "No GPU engine")
    if any(name in IMPLEMENTATION for name in test.skipped_impls):
        return Result("SKIPPED", "Skip-impl option hit")
    source, destination = Memory.of(problem)
    needed = 3 * (source.bytes + destination.bytes) + _REFERENCE_BYTES * problem.elements
    is_checked = settings.mem_check and settings.mode != "I" and needed > 1 << 24
    if needed > (available := host.available_bytes() if is_checked else 1 << 56):
        detail = f"needs {needed / 1e9:.4g} GB of memory, but {available / 1e9:.3g} GB is free."
        return Result("SKIPPED", "Not enough RAM", detail)
    return None


def _scale_adjust(problem: Problem) -> float:
    """Without VNNI, oneDNN halves these weights so that sums of two products fit in 16 bits."""
    has_vnni = not host_features().isdisjoint(("avx512vnni", "avxvnni"))
    is_needed = host_architecture() == "x86_64" and not has_vnni
    return 0.5 if is_needed and "s8s8_comp" in dict(problem.oflag) else 1.0


def _create(problem: Problem, settings: Settings) -> Reorder:
    """Only timed kernels get static dims. With dynamic ones, many tests share a kernel."""
    rank, keywords = len(problem.dims), dict[str, Any]()
    for noun, attributes in (("scale", problem.scales), ("zero_point", problem.zero_points)):
        for attribute in attributes:
            keywords[f"{attribute.side}_{noun}_mask"] = attribute.mask(rank)
            if attribute.groups:
                keywords[f"src_{noun}_groups"] = attribute.groups
    dynamic_mask = problem.runtime_dim_mask if settings.is_timed else -1
    return Reorder(
        [None if dynamic_mask >> axis & 1 else size for axis, size in enumerate(problem.dims)],
        "abx" if problem.strides[0] else problem.stag,
        "abx" if problem.strides[1] else problem.dtag,
        problem.sdt,
        problem.ddt,
        sum=problem.sum,
        oflag="+".join(f"{name}:{mask % (1 << rank)}" for name, mask in problem.oflag),
        scale_adjust=_scale_adjust(problem),
        threads=threads_of(problem.ctx_init),
        src_strides=problem.strides[0] or None,
        dst_strides=problem.strides[1] or None,
        target=target_of(settings),
        **keywords,
    )


def _run(problem: Problem, settings: Settings) -> Result:
    reorder = _create(problem, settings)
    size = reorder.sizes(problem.dims)[1]
    creation_seconds = time_once(reorder.compile)
    if settings.mode == "I":
        return Result("INITIALIZED")

    inputs, (source, destination) = inputs_for(problem), Memory.of(problem)
    if source.strides and np.unique(source.offsets()).size < problem.elements:
        raise KilnError(f"with strides {source.strides}, elements of the source overlap.")
    src, out = aligned_bytes(source.bytes), aligned_bytes(size)
    src[:] = source.to_buffer(inputs.source, _GARBAGE * bool(source.strides))
    given = {k: v for k, v in vars(inputs).items() if k[:3] in ("src", "dst") and v is not None}
    given |= {"dims": problem.dims, "threads": threads_of(problem.ctx_exe)}
    device, direction = open_device(settings), problem.cross_engine
    buffers = [upload(src, None if direction == "cpu2gpu" else device), out]

    def call() -> None:
        reorder(buffers[0], buffers[1], **given)

    def first_call() -> Array:
        out[:] = _GARBAGE
        if inputs.old is not None:
            out[: destination.bytes] = destination.to_buffer(inputs.old, _GARBAGE)
        buffers[1] = upload(out, None if direction == "gpu2cpu" else device)
        call()
        return download(buffers[1], device)

    actual = first_call()
    if settings.mode == "R":
        return Result("EXECUTED")
    if settings.mode == "B":
        errors = int(np.count_nonzero(actual.copy() != first_call()))
        return Result("FAILED" if errors else "PASSED", errors=errors)
    result = _check(problem, inputs, actual)
    if result.errors or not settings.is_timed:
        return result
    read = source.bytes + destination.bytes * bool(problem.sum)
    budget = 0.01 if settings.mode == "F" else settings.max_ms_per_prb / 1e3
    fixed = settings.fix_times_per_prb
    seconds = sample(partial(time_once, call), 0 if fixed else budget, fixed or _MIN_CALLS)
    return Result(result.status, timing=Timing(seconds, creation_seconds, read, size))


def _check(problem: Problem, inputs: Inputs, actual: Array) -> Result:
    destination = Memory.of(problem)[1]
    values = reference.reordered(problem, inputs, _scale_adjust(problem))
    # A reorder clears padding, but leaves the gaps between strided elements alone.
    parts = [destination.to_buffer(values, _GARBAGE * bool(destination.strides))]
    if problem.oflag and problem.elements:
        parts += [np.zeros(-destination.bytes % 4, np.uint8)]
        parts += reference.compensation_tables(problem, values)
    expected = np.concatenate(parts)
    errors = destination.errors(actual, expected) if len(actual) == len(expected) else len(expected)
    if errors:
        return Result("FAILED", errors=errors)
    zeros = values.size - np.count_nonzero(values.astype(np.float32))
    return Result("MISTRUSTED" if values.size >= 10 and zeros > 0.8 * values.size else "PASSED")
