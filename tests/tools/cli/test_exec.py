"""`kilnc exec` behaves as `python` does."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.sessions import SCALED, saved
from tests.support.systems import IS_WINDOWS, WINE_NOISE

EXEC = ["-m", "kilnc", "exec"]


def run(folder, *arguments):
    paths = os.pathsep.join(filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
        timeout=120,
    )
    return done.returncode, done.stdout, done.stderr.replace(WINE_NOISE, "")


@pytest.mark.parametrize(
    ("program", "end", "status"),
    [
        (["app.py"], "sys.exit(7)", 7),
        (["-m", "app"], "raise KeyError(1)", 1),
        (
            ["app.py"],
            "signal.raise_signal(signal.SIGINT)",
            0xC000013A if IS_WINDOWS else -signal.SIGINT,
        ),
    ],
)
def test_a_program_sees_no_difference(program, end, status, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("mark = 'the environment has its own'")
    (tmp_path / "app.py").write_text(f"""import signal, sitecustomize, sys
print(sys.argv, sys.path, __name__, __file__, sitecustomize.mark, "numpy" in sys.modules)
signal.signal(signal.SIGINT, signal.default_int_handler)
{end}""")
    arguments = [*program, "--help", "--background", "--", "-m", "a b"]
    expected = run(tmp_path, *arguments)
    assert expected[0] == status and run(tmp_path, *EXEC, *arguments) == expected


def test_child_processes_get_kilnc_too(tmp_path):
    saved(SCALED, tmp_path / "m.onnx")
    (tmp_path / "app.py").write_text("""import multiprocessing
from onnxruntime import InferenceSession
def work():
    session = InferenceSession("m.onnx")
    return session.run(None, {"x": [[1, 1, 1]]})[0].tolist(), type(session.model).__name__
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(*pool.apply(work))""")
    assert run(tmp_path, *EXEC, "app.py") == (0, "[[1.0, 2.0, 3.0]] NativeModel\n", "")
    assert run(tmp_path, *EXEC, "--background", "app.py")[1] == "[[1.0, 2.0, 3.0]] NoneType\n"


def test_a_program_is_required(tmp_path):
    status, _, errors = run(tmp_path, *EXEC)
    assert status == 2 and "no program to run" in errors
