"""Where a tensor's elements lie in memory, and the expression that moves them."""

from kilnc.layout.aliases import MOST_AXES, resolve_tag
from kilnc.layout.compensation import FACTORS, compensation, parse_oflag
from kilnc.layout.elements import ELEMENTS, Element, pack_halves, unpack_halves
from kilnc.layout.layouts import Layout
from kilnc.layout.reorders import Conversion, Groups, reorder
from kilnc.layout.tags import Tag

__all__ = [
    "ELEMENTS",
    "FACTORS",
    "MOST_AXES",
    "Conversion",
    "Element",
    "Groups",
    "Layout",
    "Tag",
    "compensation",
    "pack_halves",
    "parse_oflag",
    "reorder",
    "resolve_tag",
    "unpack_halves",
]
