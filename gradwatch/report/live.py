"""The live page's two addresses."""

from __future__ import annotations

from collections.abc import Sequence

from gradwatch.records import Source
from gradwatch.report import page
from gradwatch.report.recording import record


def respond(path: str, sources: Sequence[Source]) -> tuple[str, bytes] | None:
    """The content type and body for a GET, or None if there is no such page."""
    match path.partition("?")[0]:
        case "/":
            return "text/html; charset=utf-8", page.render([record(each) for each in sources], live=True).encode()
        case "/view.json":
            return "application/json", page.view([record(each) for each in sources], live=True).encode()
    return None
