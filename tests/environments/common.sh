# For the scripts beside this one, which each run tests in an environment under `.venv`.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

VENV=$PWD/.venv
VERSION=$("$VENV/bin/python" -c 'import sys; print(*sys.version_info[:2], sep=".")')
unset PYTHONDONTWRITEBYTECODE # Emulated Pythons compile slowly.
export UV_SYSTEM_CERTS=1

# debian PROGRAM PACKAGE...: installs the packages unless the program is there.
debian() {
    command -v "$1" >/dev/null && return
    local sudo=()
    [ "$(id -u)" = 0 ] || sudo=(sudo)
    "${sudo[@]}" apt-get update -qq
    "${sudo[@]}" apt-get install -qq -y --no-install-recommends "${@:2}" >/dev/null
}

# conda FOLDER ARGUMENT...: makes an environment from conda-forge, unless it is there.
conda() {
    [ -d "$1/conda-meta" ] || micromamba create --quiet --yes --channel conda-forge --prefix "$@"
}

# install ARGUMENT...: kilnc is built anew each time, so that its wheel is what is tested.
install() {
    "$VENV/bin/uv" pip install --quiet --compile-bytecode --only-binary :all: --no-binary kilnc \
        --reinstall-package kilnc --excludes <(echo openvino-telemetry) "$@"
}
