"""`python tasks.py demo` or `python tasks.py test`, on any system. Each sets up `.venv` first."""

import argparse
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).parent.resolve()
VENV = ROOT / ".venv"
PROGRAMS = VENV / ("Scripts" if os.name == "nt" else "bin")
# Tests run side by side, where threads that spin would starve one another.
SHARING = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}


def run(line: str, **variables: str) -> None:
    program, *arguments = line.split()
    command = [PROGRAMS / program, *arguments]
    if status := subprocess.call(command, cwd=ROOT, env=os.environ | variables):
        sys.exit(status)


def install(extra: str) -> None:
    """`product` stands for no extra."""
    done = VENV / f".{extra}"
    if done.exists() and done.stat().st_mtime >= (ROOT / "pyproject.toml").stat().st_mtime:
        return
    if not PROGRAMS.exists():
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    run("python -m pip install --quiet --editable ." + f"[{extra}]" * (extra != "product"))
    if extra != "product":
        run("python -m pip uninstall --quiet --yes openvino-telemetry")
    done.touch()


def demo() -> None:
    install("product")
    run("kilnc demo")


def test() -> None:
    install("test")
    for check in "ruff check .", "ruff format --check .", "mypy", "lint-imports --no-cache":
        run(check)
    run("pytest -q -n auto --maxprocesses 4 --dist worksteal", **SHARING)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    tasks = parser.add_subparsers(required=True, metavar="TASK")
    tasks.add_parser("demo", help="Compile a small model and time it.").set_defaults(task=demo)
    tasks.add_parser("test", help="Lint, check types, and test.").set_defaults(task=test)
    (extras := tasks.add_parser("install", help="Install an extra.")).set_defaults(task=install)
    extras.add_argument("extra")
    options = vars(parser.parse_args())
    options.pop("task")(**options)
