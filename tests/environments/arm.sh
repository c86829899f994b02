#!/usr/bin/env bash
# The suite's core, in Python for Arm under qemu: on a CPU with no dot instruction, and with all.
source "$(dirname "$0")/common.sh"

PYTHON=$VENV/arm
PROCESSORS=(cortex-a72 max,sve=off,sme=off,pauth=off)

debian qemu-aarch64 qemu-user
debian aarch64-linux-gnu-gcc gcc-aarch64-linux-gnu libc6-dev-arm64-cross
conda "$PYTHON" --platform linux-aarch64 "python=$VERSION"
install --python "$VENV" --python-platform aarch64-manylinux_2_28 \
    --target "$PYTHON/lib/python$VERSION/site-packages" ".[pytest]" onnxruntime

# qemu looks for each file under this root first. ONNX Runtime crashes on an x86 CPU's description.
mkdir -p "$PYTHON/root/proc"
ln -sfn /usr/aarch64-linux-gnu/lib "$PYTHON/root/lib"
printf 'processor\t: %d\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU part\t: 0xd0c\n\n' \
    $(seq 0 $(($(nproc --all) - 1))) >"$PYTHON/root/proc/cpuinfo"

# Python takes this script for `sys.executable`, so that the processes it starts are emulated too.
cat >"$PYTHON/bin/emulated" <<END
#!/bin/sh
exec qemu-aarch64 -0 "\$0" -L "$PYTHON/root" "$PYTHON/bin/python$VERSION" "\$@"
END
chmod +x "$PYTHON/bin/emulated"

[ $# != 0 ] || set -- @tests/environments/arm_tests.txt
for cpu in "${PROCESSORS[@]}"; do
    QEMU_CPU=$cpu "$PYTHON/bin/emulated" -m pytest -q -p no:cacheprovider "$@" >"$PYTHON/$cpu.log" 2>&1 &
done
status=0
for _ in "${PROCESSORS[@]}"; do wait -n || status=1; done
(cd "$PYTHON" && tail -n +1 "${PROCESSORS[@]/%/.log}")
exit $status
