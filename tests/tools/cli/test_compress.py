"""`kilnc compress` and `kilnc track`."""

import json
import re

from kilnc.compression.config.methods import QUANTIZER
from tests.support.commands import kilnc as kilnc


def test_compress_then_track_then_apply_the_plan(kilnc, tmp_path):
    printed = kilnc("compress m.onnx --data in.npz -o small.onnx")
    assert "Latency" in printed and "Wrote small.onnx and small.plan.json" in printed
    assert "MatMul" in kilnc("track m.onnx small.onnx --data in.npz --top 2")
    assert "reference" in kilnc("bench small.onnx --inputs in.npz --vs onnxruntime --rounds 1")
    report = json.loads(kilnc("compress m.onnx --plan small.plan.json -o again.onnx --json"))
    assert (report["quantized_nodes"], report["plan"]) == (6, None)
    assert (tmp_path / "again.onnx").read_bytes() == (tmp_path / "small.onnx").read_bytes()


def test_explain_needs_no_data_and_knows_a_plugin(kilnc, tmp_path, monkeypatch):
    monkeypatch.setitem(vars(QUANTIZER), "methods", dict(QUANTIZER.methods))
    plugin = "import kilnc\nkilnc.register_method('quantizer', 'unit')(lambda seen: (-1, 1))"
    (tmp_path / "mine.py").write_text(plugin)
    (tmp_path / "c.yaml").write_text("- methods: {weight: unit}")
    printed = kilnc("compress m.onnx --explain --config c.yaml --plugin mine.py")
    assert re.search(r"weight +calibrate +unit +c.yaml, strategy 1", printed)


def test_a_missed_budget_exits_with_1_and_writes_nothing(kilnc, tmp_path):
    (tmp_path / "mine.py").write_text("def score(outputs, labels): return 0.5")
    line = "compress m.onnx --data in.npz -o small.onnx --metric mine.py:score --max-drop"
    assert "reached was 0.00, from 50.00" in kilnc(f"{line} -1", status=1)
    assert not list(tmp_path.glob("small*"))
    assert "1 held-out samples" in kilnc(f"{line} 0")


def test_every_command_takes_a_table_and_says_where_its_inputs_came_from(kilnc, tmp_path):
    (tmp_path / "a.csv").write_text("id;review\n" + "1;good film\n2;a dull one\n" * 2)
    (tmp_path / "mine.py").write_text(
        "from tests.support.networks import tokens\ndef feeds(text): return tokens(1, len(text))"
    )
    data = "--data a.csv --column review --processor mine.py:feeds"
    assert "The worst is a.csv, line" in kilnc(f"compress m.onnx {data} -o small.onnx")
    assert "MatMul" in kilnc(f"track m.onnx small.onnx {data}")
    for command in "bench m.onnx --rounds 1", "inspect m.onnx --profile":
        assert "inputs from a.csv" in kilnc(f"{command} {data}")
        assert "made-up inputs" in kilnc(command)
    kilnc("inspect m.onnx --html page.html")
    assert "made-up inputs" in (tmp_path / "page.html").read_text("utf-8")
