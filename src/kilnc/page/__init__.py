"""`kilnc inspect --html`: one page, which needs no other file and runs no script."""

from kilnc.page.sections import Contents, format_page

__all__ = ["Contents", "format_page"]
