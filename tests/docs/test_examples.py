"""Each example runs, on small models that are made here."""

import re
import subprocess
from pathlib import Path

import custom_kernel
import image_classification
import int8
import numpy as np
import onnx
import pytest
import sentence_embeddings
import tokenizers
from PIL import Image

import kilnc
from tests.support.models import reference
from tests.support.networks import encoder, reseed, residual_network

WORDS = ["the", "a", "cat", "dog", "sat", "ran", "on", "mat", "far"]


@pytest.fixture
def text_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reseed()
    onnx.save(proto := encoder(1, mask_name="attention_mask"), "m.onnx")
    words = tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "the")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    return proto


OPTIONS = ["--model", "m.onnx", "--tokenizer", "tokenizer.json"]


def test_sentence_embeddings(text_model, capsys):
    sentence_embeddings.main([*OPTIONS, "the cat sat", "a dog ran far", "the cat sat"])
    assert capsys.readouterr().out.startswith("1.00  the cat sat\n0.")


def test_int8(text_model, capsys):
    sentences = np.random.default_rng(0).choice(WORDS, (40, 6))
    Path("sentences.txt").write_text("\n".join(map(" ".join, sentences)))
    int8.main([*OPTIONS, "sentences.txt", "small.onnx"])
    assert 0.98 < float(capsys.readouterr().out.split()[-1]) <= 1
    assert "DequantizeLinear" in {node.op_type for node in onnx.load("small.onnx").graph.node}


def test_image_classification(tmp_path, capsys):
    onnx.save(proto := residual_network(), model := tmp_path / "m.onnx")
    pixels = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    Image.fromarray(pixels).save(photo := tmp_path / "photo.png")
    image_classification.main([str(model), str(photo)])
    (logits,) = reference(proto, {"image": image_classification.read_photo(photo, 12, 12)})
    best, percent = re.search(r"class (\d+), (\d+)%", capsys.readouterr().out).groups()
    assert int(best) == logits.argmax()
    assert int(percent) == pytest.approx(100 * np.exp(logits.max()) / np.exp(logits).sum(), abs=1)


def test_photos_are_normalized_as_for_imagenet(tmp_path):
    Image.new("RGB", (40, 30), (255, 0, 51)).save(photo := tmp_path / "photo.png")
    pixels = image_classification.read_photo(photo, 8, 12)
    assert pixels.shape == (1, 3, 8, 12)
    np.testing.assert_allclose(pixels[0, :, 0, 0], [2.249, -2.036, -0.916], atol=1e-3)


def test_custom_kernel(capsys):
    custom_kernel.main()
    assert float(capsys.readouterr().out.split()[-1]) < 1e-4


def test_the_c_program(text_model, build_c):
    kilnc.export(kilnc.compile(text_model), "out")
    program = build_c(Path(custom_kernel.__file__).with_name("encoder.c").read_text("utf-8"), "out")

    def run(*ids):
        line = [program, "out/model.weights", *map(str, ids)]
        return subprocess.run(line, capture_output=True, text=True, env={})

    feeds = {"input_ids": np.array([[3, 1, 4]]), "attention_mask": np.ones((1, 3), np.int64)}
    expected = reference(text_model, feeds)[0][0, 0, :4]
    np.testing.assert_allclose(np.float32(run(3, 1, 4).stdout.split()), expected, atol=1e-4)
    assert run(3, 99).stderr == "An index that node 'embed' looks up is out of range.\n"
