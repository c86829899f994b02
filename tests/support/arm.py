"""The assembly of Arm's microkernels."""

import re

import numpy as np

from kilnc.compiler.job import Job
from tests.support.models import Builder, normal

# For each, a level that uses it, and the precision.
INSTRUCTIONS = {
    "fmla": ("aarch64", "f32"),
    "sdot": ("aarch64-dot", "int8"),
    "smmla": ("aarch64-i8mm", "int8"),
    "bfmmla": ("aarch64-bf16", "bf16"),
}


def assembly_of(proto, level, precision="f32"):
    kernels = Job.of(proto, None, level, precision).run().program.kernels.values()
    return "".join(kernel.show("asm") for kernel in kernels)


def inner_loop(instruction):
    """Of a matrix product, without its label and its branch."""
    b, weights = Builder(), normal(np.random.default_rng(0), 384, 384)
    level, precision = INSTRUCTIONS[instruction]
    if precision == "int8":
        product = b.MatMulInteger(b.input("x", (96, 384), np.int8), weights.astype(np.int8))
    else:
        product = b.MatMul(b.input("x", (96, 384)), weights)
    text = assembly_of(b.model(product), level, precision.replace("int8", "f32"))
    block = max(re.split(r"^\.LBB.*", text, flags=re.M), key=lambda x: x.count(instruction))
    return re.split(r"\t(?:b\.|cbn?z)", block)[0]
