"""Run this to rewrite the list in docs/operators.md from the operator table."""

import textwrap
from pathlib import Path

from onnx import defs

from kilnc.compiler.onnx.functions import is_function
from kilnc.compiler.onnx.table import MICROSOFT, TABLE

PAGE = Path(__file__).parents[3] / "docs/operators.md"
START, END = "<!-- Written by `python -m tests.compiler.onnx.operator_list`. -->\n", "\n## Limits"


def page():
    others = [x for x in defs.get_all_schemas() if not x.domain and x.name not in TABLE]
    standard = [name for name in TABLE if defs.has(name)]
    lists = {
        "Compiled directly": standard,
        "Compiled by inlining ONNX's function definitions": [
            x.name for x in others if is_function(x)
        ],
        "[ONNX Runtime's own](#onnx-runtimes-operators)": [
            name.removeprefix(f"{MICROSOFT}.") for name in TABLE if name not in standard
        ],
        "Left to [other backends](backends.md)": [x.name for x in others if not is_function(x)],
    }
    paragraphs = (
        textwrap.fill(f"{title}: {', '.join(f'`{name}`' for name in sorted(names))}.", 100)
        for title, names in lists.items()
    )
    text = PAGE.read_text("utf-8")
    lists_text = "\n\n".join(paragraphs)
    return f"{text.partition(START)[0]}{START}\n{lists_text}\n{END}{text.partition(END)[2]}"


if __name__ == "__main__":
    PAGE.write_text(page())
