"""Variants: the same code for several targets. Describing, choosing and merging them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import xxhash

from kilnc.base import target
from kilnc.base.system import host
from kilnc.runtime import abi
from kilnc.runtime.artifacts.container import Artifact
from kilnc.runtime.artifacts.manifest import Manifest, PlatformEntry, VariantEntry

Variant = TypeVar("Variant", bound=PlatformEntry)

_ANY_SYSTEM = "any"  # Before ABI 3, code was for the system that compiled it.


def platform_entry(built_for: target.Target, runtime: int) -> PlatformEntry:
    entry = PlatformEntry(
        target=built_for.name,
        architecture=built_for.architecture,
        system=_ANY_SYSTEM,
        features=list(built_for.features),
        abi=abi.VERSION,
        runtime=runtime,
    )
    if gpu := built_for.gpu:
        entry["gpu"] = {"capability": gpu.capability, "is_emulated": gpu.is_emulated}
    return entry


def choose_variant(variants: Sequence[Variant]) -> tuple[Variant, str | None]:
    """The first variant that this machine can run; or else the last, and why it cannot run."""
    chosen = next((variant for variant in variants if not _obstacle(variant)), variants[-1])
    return chosen, _obstacle(chosen)


def _obstacle(code: PlatformEntry) -> str | None:
    """The rest of a sentence whose subject is the file or the model."""
    if code["abi"] not in range(1, abi.VERSION + 1):
        return f"needs runtime ABI {code['abi']}, but this kilnc has {abi.VERSION}. Upgrade kilnc."
    if code["architecture"] == target.NVPTX:  # `find_device` checks the GPU later.
        return None
    if code["architecture"] != (here := target.host_architecture()):
        return f"was compiled for {code['architecture']}, not {here}. Recompile it here."
    if code["system"] not in (_ANY_SYSTEM, host.name):
        return (
            f"was compiled by an older kilnc for {code['system']} alone, and this is {host.name}. "
            "Recompile it: new files run on every system."
        )
    if missing := target.missing_features(tuple(code["features"])):
        return (
            f"was compiled for {code['target']}, and this CPU lacks {', '.join(missing)}. "
            "Recompile it on this machine, or for an older target."
        )
    return None


def merge_variants(artifacts: Sequence[Artifact[Manifest]]) -> Artifact[Manifest]:
    """Merges one model's artifacts, best target first. Identical sections are stored once."""
    numbers: dict[bytes, int] = {}
    sections: list[memoryview] = []

    def number_of(section: memoryview) -> int:
        number = numbers.setdefault(xxhash.xxh3_128_digest(section), len(sections))
        sections.extend([section] * (number == len(sections)))
        return number

    def renumbered(artifact: Artifact[Manifest]) -> VariantEntry:
        new = list(map(number_of, artifact.sections))
        variant = artifact.manifest["regions"][0]["variants"][0].copy()
        for key in ("runtime", "driver", "weights"):
            variant[key] = new[variant[key]]
        variant["kernels"] = [{**one, "code": new[one["code"]]} for one in variant["kernels"]]
        return variant

    manifest = artifacts[0].manifest.copy()
    manifest["regions"] = [{**manifest["regions"][0], "variants": list(map(renumbered, artifacts))}]
    return Artifact(manifest, sections)
