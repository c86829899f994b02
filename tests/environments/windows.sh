#!/usr/bin/env bash
# The whole suite, in Python for Windows under Wine.
source "$(dirname "$0")/common.sh"

PYTHON=$VENV/windows/python # One level up, it would take itself for part of `.venv`.
export WINEPREFIX=$VENV/windows/wine WINEDEBUG=-all LC_ALL=C.UTF-8 WINEPATH=Z:$PYTHON/Library/bin
# Microsoft's own C and C++ libraries, which come with that Python. Wine's crash ONNX Runtime.
export WINEDLLOVERRIDES="ucrtbase,msvcp140,msvcp140_1,vcruntime140,vcruntime140_1=n,b;winedbg.exe=d"
export KMP_AFFINITY=disabled # PyTorch's OpenMP would call a function that Wine lacks.

debian wine wine wine64
CONDA_OVERRIDE_WIN=10 conda "$PYTHON" --platform win-64 "python=$VERSION"
[ -d "$WINEPREFIX" ] || winecfg -v win10 2>/dev/null
install --python "$VENV" --python-platform windows --target "$PYTHON/Lib/site-packages" ".[test]"

# Wheels that are written in Rust import one function that Wine 8 lacks. This forwards it.
if [ ! -f "$PYTHON/bcryptprimitives.dll" ]; then
    debian x86_64-w64-mingw32-ld binutils-mingw-w64-x86-64
    echo "EXPORTS ProcessPrng = advapi32.SystemFunction036" >"$PYTHON/random.def"
    x86_64-w64-mingw32-ld --shared -e 0 -o "$PYTHON/bcryptprimitives.dll" "$PYTHON/random.def"
fi

# With `python` first, the other arguments go to Python and not to pytest.
# Python under Wine can use a pipe as a standard stream, but not every kind of file.
if [ "${1-}" = python ]; then
    wine "$PYTHON/python.exe" "${@:2}" 2> >(cat >&2) | cat
else
    true | (
        trap 'wineserver -k || true' EXIT # A process whose parent died while starting it never runs.
        wine "$PYTHON/python.exe" -m pytest -q -n "$(nproc)" --dist worksteal "$@"
    ) 2>&1 | cat
fi
