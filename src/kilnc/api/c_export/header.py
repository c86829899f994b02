"""Fills in `header.h.in`. A model's names appear only in string literals, or sanitized."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from importlib.resources import files
from string import Template

from kilnc import te
from kilnc.api.c_export.interface import STATUS_TEXTS, Interface
from kilnc.base import dtypes
from kilnc.runtime.artifacts.manifest import TensorEntry

_UNESCAPED = re.compile(rb"[\w .:,+=()\[\]-]")


def format_header(interface: Interface) -> str:
    manifest, prefix = interface.manifest, interface.name.upper()
    inputs, outputs = list(interface.inputs.values()), list(interface.outputs.values())
    statuses = (f"/* {text} */\n    {prefix}_{x.name} = {x}" for x, text in STATUS_TEXTS.items())
    template = Template(files(__package__).joinpath("header.h.in").read_text("utf-8"))
    return template.substitute(
        name=interface.name,
        NAME=prefix,
        producer=_c_string(manifest["producer"]),
        targets=_c_string(" ".join(variant["target"] for variant in interface.variants)),
        statuses=_comma_lines(statuses),
        size_numbers=_enumerators(f"{prefix}_SIZE", interface.sizes),
        input_numbers=_enumerators(f"{prefix}_INPUT", [entry["name"] for entry in inputs]),
        output_numbers=_enumerators(f"{prefix}_OUTPUT", [entry["name"] for entry in outputs]),
        rank=max([1, *(len(entry["shape"]) for entry in inputs + outputs)]),
        sizes=_comma_lines([*map(_c_string, interface.sizes), "0"]),
        inputs=_tensor_table(inputs),
        outputs=_tensor_table(outputs),
    )


def _c_string(text: str) -> str:
    """Escapes are octal: a hexadecimal escape would swallow the digits that follow it."""
    each = (bytes([byte]) for byte in text.encode(errors="replace"))
    return '"' + "".join(x.decode() if _UNESCAPED.match(x) else f"\\{x[0]:03o}" for x in each) + '"'


def _comma_lines(lines: Iterable[str]) -> str:
    return ",\n".join(f"    {line}" for line in lines)


def _enumerators(prefix: str, names: Sequence[str]) -> str:
    taken = ["COUNT"]
    for name in names:
        plain = re.sub(r"[^A-Z0-9]+", "_", name.upper()).strip("_")[:48] or "UNNAMED"
        taken.append(te.unused_name(plain, taken))
    return _comma_lines(f"{prefix}_{name}" for name in (*taken[1:], taken[0]))


def _tensor_table(entries: list[TensorEntry]) -> str:
    def row(entry: TensorEntry) -> str:
        name, dtype = _c_string(entry["name"]), dtypes.as_dtype(entry["dtype"])
        return f'{{{name}, "{dtype.name}", {dtype.bytes}, {len(entry["shape"])}}}'

    return _comma_lines([*map(row, entries), "{0, 0, 0, 0}"])
