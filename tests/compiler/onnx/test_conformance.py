"""Each of ONNX's node tests passes, unless it is on the list of those that are refused."""

import numpy as np
import onnx.backend.base
import pytest
from onnx import helper

import kilnc
from tests.compiler.onnx.conformance import REFUSED, cases, outcome

PARTS = 8


@pytest.mark.parametrize("part", range(PARTS))
def test_no_answer_is_wrong_and_no_pass_is_lost(part):
    refused, total = set(REFUSED.read_text("utf-8").split()), len(cases())
    unexpected = {}
    for case in cases()[total * part // PARTS : total * (part + 1) // PARTS]:
        result, detail = outcome(case)
        if result not in (["refused"] if case.name in refused else ["passed", "random"]):
            unexpected[case.name] = result, detail
    assert unexpected == {}


def test_the_backend_runs_a_lone_node_and_names_its_results():
    assert issubclass(kilnc.onnx_backend, onnx.backend.base.Backend)
    results = kilnc.onnx_backend.run_node(
        helper.make_node("Neg", ["x"], ["y"]), [np.float32([1, -2])]
    )
    assert results["y"].tolist() == results[0].tolist() == [-1, 2]
    assert not kilnc.onnx_backend.supports_device("CUDA:1")
