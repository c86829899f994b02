"""What `kilnc inspect` reports about a model, as plain data. `--json` prints exactly this."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from kilnc.base.target import find_target
from kilnc.measure.peers import operand_type
from kilnc.measure.profile import KernelUse, kernel_uses
from kilnc.runtime import Model, NativeModel
from kilnc.runtime.models.model import Feeds


def overview(model: Model, feeds: Feeds | None) -> dict[str, Any]:
    """With `feeds`, also profiles the kernels and measures the roofline."""
    natives, kernels, uses = model.natives, list[dict[str, Any]](), list[KernelUse]()
    given = model.native_feeds(feeds) if feeds is not None else [None] * len(natives)
    for native, native_feeds in zip(natives, given, strict=True):
        native_uses = kernel_uses(native, native_feeds)
        kernels += [
            asdict(use)
            | {"number": len(uses) + use.number}
            | {"schedule": native.variant["kernels"][use.number]["schedule"]}
            for use in native_uses
        ]
        uses += native_uses
    report: dict[str, Any] = {
        "inputs": {spec.name: str(spec) for spec in model.inputs},
        "outputs": {spec.name: str(spec) for spec in model.outputs},
        "target": natives[0].variant["target"] if natives else None,
        "threads": model.threads,
        "weight_bytes": sum(len(x.artifact.sections[x.variant["weights"]]) for x in natives),
        "placement": list(map(asdict, model.placement)),
        "kernels": kernels,
    }
    if arenas := [x.variant["arena"] for x in natives if "arena" in x.variant]:
        report["arena"] = {key: sum(arena[key] for arena in arenas) for key in arenas[0]}
    if feeds is not None and natives:
        _add_roofline(report, natives[0], uses)
    return report


def _add_roofline(report: dict[str, Any], model: NativeModel, uses: list[KernelUse]) -> None:
    from kilnc.measure.roofline import measure_roofline

    working_set = min(report["weight_bytes"], sum(use.bytes for use in uses))
    target = find_target(report["target"], model.threads)
    roofline = measure_roofline(target, working_set, operand_type(model))
    report["roofline"] = asdict(roofline)
    for entry, use in zip(report["kernels"], uses, strict=True):
        bound = roofline.least_seconds(use.operations, use.bytes)
        entry["of_roofline"] = bound / max(use.seconds, 1e-9)
