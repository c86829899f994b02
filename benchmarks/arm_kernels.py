"""What llvm-mca makes of the inner loops of matrix products on Arm. It is a model, not a timing.

A figure is the cycles of the loop's multiplications alone, over those of the whole loop.
"""

import argparse
import re
import subprocess

from tests.support.arm import INSTRUCTIONS, inner_loop

CORES = "neoverse-n1", "neoverse-n2", "neoverse-v1", "neoverse-v2", "apple-m1", "apple-m4"


def cycles(analyser: str, lines: list[str], core: str) -> int | None:
    """None if the core lacks an instruction, or LLVM's model of it does."""
    command = [analyser, "-mtriple=aarch64", f"-mcpu={core}", "-iterations=200"]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    found = re.search(r"Total Cycles: +(\d+)", done.stdout)
    return int(found[1]) if found and "error" not in done.stderr else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("analyser", help="The path of llvm-mca, from LLVM 20 or later.")
    analyser = parser.parse_args().analyser
    print("| Instruction | Accumulators | Spills |", *(f"{core} |" for core in CORES))
    print("|---" * (3 + len(CORES)) + "|")
    for name in INSTRUCTIONS:
        lines = inner_loop(name).splitlines()
        products = [line for line in lines if name in line]
        row = [f"`{name}`", len({x.split()[1] for x in products}), sum("[sp" in x for x in lines)]
        for core in CORES:
            least, whole = (cycles(analyser, part, core) for part in (products, lines))
            row.append(f"{least / whole:.0%}" if least and whole else "")
        print("|", *(f"{cell} |" for cell in row))


if __name__ == "__main__":
    main()
