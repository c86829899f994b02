"""Links object code into a shared library. Nothing else in kilnc runs an external program."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from kilnc.api.c_export.linux import usual_compilers
from kilnc.base.errors import ArtifactError


def find_linker(architecture: str) -> list[str]:
    """The command of a C compiler, used only to link, because it knows where libc is."""
    defaults = usual_compilers(architecture)
    try:
        chosen = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise ArtifactError(f"The environment variable CC is malformed: {error}.") from None
    for command in [chosen] if chosen else [[name] for name in defaults]:
        if shutil.which(command[0]):
            return command
    raise ArtifactError(
        f"Exporting needs a linker for Linux, and {(chosen or defaults)[0]} is not installed. "
        "Install it, or name another C compiler in the environment variable CC."
    )


def link(linker: list[str], objects: Iterable[bytes], name: str) -> bytes:
    """A shared library that exports only the symbols prefixed with `name`."""
    try:
        with tempfile.TemporaryDirectory(prefix="kilnc-") as folder:
            files = {f"{number}.o": code for number, code in enumerate(objects)}
            script = f"{{ global: {name}_*; local: *; }};".encode()
            for file, content in {**files, "exports": script}.items():
                Path(folder, file).write_bytes(content)
            # nodelete: the thread pool's workers run the library's code until the process ends.
            options = f"-Wl,-soname,lib{name}.so,--version-script,exports,-z,nodelete,-z,defs"
            command = [*linker, "-shared", "-o", "library", *files, options, "-pthread", "-lm"]
            done = subprocess.run(command, cwd=folder, capture_output=True, errors="replace")
            if done.returncode:
                raise ArtifactError(f"The linker failed: {done.stderr.strip()[-1000:]}")
            return Path(folder, "library").read_bytes()
    except OSError as error:
        raise ArtifactError(f"Cannot link the library: {error.strerror}.") from None
