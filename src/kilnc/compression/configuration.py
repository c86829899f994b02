"""A configuration: for each tool, a list of strategies."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

import pydantic

from kilnc.compression.documents import Document, Strict, read_document, validated
from kilnc.compression.methods import TOOLS, Tool
from kilnc.errors import ConfigurationError, unknown

SELECTORS = ("marks", "tensor_names", "tensor_ids", "op_types", "op_names")
_LISTS = ("strategies", "strategys")  # The second is MSC's spelling.


def _as_list(given: Any) -> Any:
    return [given] if isinstance(given, str | int) else given


Names = Annotated[list[str], pydantic.Field(min_length=1), pydantic.BeforeValidator(_as_list)]


class Strategy(Strict):
    methods: Annotated[dict[str, Any], pydantic.Field(min_length=1)]
    marks: Names | None = None
    tensor_names: Names | None = None
    tensor_ids: Names | None = None
    op_types: Names | None = None
    op_names: Names | None = None
    stages: Names = pydantic.Field(default=["default"])

    @pydantic.model_validator(mode="after")
    def _check_selectors(self) -> Strategy:
        given = [selector for selector in SELECTORS if selector in self.model_fields_set]
        if len(given) > 1:
            raise ValueError(f"It has both {given[0]} and {given[1]}. Give each its own entry.")
        if given and getattr(self, given[0]) is None:
            raise ValueError(f"Its {given[0]} is empty. Leave the key out to select everything.")
        return self

    @property
    def selector(self) -> str:
        return next((selector for selector in SELECTORS if getattr(self, selector)), "default")


def read_strategies(config: Document | None, tool: Tool) -> dict[str, Strategy]:
    """Those for `tool`, in order, each under the words that say where it is written.

    They are in a section named after the tool. A configuration for one tool may leave that out.
    """
    content, label = read_document({} if config is None else config, "configuration")
    if content is None:
        raise ConfigurationError(f"{label} is empty.")
    if isinstance(content, Mapping):
        sections = _sections(content, [*_LISTS, *TOOLS], label)
        own = [key for key in (*_LISTS, tool.name) if key in sections]
        content = _only(sections, own, label)
    if isinstance(content, Mapping):
        sections = _sections(content, list(_LISTS), f"{label}, in {tool.name}")
        content = _only(sections, list(sections), label)
    if not isinstance(content, list | tuple):
        raise ConfigurationError(f"{label} should hold a list of strategies, not {content!r}.")
    places = {f"{label}, strategy {number}": one for number, one in enumerate(content, 1)}
    return {place: validated(Strategy, one, place) for place, one in places.items()}


def _sections(content: Mapping[Any, Any], known: list[str], label: str) -> dict[str, Any]:
    for key in content:
        if str(key).lower() in Strategy.model_fields:
            raise ConfigurationError(f"{label}: {key!r} belongs in an entry of `strategies`.")
        if str(key).lower() not in known:
            advertised = (name for name in known if name != "strategys")
            raise ConfigurationError(f"{label}: {unknown('key', key, advertised)}")
    return {str(key).lower(): value for key, value in content.items()}


def _only(sections: dict[str, Any], keys: list[str], label: str) -> Any:
    if len(keys) > 1:
        raise ConfigurationError(f"{label} has both {keys[0]} and {keys[1]}. Keep one.")
    return sections[keys[0]] if keys else []
