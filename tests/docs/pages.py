"""The manual's pages, and their fenced code blocks."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]

_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def code_blocks(page):
    """The language and the text of each block."""
    return _FENCED.findall(page.read_text("utf-8"))


def prose(page):
    """The page without its code blocks."""
    return _FENCED.sub("", page.read_text("utf-8"))
