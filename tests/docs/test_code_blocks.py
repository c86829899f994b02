"""The manual's commands and programs run, and print what the pages show.

A `console` block is a transcript. A `python` block runs if a `text` block with its output follows.
In the tutorial, every `python` block runs.
"""

import itertools
import re
import shlex
import shutil

import pytest
import small_models

import kilnc
from kilnc.tools import cli
from tests.docs.pages import DOCS, PAGES, code_blocks
from tests.support.systems import CAN_EXPORT

# The transcript in tuning.md is left out: it takes its whole budget, and depends on timings.
RUNNABLE = """architecture backends compression deployment formats kernels language pruning reorders
targets usage"""


def run_command(line):
    """Runs `kilnc ...` in this process, and requires it to succeed."""
    with pytest.raises(SystemExit) as exit_:
        cli.main(shlex.split(line, comments=True)[1:])
    assert exit_.value.code == 0, line


def matches(shown, printed):
    """`...` matches anything. So do column widths, errors and code sizes, which vary by CPU."""

    def normalized(text):
        return " ".join(re.sub(r"─+|\d\.\de-\d\d|[\d.]+ MB", "_", text).split())

    pattern = ".*".join(re.escape(part.strip()) for part in normalized(shown).split("..."))
    return re.fullmatch(pattern, normalized(printed)) is not None


def check_transcript(transcript, capsys):
    for entry in re.split(r"^\$ ", transcript, flags=re.MULTILINE)[1:]:
        line, _, shown = entry.partition("\n")
        if line.startswith("python examples/small_models.py"):
            continue  # The test has run it already.
        if "aarch64" in line and not shutil.which("aarch64-linux-gnu-gcc"):
            continue
        if line.startswith("kilnc export") and not CAN_EXPORT:
            continue
        run_command(line)
        printed = capsys.readouterr()
        warned = re.sub(r"warning: .* is no faster .*\n", "", printed.err)  # A busy host decides.
        assert matches(shown, warned + printed.out), f"{line}\n{printed.err}{printed.out}"


@pytest.mark.parametrize("name", RUNNABLE.split())
def test_a_page_prints_what_it_shows(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    small_models.main()
    if name == "formats":
        kilnc.compile("model.onnx").save("model.kiln")
    blocks, variables, checked = code_blocks(DOCS / f"{name}.md"), {}, 0
    for (language, code), (next_language, shown) in itertools.pairwise([*blocks, ("", "")]):
        has_output = next_language == "text"
        if language == "console":
            check_transcript(code, capsys)
            checked += 1
        elif language == "python" and (has_output or name == "kernels"):
            exec(code, variables)
            assert capsys.readouterr().out == (shown if has_output else "")
            checked += 1
    assert checked


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_use_only_flags_that_exist(page):
    for language, code in code_blocks(page):
        if language in ("sh", "console"):
            for arguments in re.findall(r"^(?:\$ )?kilnc ([^#\n]*)", code, re.MULTILINE):
                own = arguments.partition("app.py")[0]  # The rest is that program's.
                run_command(f"kilnc {own} --help")
