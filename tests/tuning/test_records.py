import json
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import kilnc
from kilnc import steps
from kilnc.base.target import host_architecture
from kilnc.compiler.job import Job
from kilnc.compiler.records import Records, Trial, Winner, cpu_key, kernel_key
from kilnc.tuning import export_records, merge_records, tune_kernel
from tests.support.models import Builder
from tests.tuning.tasks import matmul

SCHEDULE = kilnc.Schedule.of(steps.Unroll("c", "j"))
TRIAL = Trial("k", "cpu", 2, "{}", "[]", "{}", "wrong", 0.0, 0.0, "'); DROP TABLE trials; --")


def winner():
    kernel = kilnc.build(matmul(), [])._kernel
    place = cpu_key(kernel.target), kernel.target.threads
    return Winner(kernel_key(kernel.definition), *place, json.dumps(SCHEDULE.to_json()), 0.9)


def database(path, *rows):
    (records := Records(path)).prepare()
    records.add(rows)
    return records.path


def test_a_winner_serves_only_its_own_cpu_and_threads(tmp_path):
    rows = winner(), replace(winner(), cpu="another"), replace(winner(), threads=999)
    for number, row in enumerate(rows):
        built = kilnc.build(matmul(), records=database(tmp_path / str(number), row))
        assert (built.schedule == SCHEDULE) == (number == 0)


def test_the_users_own_records_are_used_unasked_and_may_be_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("KILNC_CACHE_DIR", str(tmp_path / "new"))
    path = database(None, winner())
    assert kilnc.build(matmul()).schedule == SCHEDULE
    path.write_bytes(b"junk" * 999)
    with pytest.warns(kilnc.KilnWarning, match="Compiling without them"):
        assert kilnc.build(matmul()).schedule != SCHEDULE


def test_a_schedule_that_no_longer_applies_is_passed_over(tmp_path):
    stale = replace(winner(), schedule=winner().schedule.replace('"j"', '"gone"'))
    with pytest.warns(kilnc.KilnWarning, match="Ignoring a tuning record"):
        assert kilnc.build(matmul(), records=database(tmp_path / "db", stale)).schedule != SCHEDULE


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_export_and_merge(encoding, tmp_path):
    first, lines = database(tmp_path / "first", TRIAL, winner()), tmp_path / "lines"
    assert export_records(lines, first) == 2
    lines.write_text(lines.read_text("utf-8") + "\n", encoding, newline="\r\n")
    for relative, added in ((0.95, 2), (0.5, 1)):
        other = database(tmp_path / str(relative), replace(winner(), relative=relative))
        assert (merge_records(lines, other), merge_records(lines, other)) == (added, 0)
        assert Records(other).read(Trial) == [TRIAL]
        assert Records(other).read(Winner)[0].relative == min(relative, 0.9)
    with pytest.raises(kilnc.RecordsError, match="would overwrite"):
        export_records(first, first)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("}\n", "\n", "line 1 is not"),
        ('"format": 1', '"format": 2', "Upgrade"),
        ("0.9", '"x"', "line 2"),
    ],
)
def test_a_bad_line_merges_nothing(old, new, message, tmp_path):
    export_records(lines := tmp_path / "lines", database(tmp_path / "first", TRIAL, winner()))
    lines.write_text(lines.read_text("utf-8").replace(old, new))
    with pytest.raises(kilnc.RecordsError, match=message):
        merge_records(lines, tmp_path / "other")
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda content: b"junk" * 999, "not a database"),
        (lambda content: content[:5000], "malformed|damaged"),
        ("PRAGMA application_id = 0", "another program's"),
        ("PRAGMA user_version = 2", "Upgrade kilnc"),
    ],
)
def test_a_database_that_cannot_be_used_is_left_untouched(harm, message, tmp_path):
    path = database(tmp_path / "db", TRIAL, winner())
    if callable(harm):
        path.write_bytes(harm(path.read_bytes()))
    else:
        with closing(sqlite3.connect(path)) as connection:
            connection.execute(harm)
    before = path.read_bytes()
    for use in (tune_kernel, kilnc.build):
        with pytest.raises(kilnc.RecordsError, match=message):
            use(matmul(), records=path)
    assert path.read_bytes() == before and len(list(tmp_path.iterdir())) == 1


def recorded_model():
    """The records in tests/stored/format1-tuned.jsonl are for this model, so it must not change."""
    b = Builder()
    x = b.Conv(b.input("x", (1, 32, 8, 8)), np.ones((32, 32, 3, 3), np.float32), pads=[1] * 4)
    y = b.MatMul(b.input("y", ("n", 64)), np.ones((64, 96), np.float32))
    return b.model(b.Relu(x), b.Gelu(b.Add(y, np.ones(96, np.float32))), b.Softmax("y"))


@pytest.mark.skipif(host_architecture() != "x86_64", reason="the records are for x86-64-v3")
def test_records_of_an_earlier_release_still_match_and_are_applied(tmp_path, monkeypatch):
    """A change to the text that tuning keys hash would silently orphan every user's records."""
    monkeypatch.setattr("kilnc.compiler.records.host_processor", lambda: "an example")
    merge_records(Path(__file__).parents[1] / "stored/format1-tuned.jsonl", tmp_path / "db")
    stored = {row.kernel: json.loads(row.schedule) for row in Records(tmp_path / "db").read(Winner)}

    def decisions(records):
        compiled = Job.of(recorded_model(), target="x86-64-v3", threads=2, records=records).run()
        kernels, choices = compiled.program.kernels.values(), compiled.choices.by_name.items()
        schedules = {kernel_key(kernel.definition): kernel.schedule.to_json() for kernel in kernels}
        return json.loads(json.dumps(schedules)) | {kernel_key(x): y.chosen for x, y in choices}

    assert decisions(tmp_path / "db") == stored
    assert not any(stored.get(key) == untuned for key, untuned in decisions(None).items())
