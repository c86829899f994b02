import os
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from kilnc.base import target
from kilnc.base.errors import KilnError
from kilnc.compiler import cache
from kilnc.compiler.codegen import machine
from kilnc.measure import profile, timer
from tests.support import emulation
from tests.support.systems import CAN_EXPORT, IS_X86, needs_export, needs_x86

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

os.environ["KILNC_VERIFY"] = "1"
os.environ["KILNC_CACHE_MODELS"] = "0"  # Many tests change the compiler between two compiles.

if IS_X86:
    LEVELS = ["x86-64-v2", "x86-64-v3", "x86-64-v4", "portable"]
    BFLOAT16_LEVELS = ["x86-64-v4-bf16", "x86-64-v4-amx"]
    DOT_LEVELS = ["x86-64-v3-vnni", "x86-64-v4-vnni", "x86-64-v4-amx"]
else:
    LEVELS, BFLOAT16_LEVELS = ["aarch64"], ["aarch64-bf16"]
    DOT_LEVELS = ["aarch64-dot", "aarch64-i8mm"]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Many tests export a library, or name an x86 level or the emulated GPU, which is x86 code."""
    try:
        return (yield)
    except (AssertionError, KilnError) as error:
        if not CAN_EXPORT and "Exporting needs a linker" in str(error):
            pytest.skip(needs_export.kwargs["reason"])
        if not IS_X86 and re.search("(lacks|compiled for) x86_64", str(error)):
            pytest.skip(needs_x86.kwargs["reason"])
        raise


@pytest.fixture(autouse=True)
def brief_benchmarks(monkeypatch):
    """No test depends on how long a model is timed."""
    monkeypatch.setattr(timer, "_ROUND_SECONDS", 0.005)
    monkeypatch.setattr(timer, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(profile, "_SECONDS", 0.05)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["KILNC_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    # Tuners take turns by a lock in this folder, and parallel tests would wait for one another.
    os.environ["TMPDIR"] = tempfile.tempdir = str(tmp_path_factory.mktemp("temporary"))
    os.environ.pop("KILNC_NUM_THREADS", None)


def _runnable(name, monkeypatch):
    """Where a target cannot run, its schedules and its IR still do: LLVM splits 16-lane vectors for
    the instructions that this machine has, and dot instructions are emulated."""
    if not target.find_target(name).missing_features():
        return name
    if not IS_X86:
        pytest.skip(f"this CPU lacks {name}")
    host, prepare = target.find_target(), machine._prepared

    def prepare_for_host(module, wanted, optimize):
        if wanted.name == name:
            return prepare(emulation.emulated(str(module)), host, optimize)
        return prepare(module, wanted, optimize)

    wanted = target.find_target(name).features
    missing_features = target.missing_features
    monkeypatch.setattr(machine, "_prepared", prepare_for_host)
    monkeypatch.setattr(cache, "_compiler_fingerprint", lambda: "emulated")
    # "host" must still mean what it did, so it comes first.
    monkeypatch.setattr(target, "LEVELS", sorted(target.LEVELS, key=lambda one: one.name == name))
    monkeypatch.setattr(
        target,
        "missing_features",
        lambda needed: [] if needed == wanted else missing_features(needed),
    )
    return name


@pytest.fixture(params=LEVELS)
def level(request, monkeypatch):
    return _runnable(request.param, monkeypatch)


def _with_matrix_unit(name, monkeypatch):
    yield _runnable(name, monkeypatch)
    faults, emulation.UNIT.faults = emulation.UNIT.faults, []
    assert not faults
    assert not emulation.UNIT.tiles_of, "a thread was left holding tiles"


@pytest.fixture(params=BFLOAT16_LEVELS)
def bfloat16_level(request, monkeypatch):
    yield from _with_matrix_unit(request.param, monkeypatch)


@pytest.fixture(params=LEVELS + DOT_LEVELS)
def integer_level(request, monkeypatch):
    yield from _with_matrix_unit(request.param, monkeypatch)


@pytest.fixture
def build_c(tmp_path):
    """From a program's text and an exported folder, to the program."""
    if not CAN_EXPORT:
        pytest.skip(needs_export.kwargs["reason"])

    def build(text, folder, name="model"):
        folder, program = Path(folder).absolute(), tmp_path / "program"
        flags = "-x c - -std=gnu11 -trigraphs -Wall -Wextra -Werror -pthread"
        paths = [f"-I{folder}", f"-L{folder}", f"-Wl,-rpath,{folder}", f"-l{name}"]
        subprocess.run(
            ["cc", *flags.split(), *paths, "-o", program], input=text.encode(), check=True
        )
        return program

    return build


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.stats.get("skipped", ())
    for reason, count in Counter(report.longrepr[2] for report in reports).most_common():
        terminalreporter.write_line(f"{count} skipped: {reason.removeprefix('Skipped: ')}")
