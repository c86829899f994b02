"""The reference pages cover the public names."""

import re

import kilnc
from kilnc import steps, te
from tests.docs.pages import DOCS


def undocumented(names, page):
    text = (DOCS / page).read_text("utf-8")
    return [name for name in sorted(names) if not re.search(rf"[`.]{name}[`(]", text)]


def test_the_language_reference_names_every_function_and_step():
    language = te.__all__[: te.__all__.index("Apply")]  # The later names are the compiler's.
    assert {"abs", "where"} <= set(language)
    names = {*language, *steps.__all__} - {"Expr", "Tensor", "Step"}
    assert undocumented(names, "language.md") == []


def test_the_usage_page_names_every_error():
    errors = [name for name in kilnc.__all__ if name.endswith("Error")]
    assert "ModelError" in errors
    assert undocumented(errors, "usage.md") == []
