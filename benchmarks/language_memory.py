"""A language model's memory, and its time to the first token, each in a new process.

It also races an encoder with float16 weights against itself in float32.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from language_models import MODELS, int4_folder
from suite import DEFAULT_FOLDER, SUITE

import kilnc
from kilnc.measure.timer import benchmark

LENGTH = 1024
START = "import time; start = time.perf_counter(); import sys; ids = list(range(100, 116))\n"
KILNC = """
import kilnc
generator = kilnc.TextGenerator(sys.argv[1], threads=2)
next(generator.generate_ids(ids, ignore_eos=True))
"""
GENAI = """
import onnxruntime_genai as genai
model = genai.Model(sys.argv[1])
(parameters := genai.GeneratorParams(model)).set_search_options(max_length=2048)
(generator := genai.Generator(model, parameters)).append_tokens(ids)
generator.generate_next_token()
"""
LONG = f"list(generator.generate_ids(range(1, {LENGTH}), 32, ignore_eos=True))\n"
REPORT = """
status = dict(line.split(":") for line in open("/proc/self/status"))
print([seconds, *(int(status[key].split()[0]) * 1024 for key in ("VmHWM", "VmRSS"))])
"""


def run(program: str, folder: Path, cache: str, after: str = "") -> list[float]:
    """Seconds to the first token, and peak and final resident bytes."""
    text = f"{START}{program}seconds = time.perf_counter() - start\n{after}{REPORT}"
    environment = {**os.environ, "KILNC_CACHE_DIR": cache}
    command = [sys.executable, "-c", text, str(folder)]
    return json.loads(subprocess.check_output(command, env=environment))


def measure(name: str, folder: Path) -> None:
    size = sum(file.stat().st_size for file in folder.glob("model.onnx*"))
    config = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
    heads = config["num_hidden_layers"] * config["num_key_value_heads"]
    cached = 4 * heads * config["head_size"] * (LENGTH + 32)
    with tempfile.TemporaryDirectory() as cache:
        cold, compiling, _ = run(KILNC, folder, cache)
        _, resident, _ = run(KILNC, folder, cache, LONG)
        starts = [[run(x, folder, cache)[0] for x in (KILNC, GENAI)] for _ in range(3)]
    ours, theirs = map(statistics.median, zip(*starts, strict=True))
    print(
        f"{name}: file {size / 1e6:.0f} MB, cache {cached / 1e6:.0f} MB, resident at most "
        f"{resident / 1e6:.0f} MB, compiling {compiling / 1e6:.0f} MB. First token: cold "
        f"{cold:.1f} s, warm {ours:.2f} s, GenAI {theirs:.2f} s.",
        flush=True,
    )


def race_float16(folder: Path) -> None:
    model = next(x for x in SUITE if x.name == "minilm")
    narrow = kilnc.compress(model.path(folder), weights="float16").model
    models = {"float16": kilnc.compile(narrow), "float32": kilnc.compile(model.path(folder))}
    timings = benchmark({name: partial(x.run, model.feeds()) for name, x in models.items()}, 31)
    weights = len(models["float16"].natives[0].artifact.sections[-1])
    print(
        f"MiniLM, float16: file {narrow.ByteSize() / 1e6:.1f} MB, weights {weights / 1e6:.1f} MB, "
        f"{timings.speedup('float16', 'float32'):.2f} of the speed in float32."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*MODELS, "minilm"])
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER)
    arguments = parser.parse_args()
    for name in arguments.models:
        if name == "minilm":
            race_float16(arguments.folder)
        else:
            measure(name, int4_folder(name, arguments.folder))


if __name__ == "__main__":
    main()
