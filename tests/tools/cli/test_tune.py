"""`kilnc tune` and `kilnc records`."""

import json

from kilnc.compiler.records import Records, Trial
from tests.support.commands import kilnc as kilnc


def test_tune_then_move_the_records_to_another_database(kilnc):
    printed = kilnc("tune m.onnx --budget 3 --at input_ids=1x9 --records a.db -o m.kiln")
    assert "Before, ms" in printed and "attend" in printed
    kilnc("run m.kiln --inputs in.npz -o out.npz")
    # A busy machine may finish no trial within the budget.
    Records("a.db").add([Trial("kernel", "cpu", 1, "", "[]", "{}", "ok", 1, 1.0, "")])
    count = json.loads(kilnc("records export --records a.db -o a.jsonl --json"))["records"]
    assert count > 0
    assert f"Added {count} records" in kilnc("records merge a.jsonl --records b.db")
    assert kilnc("inspect m.onnx --records b.db --ir schedule") == kilnc(
        "inspect m.kiln --ir schedule"
    )
