"""`kilnc inspect`."""

import json

from kilnc.tools.cli.commands.inspect import LEVELS
from tests.support.commands import kilnc as kilnc


def test_inspect(kilnc):
    assert "attend" in kilnc("inspect m.onnx")
    report = json.loads(kilnc("inspect m.onnx --profile --inputs in.npz --json"))
    assert all(kernel["seconds"] > 0 and kernel["nodes"] for kernel in report["kernels"])
    assert "Of roofline" in kilnc("inspect m.onnx --profile")


def test_every_level_prints(kilnc):
    marks = ["= input", "->", "split(", "vector for", "vector for", "define", ".text", "launch"]
    for level, mark in zip(LEVELS, marks, strict=True):
        assert mark in kilnc(f"inspect m.onnx --ir {level} --kernel 0")
    kilnc("compile m.onnx -o m.kiln")
    assert kilnc("inspect m.kiln --ir schedule") == kilnc("inspect m.onnx --ir schedule")
