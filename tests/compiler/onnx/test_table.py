"""Every entry of the operator table is tested and documented."""

import importlib
import re
from pathlib import Path

from kilnc.compiler.onnx.table import TABLE
from tests.compiler.onnx import operator_list

NOT_IN_ONNX_RUNTIME = {"Expm1", "Log1p"}  # ONNX's node tests cover these.


def test_every_operator_has_a_test():
    """As a case, as a call of the model builder, or as a test's parameter."""
    tested = set(NOT_IN_ONNX_RUNTIME)
    for path in Path(__file__).with_name("operators").rglob("test_*.py"):
        parts = path.relative_to(Path(__file__).parent).with_suffix("").parts
        module = importlib.import_module(".".join([__package__, *parts]))
        if hasattr(module, "CASES"):
            tested |= {case.id for case in module.CASES}
        else:
            names = re.findall(r"""(?:\bb\.|\(")(\w+)""", path.read_text("utf-8"))
            tested |= {"com.microsoft." * ("contrib" in parts) + name for name in names}
    assert set(TABLE) - tested == set(), "Add a case in tests/compiler/onnx/operators/."


def test_the_manual_lists_the_operators():
    remedy = "Run `python -m tests.compiler.onnx.operator_list`."
    assert operator_list.PAGE.read_text("utf-8") == operator_list.page(), remedy
