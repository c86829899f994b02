"""Every relative link, anchor and repository path in the manual exists."""

import re

import pytest

from tests.docs.pages import PAGES, ROOT, prose

# Folders that the manual's commands create.
GENERATED = {"benchmarks/models"}
# Where a path in backquotes may start: the manual abbreviates `src/kilnc/te/expr.py`.
PREFIXES = ["", "src/kilnc", "src/kilnc/compiler"]

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links_resolve(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not resolves(link)] == []


@each_page
def test_repository_paths_exist(page):
    rooted = re.findall(
        r"(?<![\w/.-])(?:src|tests|docs|examples|benchmarks)/[\w/.-]*[\w/]", page.read_text("utf-8")
    )
    abbreviated = re.findall(r"`((?:\w+/)+(?:\w+\.py)?)`", prose(page))
    missing = {
        path
        for path in {*rooted, *abbreviated} - GENERATED
        if not any((ROOT / prefix / path).exists() for prefix in PREFIXES)
    }
    assert missing == set()
