"""`kilnc compile` when it is killed, or the disk is full."""

import os
import subprocess
import sys
import time

import onnx
import pytest

import kilnc
from tests.support.models import assert_close, reference
from tests.support.networks import encoder, tokens
from tests.support.processes import python
from tests.support.systems import KILLED


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    onnx.save(encoder(1), path := tmp_path_factory.mktemp("model") / "m.onnx")
    return path


def compiling(path, folder, *options, **popen):
    line = [sys.executable, "-m", "kilnc", "compile", path, "-o", folder / "m.kiln", *options]
    line += ["--shape", "mask=2x9"]
    environment = os.environ | {"KILNC_CACHE_DIR": str(folder / "cache")}
    return subprocess.Popen(line, env=environment, stderr=subprocess.PIPE, text=True, **popen)


def assert_right(path, folder):
    feeds = tokens(2, 9)
    (ours,) = kilnc.load(folder / "m.kiln").run(feeds).values()
    assert_close(ours, *reference(onnx.load(path), feeds))


def test_a_killed_compile_harms_neither_its_output_nor_two_that_follow_at_once(path, tmp_path):
    (tmp_path / "m.kiln").write_bytes(b"precious")
    victim = compiling(path, tmp_path)
    while not list(tmp_path.glob("cache/kernels/*/*")) and victim.poll() is None:
        time.sleep(0.005)
    victim.kill()
    victim.communicate()
    assert victim.returncode == KILLED and (tmp_path / "m.kiln").read_bytes() == b"precious"
    both = [compiling(path, tmp_path) for _ in range(2)]
    assert [(one.communicate()[1], one.returncode) for one in both] == [("", 0)] * 2
    assert_right(path, tmp_path)


def test_a_full_disk_leaves_no_half_written_file(path, tmp_path):
    code = """if True:
        import errno, io, os, pathlib, sys
        from kilnc.tools.cli import main
        os.environ["KILNC_CACHE_DIR"] = sys.argv[2] + "/cache"
        class Small(io.FileIO):
            def write(self, data):
                if super().write(data[: 2500 - self.tell()]) < len(data):
                    raise OSError(errno.EFBIG, "File too large")
                return len(data)
        if os.name == "posix":
            import resource
            resource.setrlimit(resource.RLIMIT_FSIZE, (2500, 2500))
        else:
            opens = pathlib.Path.open
            pathlib.Path.open = lambda path, mode="r", *rest, **options: (
                Small(path, "x") if mode == "xb" else opens(path, mode, *rest, **options)
            )
        sys.stderr = sys.stdout
        try:
            main(["compile", sys.argv[1], "-o", sys.argv[2] + "/m.kiln", "--shape", "mask=2x9"])
        except SystemExit as end:
            print(end.code)
    """
    (tmp_path / "m.kiln").write_bytes(b"precious")
    assert python(code, path, tmp_path).endswith("m.kiln: File too large.\n2")
    assert (tmp_path / "m.kiln").read_bytes() == b"precious" and not list(tmp_path.rglob("*.part"))
    assert compiling(path, tmp_path).communicate()[1] == ""
    assert_right(path, tmp_path)
