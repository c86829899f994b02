"""The layer for macOS, against a mock of libSystem and against Apple's own headers."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import kilnc
from kilnc.base.system import host, macos
from kilnc.base.system.interface import C_FUNCTIONS, MONITOR_WORDS
from kilnc.base.system.macos import MacOS
from kilnc.compiler.codegen import machine
from kilnc.runtime.native.loader import system_code
from tests.base.system.mock_macos import M1, M4, LibSystem
from tests.support.networks import encoder
from tests.support.objects import imports_of

needs_linux = pytest.mark.skipif(host.name != "linux", reason="the mock of macOS runs on Linux")


def mac(facts):
    (system := MacOS()).libc = LibSystem(facts)
    return system


def test_features_caches_and_cores_come_from_sysctl():
    old, new = mac(M1), mac(M4)
    assert old.features("aarch64") == {"dotprod"}
    assert new.features("aarch64") == {"dotprod", "i8mm", "bf16"}
    assert old.cache_bytes() == {1: 128 << 10, 2: 3 << 20, 3: 12 << 20}
    assert old.cores(frozenset(range(8))) == [[0], [1], [2], [3]]
    assert (old.processor().name, old.available_bytes()) == ("Apple M1", 16 << 30)


def test_a_release_without_those_keys_gets_safe_answers():
    system = mac({})
    assert system.features("aarch64") == set() and not any(system.cache_bytes().values())
    assert system.cores(frozenset(range(2))) == [[0], [1]]
    assert system.available_bytes() == float("inf")


@needs_linux
def test_a_file_from_here_runs_there_on_pages_of_16_kb(tmp_path):
    onnx.save(proto := encoder(1), tmp_path / "m.onnx")
    kilnc.compile(proto).save(path := tmp_path / "m.kiln")
    line = [sys.executable, "-m", "tests.base.system.mock_macos", path]
    done = subprocess.run(line, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert (done.returncode, done.stdout) == (0, "All is well.\n"), done.stderr


@pytest.mark.skipif(not importlib.util.find_spec("ziglang"), reason="needs the extra `systems`")
def test_every_call_and_constant_is_in_apples_headers_and_library(tmp_path):
    """Zig carries those headers and libSystem's symbols, and so can link a program for a Mac."""
    machine._start_llvm()
    imported = imports_of(system_code(MacOS(), "aarch64"))
    sources = (
        Path(macos.__file__).with_name(x).read_text("utf-8") for x in ("macos.py", "posix.py")
    )
    called = set(re.findall(r"libc\.(\w+)", "".join(sources)))
    rounding = {"roundeven", "roundevenf"}  # Arm has an instruction, so these are never imported.
    names = imported | called | set(C_FUNCTIONS) - rounding
    assert {"clock_gettime_nsec_np", "pthread_create", "sysctlbyname", "mprotect"} <= names
    clocks = re.findall(r"\(i32 (\d+)\)  ; (CLOCK_\w+)", MacOS().definitions())
    facts = [f"{number} == {name}" for number, name in clocks]
    facts += [f"sizeof(pthread_{x}_t) <= {MONITOR_WORDS * 4}" for x in ("mutex", "cond", "attr")]
    facts += ["sizeof(pthread_t) == 8", "(PROT_READ | PROT_EXEC) == 5", "PROT_READ == 1"]
    headers = "math pthread stdlib string time unistd sys/mman sys/sysctl malloc/malloc"
    (tmp_path / "check.c").write_text(
        "".join(f"#include <{name}.h>\n" for name in [*headers.split(), "libkern/OSCacheControl"])
        + "".join(f'_Static_assert({fact}, "");\n' for fact in facts)
        + f"void *volatile used[] = {{{', '.join(sorted(names))}}};\n"
        + "int main(int count, char **words) { return !used[count]; }\n"
    )
    line = [sys.executable, "-m", "ziglang", "cc", "-target", "aarch64-macos", "check.c"]
    environment = os.environ | {"ZIG_GLOBAL_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert len(clocks) == 2 and done.returncode == 0, done.stderr
