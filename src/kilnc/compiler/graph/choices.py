"""Tunable graph choices, such as a convolution's algorithm. Estimates decide, unless tuning has."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

from kilnc.compiler.records import UNTUNED, Winners

Option: TypeAlias = int | str
Chosen = TypeVar("Chosen", bound=Option)


@dataclass
class GraphChoice:
    """One decision for all equal parts of a graph, such as the convolutions of one shape."""

    options: Sequence[Option]
    chosen: Option
    nodes: set[str] = field(default_factory=set)


@dataclass
class GraphChoices:
    winners: Winners = UNTUNED
    by_name: dict[str, GraphChoice] = field(default_factory=dict)

    def choose(
        self, name: str, nodes: Iterable[str], options: Sequence[Chosen], default: Chosen
    ) -> Chosen:
        """`name` is the key in the tuning records, and so must stay as it is."""
        tuned: Chosen | None = self.winners.graph_choice(name, options)
        chosen = default if tuned is None else tuned
        self.by_name.setdefault(name, GraphChoice(options, chosen)).nodes.update(nodes)
        return chosen
