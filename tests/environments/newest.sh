#!/usr/bin/env bash
# The suite, on the newest Python that ONNX Runtime has wheels for.
source "$(dirname "$0")/common.sh"

conda "$VENV/python-newest" "python=3.14.*=*_cp314"
"$VENV/bin/uv" venv --quiet --allow-existing --python "$VENV/python-newest" "$VENV/newest"
install --python "$VENV/newest" ".[test,systems]"
"$VENV/newest/bin/pytest" -q -n auto --maxprocesses 4 --dist worksteal "$@"
