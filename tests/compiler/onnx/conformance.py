"""ONNX's own node tests. Run this to count the passes.

--update rewrites the list of refused tests. With operator names, only their tests are run.
"""

import argparse
import re
import warnings
from collections import Counter
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

import kilnc
from kilnc.compiler.onnx.operators.randomness import NAMES as RANDOM
from kilnc.compiler.onnx.protos import all_nodes

REFUSED = Path(__file__).with_name("refused_node_tests.txt")
# In place of an absolute 1e-7: these expect NumPy's rounding error, 1.9e-7, for an exact 0.
TOLERANCES = {"test_dft_inverse": 3e-7, "test_dft_inverse_opset19": 3e-7}


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        return sorted(collect_testcases(None), key=lambda case: case.name)


def _plain(values):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def _expected(case, inputs, outputs):
    """A float beyond a sub-byte integer's range has no defined cast. The tests compute theirs with
    ml_dtypes, whose older versions wrap around where the newer ones, and kilnc, give zero."""
    outputs = _plain(outputs)
    if not (case.name.startswith("test_cast") and re.fullmatch("u?int[24]", outputs[0].dtype.name)):
        return outputs
    x, limits = _plain(inputs)[0], ml_dtypes.iinfo(outputs[0].dtype)
    is_undefined = (x.dtype.kind == "f") & ((x < limits.min) | (x > limits.max))
    return [np.where(is_undefined, np.zeros_like(outputs[0]), outputs[0])]


def outcome(case, **options):
    """`passed`, `refused`, `wrong` or, where no answer can be expected, `random`; and a detail."""
    try:
        with warnings.catch_warnings(action="ignore", category=kilnc.KilnWarning):
            prepared = kilnc.onnx_backend.prepare(case.model, **options)
            for inputs, expected in case.data_sets:
                outputs = prepared.run(_plain(inputs))
                if any(node.op_type in RANDOM for node in case.model.graph.node):
                    return "random", ""
                atol = TOLERANCES.get(case.name, case.atol)
                expected = _expected(case, inputs, expected)
                Runner.assert_similar_outputs(expected, outputs, case.rtol, atol)
    except kilnc.UnsupportedError as error:
        return "refused", str(error)
    except (AssertionError, TypeError, kilnc.KilnError) as error:
        return "wrong", str(error)
    return "passed", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*")
    parser.add_argument("--update", action="store_true")
    arguments = parser.parse_args()
    wanted = set(arguments.operators)
    selected = [
        case
        for case in cases()
        if not wanted or any(node.op_type in wanted for node in all_nodes(case.model.graph.node))
    ]
    native = {case.name: outcome(case)[0] for case in selected}
    refused = [case for case in selected if native[case.name] == "refused"]
    rescued = {case.name: outcome(case, backends=None)[0] for case in refused}
    print("Natively:", Counter(native.values()))
    print("With fallback:", Counter((native | rescued).values()))
    if wrong := [name for name, result in native.items() if result == "wrong"]:
        print("Wrong:", *wrong)
    if arguments.update:
        others = set(REFUSED.read_text("utf-8").split()) - set(native) if wanted else set()
        names = sorted(others | {case.name for case in refused})
        REFUSED.write_text("".join(f"{name}\n" for name in names))


if __name__ == "__main__":
    main()
