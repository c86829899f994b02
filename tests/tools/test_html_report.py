"""The page of `kilnc inspect --html`, as a browser reads it."""

import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import pytest

from kilnc import compile, compress
from kilnc.base.target import find_target
from kilnc.compiler.records import Records, Trial, cpu_key
from kilnc.tools.html_report.markup import tag
from tests.support.commands import kilnc as kilnc
from tests.support.models import Builder
from tests.support.networks import images, residual_network, weight

NASTY = "</title></pre></svg><script>document.title=1</script><img src=x onerror='a'>\"&amp;"
BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, name, attributes):
        self.tags.append((name, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def values(self, key, of=None):
        return [own[key] for name, own in self.tags if key in own and of in (None, name)]


@pytest.fixture
def mixed(kilnc):
    b = Builder()
    x = b.Relu(b.MatMul(b.input(NASTY, (NASTY, 64)), weight(64, 64), name=NASTY))
    y = b.SampleOp(x, domain="com.microsoft", name=f"{NASTY}2")
    onnx.save(b.model(b.Add(b.MatMul(y, weight(64, 64)), x)), "&amp;'b'.onnx")
    kilnc("inspect &amp;'b'.onnx --html page.html")
    return Path("page.html").absolute()


def check(page):
    assert NASTY in page.text and "&amp;'b'.onnx" in page.text
    assert not {"script", "img", "link", "iframe"} & {name for name, _ in page.tags}
    assert page.values("id", "section") == ["graph", "roofline", "profile", "kernels"]
    assert {link.removeprefix("#") for link in page.values("href")} <= set(page.values("id"))
    rows = [style for style in page.values("class", "circle") if style != "dot"]
    assert rows == ["tensor", "native", "onnxruntime", "native", "tensor"]
    assert page.values("class", "path") == ["edge"] * 5
    assert len(re.findall(r"Loops.*?for .*?Schedule", page.text, re.DOTALL)) == 2


def test_text_is_escaped_in_attributes_and_contents_but_markup_is_not():
    page = Page(str(tag("p", [tag("b", NASTY), "\x1b"], title=NASTY)))
    assert page.tags == [("p", {"title": NASTY}), ("b", {})]
    assert page.text == NASTY + r"\x1b"


def test_the_page_stands_alone_and_names_stay_text(mixed):
    check(Page(mixed.read_text("utf-8")))


@pytest.mark.skipif(not BROWSER, reason="Chromium is not installed")
def test_a_browser_builds_the_same_page(mixed, tmp_path):
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    line = [BROWSER, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}/user"]
    environment = os.environ | {"TMPDIR": "/tmp"}  # Its socket needs a short path.
    done = subprocess.run(
        [*line, mixed.as_uri()], capture_output=True, text=True, timeout=120, env=environment
    )
    check(Page(done.stdout))


def test_tuning_curves_and_compression_error_show_where_they_exist(kilnc):
    onnx.save(proto := residual_network(1), "float.onnx")
    compress(proto, images(8)).save("int8.onnx")
    np.savez("in.npz", **images(1))
    (model := compile("int8.onnx")).save("int8.kiln")
    (records := Records("db")).prepare()
    cpu = cpu_key(find_target(model.variant["target"]))
    place = model.variant["kernels"][1]["key"], cpu, model.threads, ""
    records.add(Trial(*place, str(time), "", "ok", 1, time, "") for time in (1.5, 0.875, 7))

    kilnc("inspect int8.onnx --html a.html --original float.onnx --inputs in.npz --records db")
    page = Page(Path("a.html").read_text("utf-8"))
    assert {"tuning", "compression"} < set(page.values("id", "section"))
    assert "0.875" in page.text and re.search(r"headGemm\d\.\de[-+]0", page.text)
    kilnc("inspect int8.kiln --html b.html --records db")
    assert re.search("0.875.*keeps only schedules", Path("b.html").read_text("utf-8"), re.DOTALL)
    assert "overwrite" in kilnc("inspect int8.kiln --html int8.kiln", status=2)
