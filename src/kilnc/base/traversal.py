"""Walking an acyclic graph, whether of nodes, tensors or expressions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import TypeVar

Item = TypeVar("Item")


def topological(
    roots: Iterable[Item], needs: Callable[[Item], Iterable[Item]] = attrgetter("inputs")
) -> Iterator[Item]:
    """Each item once, after those it needs. No recursion: models are deeper than Python's stack."""
    seen: set[Item] = set()
    stack: list[tuple[Item | None, Iterator[Item]]] = [(None, iter(roots))]
    while stack:
        node, pending = stack[-1]
        for following in pending:
            if following not in seen:
                seen.add(following)
                stack.append((following, iter(needs(following))))
                break
        else:
            stack.pop()
            if node is not None:
                yield node
