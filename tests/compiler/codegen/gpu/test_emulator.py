"""The emulator exposes races and bad addresses."""

from dataclasses import replace

import numpy as np
import pytest

import kilnc
from kilnc.base import dims
from kilnc.compiler import cache
from kilnc.ir import loops
from kilnc.ir.loops import ir
from kilnc.ir.loops.gpu.barriers import insert_barriers
from tests.compiler.codegen.gpu.gemm import error_of, product
from tests.support.gpus import EMULATED
from tests.support.models import Builder


@pytest.mark.parametrize("sabotage", ["nothing", "barriers", "waits"])
def test_the_emulator_shows_a_race(sabotage, monkeypatch):
    def rule(statement):
        if not isinstance(statement, ir.Barrier) or statement.pending is None:
            return None
        late = ir.Barrier(statement.pending + 1)
        return {"nothing": statement, "barriers": (), "waits": late}[sabotage]

    sabotaged(monkeypatch, sabotage, rule)
    error = error_of(kilnc.build(product(64, 256, 64), target=EMULATED), 64, 256, 64)
    assert (error < 0.1) == (sabotage == "nothing")


def sabotaged(monkeypatch, name, rule):
    monkeypatch.setattr(loops, "insert_barriers", lambda x: ir.rewrite(insert_barriers(x), rule))
    monkeypatch.setattr(cache, "_compiler_fingerprint", lambda: name)


@pytest.mark.parametrize("shift", [-1, 1 << 14])
def test_the_emulator_shows_an_access_outside_shared_memory(shift, monkeypatch):
    def rule(statement):
        if isinstance(statement, ir.AsyncCopy):
            buffer, offset = ir.buffer_and_offset(statement.destination)
            return replace(statement, destination=buffer[offset + shift * statement.count])
        return None

    sabotaged(monkeypatch, f"shifted by {shift}", rule)
    with pytest.raises(kilnc.DeviceError, match="shared memory is out of bounds"):
        error_of(kilnc.build(product(64, 256, 64), target=EMULATED), 64, 256, 64)


def test_the_emulator_shows_a_misaligned_vector():
    model = kilnc.compile(negation(), target=EMULATED)
    model.run({"x": np.ones(1 << 16, np.float32)})
    (launch,) = next(iter(model._arenas[0].plans.values())).remaining
    *first, source, result = launch.words
    with pytest.raises(kilnc.DeviceError, match="misaligned"):
        model._arenas[0].device.launch([replace(launch, words=(*first, source - 4, result))])


def negation():
    b = Builder()
    return b.model(b.Neg(b.input("x", (1 << 16,))))


def test_blocks_run_backward_and_forward_in_turn(monkeypatch):
    """Every block is made to write the first block's results, so the last to run shows."""
    first = {}

    def rule(statement):
        if isinstance(statement, ir.Parallel):
            first.update(dict.fromkeys(statement.variables, 0))
        elif isinstance(statement, ir.Store):
            return replace(statement, offset=dims.substitute(statement.offset, first))
        return None

    sabotaged(monkeypatch, "blocks collide", rule)
    model, x = kilnc.compile(negation(), target=EMULATED), np.arange(1 << 16, dtype=np.float32)
    backward, forward, again = (-next(iter(model.run({"x": x}).values()))[0] for _ in range(3))
    assert backward == again == 0 and forward > 1 << 15
