"""Where a tensor's elements lie in memory, and the expression that moves them."""

from kilnc.layout.layouts import Layout
from kilnc.layout.reorders import reorder
from kilnc.layout.tags import Tag

__all__ = ["Layout", "Tag", "reorder"]
