"""What every system must provide, asked of this one."""

import gc
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import kilnc
from kilnc.base.files import replacing
from kilnc.base.system import host
from tests.support.models import Builder
from tests.support.processes import python


def test_the_machine_is_described():
    allowed = host.allowed_processors()
    processors = [processor for core in host.cores(allowed) for processor in core]
    assert processors and len(set(processors)) == len(processors) and set(processors) <= allowed
    assert host.cpu_quota() >= 1 and 1 << 20 < host.available_bytes() < 1 << 50
    assert all(size % 1024 == 0 for size in host.cache_bytes().values())


def test_pages_are_zero_and_too_many_are_an_error():
    pages = host.zero_pages(100_000)
    assert pages.shape == (100_000,) and not pages.any() and pages.ctypes.data % 4096 == 0
    assert host.zero_pages(0).size == 0
    for size in 1 << 62, 1 << 64:
        with pytest.raises(MemoryError):
            host.zero_pages(size)


@pytest.mark.parametrize("name", ["plain", "a name with spaces", "Zoë's 模型"])
def test_a_mapped_file_can_be_replaced_and_removed(name, tmp_path):
    (path := tmp_path / name).write_bytes(b"old" * 9000)
    old = host.map_file(path)
    with replacing(path) as file:
        file.write(b"new")
    new = host.map_file(path)
    host.remove(path), host.remove(path), host.evict(old, 0, len(old))
    assert (old[:], new[:], path.exists()) == (b"old" * 9000, b"new", False)
    del old, new
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_the_commands_work_in_a_folder_with_spaces_and_other_letters(tmp_path, monkeypatch):
    (folder := tmp_path / "Zoë Ångström 模型").mkdir()
    monkeypatch.chdir(folder)
    for variable in "KILNC_CACHE_DIR", "TMPDIR":
        monkeypatch.setenv(variable, str(folder))
    monkeypatch.setenv("KILNC_CACHE_MODELS", "1")
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")  # As Windows gives a pipe.
    b, weights = Builder(), np.ones((64, 64), np.float32)
    proto = b.model(b.MatMul(b.input("入力", (8, 64)), weights))
    onnx.save(proto, folder / "模 型.onnx", save_as_external_data=True, location="重み.bin")
    np.savez("é.npz", 入力=weights[:8])

    def run(*arguments):
        done = subprocess.run([sys.executable, "-m", "kilnc", *arguments], capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    for _ in "cold", "warm":
        assert rb"\u6a21 \u578b.kiln" in run("compile", "模 型.onnx", "-o", "模 型.kiln")
    run("tune", "模 型.onnx", "--budget", "1")
    run("inspect", "模 型.kiln", "--html", "é.html")
    run("run", "模 型.kiln", "--inputs", "é.npz", "-o", "ü.npz")
    assert "入力" in Path("é.html").read_text("utf-8")
    assert all((x == 64).all() for x in np.load("ü.npz").values())


def test_a_crash_is_named():
    crash = "import faulthandler; faulthandler._read_null()"
    status = host.spawn([sys.executable, "-c", crash], stderr=subprocess.DEVNULL).wait()
    assert re.match("Segmentation fault|Access violation", host.describe_exit(status))
    assert host.describe_exit(7) == "Exit status 7"


def test_a_lower_priority_shows():
    code = "import psutil; from kilnc.base.system import host; nice = psutil.Process().nice\n"
    assert (
        python(code + "before = nice(); host.lower_priority(); print(nice() != before)") == "True"
    )


def test_nothing_else_in_the_source_names_a_system():
    calls = (
        r"sys\.platform|os\.(name|fork|kill|nice|exec|sched_|register_at)|mmap\.(mmap\(|MA|PROT)"
    )
    named = re.compile(calls + r"|CDLL\(None|WinDLL|pthread_|\"/(proc|sys)/|signal\.SIG|fcntl")
    root = Path(kilnc.__file__).parent
    found = {x.parent for x in root.rglob("*.py") if named.search(x.read_text("utf-8"))}
    assert found == {root / "base/system", root / "api/c_export"}  # Its libraries are for Linux.
