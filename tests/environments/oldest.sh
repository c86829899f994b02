#!/usr/bin/env bash
# The suite, with the lowest versions that pyproject.toml allows.
source "$(dirname "$0")/common.sh"

# lowest NAME EXTRAS: the test tools come afterwards, at their newest.
lowest() {
    "$VENV/bin/uv" venv --quiet --allow-existing --seed --python "$VENV/python-oldest" "$VENV/$1"
    install --python "$VENV/$1" --resolution lowest-direct -r pyproject.toml "${@:2}"
    install --python "$VENV/$1" ".[pytest]" onnxruntime
}

conda "$VENV/python-oldest" python=3.11
"$VENV/bin/uv" venv --quiet --allow-existing --python "$VENV/python-oldest" "$VENV/oracle"
install --python "$VENV/oracle" "onnxruntime>=1.32" ml-dtypes
export ORACLE_PYTHON=$VENV/oracle/bin/python

# transformers forces newer versions of some packages, so the tests of those run without it first.
lowest oldest-plain --extra generate
"$VENV/oldest-plain/bin/pytest" -q tests/compiler/onnx/test_hub.py tests/api/test_generation.py

lowest oldest --extra={backends,cluster,cuda,data,generate,torch,tune}
install --python "$VENV/oldest" nvidia-cuda-nvcc
"$VENV/oldest/bin/pytest" -q -n auto --maxprocesses 4 --dist worksteal "$@"
