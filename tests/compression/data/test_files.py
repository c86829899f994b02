"""Folders and tables, as people save them."""

import json
import os
from contextlib import suppress

import numpy as np
import onnx
import pytest
import soundfile
from PIL import Image

import kilnc
from kilnc.compiler.onnx import read_source
from kilnc.compression.data.files import FileOptions
from kilnc.compression.data.labels import number_labels
from kilnc.compression.data.reader import read_samples
from kilnc.compression.data.signature import Signature
from kilnc.compression.data.tables import open_table
from tests.compression.helpers import RESNET, dense
from tests.support import commands
from tests.support.decoders import write_folder
from tests.support.models import Builder
from tests.support.networks import residual_network, weight

command = commands.kilnc
PIXELS = np.random.default_rng(0).integers(256, size=(12, 12, 3), dtype=np.uint8)
TEXTS = ['He said "no", twice; loudly', "naïve café"]


def planes(image):
    return np.float32(image).transpose(2, 0, 1) / 255


def read(path, proto=RESNET, processor=planes, **options):
    signature = Signature.of_source(read_source(proto))
    return list(read_samples(path, signature, FileOptions(processor, **options)))


def save_photos(folder, names):
    for number, name in enumerate(names):
        (path := folder / name).parent.mkdir(exist_ok=True, parents=True)
        Image.fromarray(np.roll(PIXELS, number)).save(path)
    return folder


def test_photos_of_every_kind_read_as_a_viewer_shows_them(tmp_path):
    image, exif = Image.fromarray(PIXELS), Image.Exif()
    exif[0x0112], grey = 6, image.convert("L")
    image.rotate(90).save(tmp_path / "a.PNG", exif=exif)
    image.convert("CMYK").save(tmp_path / "b.tiff")
    grey.save(tmp_path / "c.png")
    Image.fromarray(np.uint16(grey) * 257).save(tmp_path / "d.png")
    Image.new("RGBA", (12, 12)).save(tmp_path / "e.png")
    expected = [image, image, grey.convert("RGB"), grey.convert("RGB"), np.full((12, 12, 3), 255)]
    for batch, shown in zip(read(tmp_path), expected, strict=True):
        np.testing.assert_allclose(batch.feeds["image"][0], planes(shown), atol=0.005)


def test_stray_and_damaged_files_are_named_and_left_out(tmp_path):
    save_photos(tmp_path, ["a.jpg", "b.jpg", ".thumbnails/a.jpg"])
    for name in (".DS_Store", "._a.jpg", "notes.docx", "broken.jpg"):
        (tmp_path / name).write_text("?")
    with suppress(OSError):  # Windows allows few users to.
        (tmp_path / "loop").symlink_to(tmp_path)
    with pytest.warns(kilnc.KilnWarning) as caught:
        assert [x.place for x in read(tmp_path)] == [str(tmp_path / f"{x}.jpg") for x in "ab"]
    assert ["notes.docx" in str(caught[0].message), "broken.jpg" in str(caught[1].message)] == [
        True
    ] * 2


def test_a_folder_that_cannot_be_used_says_why(tmp_path):
    with pytest.raises(kilnc.InputError, match="no images or sounds"):
        read(tmp_path)
    (tmp_path / "a.jpg").write_text("?")
    with pytest.raises(kilnc.InputError, match=r"Cannot read .*a\.jpg"):
        read(tmp_path)
    save_photos(tmp_path, ["a.jpg"])
    with pytest.raises(kilnc.InputError, match="Set `processor`"):
        read(tmp_path, processor=None)
    with pytest.raises(kilnc.InputError, match=r"fails on .*a\.jpg: ZeroDivisionError"):
        read(tmp_path, processor=lambda image: 1 / 0)
    with pytest.raises(kilnc.InputError, match=r"does not fit the model, in .*a\.jpg"):
        read(tmp_path, processor=lambda image: planes(image)[:, 1:])


def test_a_fixed_batch_is_filled_and_a_large_folder_is_sampled(tmp_path):
    save_photos(tmp_path, [f"{number % 2}/{number}.png" for number in range(9)])
    with pytest.warns(kilnc.KilnWarning, match="last 1 samples"):
        first, second = read(tmp_path, residual_network(batch=4))
    assert first.feeds["image"].shape == (4, 3, 12, 12) and list(second.labels) == [0, 1, 1, 1]
    assert len(read(tmp_path, max_samples=3)) == 3


@pytest.mark.parametrize(
    ("names", "any_number", "expected"),
    [
        (["2", "0"], False, [2, 0]),
        (["2023", "2024"], False, None),
        (["3", "1", "2"], False, [2, 0, 1]),
        (["3.5", "1"], True, [3.5, 1]),
        (["Dog", "cat", ""], False, [0, 2, -1]),
        (["z", "y", "x"], False, [2, 1, 0]),
        (["z", "y"], False, None),
    ],
)
def test_labels_are_numbered_only_if_they_fit_the_classes(names, any_number, expected):
    numbers = number_labels(names, 3, lambda: {"dog": 0, "cat": 2}, any_number)
    assert (numbers and [numbers[name] for name in names]) == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n"He said ""no"", twice; loudly",1\nnaïve café,0\n'),
        (
            "a.CSV",
            '\ufeffID;Text ;LABEL;\r\n1;"He said ""no"", twice; loudly";1;\r\n'
            ";;;\r\n2;naïve café;0;",
        ),
        ("a.tsv", 'label\treview\n1\t"He said ""no"", twice; loudly"\n0\tnaïve café\n\n'),
        ("a.tsv", f"sentence\tlabel\n{TEXTS[0]}\t1\n{TEXTS[1]}\t0\n"),
        (
            "a.jsonl",
            "\n\n".join(json.dumps({"text": x, "label": 1 - n}) for n, x in enumerate(TEXTS)),
        ),
    ],
)
def test_tables_as_they_are_saved(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    items = open_table(tmp_path / name, [], None).items()
    assert [(item.open(), item.label) for item in items] == list(zip(TEXTS, "10", strict=True))


def test_a_quotation_mark_does_not_swallow_lines(tmp_path):
    (path := tmp_path / "a.tsv").write_text('a\tb\n"one\tx\ntwo" more\ty\n')
    pairs = [item.open() for item in open_table(path, ["A", "b"], None).items()]
    assert pairs == [('"one', "x"), ('two" more', "y")]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", b"a,b\n1,2", {}, "names the columns 'a', 'b'"),
        ("a.csv", b"text,b\n1,2", {"column": "txet"}, "Did you mean 'text'"),
        ("a.csv", b"text,b\n1,2\n1,2,3", {}, "line 3. It has 3 cells"),
        ("a.csv", b'text,b\n"1,2\n', {}, "line 2"),
        ("a.csv", b"text,b\n1,yes", {"label_column": "b"}, "neither numbers nor"),
        ("a.csv", b"My reviews\ntext\ngood", {}, "names the columns 'My reviews'"),
        ("a.csv", b"text\n", {}, "no samples"),
        ("a.tsv", "text\né".encode("utf-16"), {}, "not in UTF-8"),
        ("a.jsonl", b'{"text": 1}\n{"text"', {}, "line 2, is not"),
        ("a.jsonl", b'{"text": 1}\n{"b": 1}', {}, "line 2, has no 'text'"),
        ("a.xlsx", b"PK", {}, "Save it as"),
    ],
)
def test_a_bad_table_is_refused_by_name(name, content, options, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(kilnc.InputError, match=message) as raised:
        read(tmp_path / name, **options)
    assert name in str(raised.value)


def test_hugging_face_processors(tmp_path):
    def configured(**settings):
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
        return tmp_path

    photos = save_photos(tmp_path / "photos", ["Tench/a.png"])
    (tmp_path / "config.json").write_text('{"id2label": {"7": "tench, Tinca tinca"}}')
    folder = configured(image_processor_type="ViTImageProcessor", size=12)
    (batch,) = read(photos, processor=folder)
    np.testing.assert_allclose(batch.feeds["image"][0], planes(PIXELS) * 2 - 1, atol=1e-6)
    assert list(batch.labels) == [7]

    (sounds := tmp_path / "sounds").mkdir()
    soundfile.write(sounds / "a.wav", np.full((4410, 2), [0.5, 0]), 44100)
    folder = configured(feature_extractor_type="Wav2Vec2FeatureExtractor", do_normalize=False)
    (batch,) = read(sounds, dense(weight(1600, 2), "n"), folder)
    assert batch.feeds["x"][0, 800] == pytest.approx(0.25, abs=1e-3)


def test_texts_are_padded_and_cut_to_a_fixed_length(tmp_path):
    b = Builder()
    ids, mask = (b.input(name, (2, 4), np.int64) for name in ("input_ids", "attention_mask"))
    write_folder(tmp_path, b.model(b.Mul(ids, mask)))
    (tmp_path / "tokenizer_config.json").write_text('{"pad_token": "<end>"}')
    (tmp_path / "a.txt").write_text("ab\n\nabcdef\n")
    (batch,) = read(tmp_path / "a.txt", tmp_path / "model.onnx", None)
    assert batch.feeds["attention_mask"].tolist() == [[1, 1, 0, 0], [1] * 4]
    assert batch.names[1].endswith("a.txt, line 3")


def test_every_command_takes_a_folder(command, tmp_path):
    run = command
    save_photos(tmp_path / "photos", [f"{number}.png" for number in range(6)])
    onnx.save(RESNET, "m.onnx")
    (tmp_path / "mine.py").write_text("import numpy\ndef feeds(x): return numpy.float32(x).T / 99")
    data = "--data photos --processor mine.py:feeds"
    printed = run(f"compress m.onnx {data} -o small.kiln")
    assert (
        "On all 6 samples, which also calibrated" in printed
        and f"worst is photos{os.sep}" in printed
    )
    assert "Conv" in run(f"track m.onnx small.onnx {data}")
    assert "On inputs from photos" in run(f"bench small.kiln {data} --rounds 1")
    assert "On made-up inputs" in run("bench small.kiln --rounds 1")
    for flags, origin in (data, "inputs from photos"), ("", "made-up inputs"):
        run(f"inspect small.onnx --html page.html --original m.onnx {flags}")
        assert (tmp_path / "page.html").read_text("utf-8").count(f"on {origin}") == 2
