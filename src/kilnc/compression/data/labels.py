"""From the names of subfolders, or the cells of a column, to the labels that scoring takes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

_UNLABELLED = -1


def number_labels(
    names: Collection[str],
    classes: int | None,
    class_names: Callable[[], Mapping[str, int]],
    any_number: bool,
) -> dict[str, float] | None:
    """Each name's number, or None if the names do not look like the model's `classes`.

    Without `any_number`, a number must be a class: folders are also named after years.
    """
    if not (given := sorted(filter(None, names))):
        return None
    with suppress(ValueError):
        numbers = {name: float(name) for name in given}
        is_whole = all(number.is_integer() for number in numbers.values())
        if any_number or (is_whole and (classes is None or max(numbers.values()) < classes)):
            return {"": _UNLABELLED} | {k: int(x) if is_whole else x for k, x in numbers.items()}
    known = class_names()
    if all(name.casefold() in known for name in given):
        return {"": _UNLABELLED} | {name: known[name.casefold()] for name in given}
    # The convention of PyTorch's and Hugging Face's image folders, which needs every class.
    in_order: dict[str, float] = {name: number for number, name in enumerate(given)}
    return {"": _UNLABELLED} | in_order if len(given) == classes else None
