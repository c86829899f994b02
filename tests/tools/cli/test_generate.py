"""`kilnc generate`, and the flags for state and narrow weights."""

from pathlib import Path

from kilnc import TextGenerator, load
from tests.support.commands import kilnc  # noqa: F401
from tests.support.decoders import decoder, write_folder


def test_from_a_float_model_to_text(kilnc):  # noqa: F811
    write_folder(Path("folder"), decoder(layers=1), encoding="utf-8")
    Path("text.txt").write_text("Some text to calibrate on. " * 9)
    kilnc("compress folder/model.onnx --weights INT4 --data text.txt -o folder/small.onnx")
    kilnc("compile folder/small.onnx --state auto --last-position logits -o folder/small.kiln")
    assert len(load("folder/small.kiln").state) == 2
    generator = TextGenerator("folder/small.onnx")
    for flag, prompt in ("--raw", "Hi"), ("", [{"role": "user", "content": "Hi"}]):
        printed = kilnc(f"generate folder/small.kiln --prompt Hi --max-tokens 9 {flag}")
        assert printed == "".join(generator.generate(prompt, 9)) + "\n"
    assert "INPUT=OUTPUT" in kilnc("compile folder/small.onnx --state past -o x.kiln", 2)
