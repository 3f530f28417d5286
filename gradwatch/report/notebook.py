"""A watch as a notebook shows it."""

from __future__ import annotations

from gradwatch.report.merge import merge_findings
from gradwatch.report.summary import caveats, checks_line, outcome, title, updates
from gradwatch.status import Status
from gradwatch.support import markup
from gradwatch.support.markup import escape
from gradwatch.support.wording import count, printable


def render(status: Status, url: str | None, verdict: str) -> str:
    findings = (item.finding._repr_html_() for item in merge_findings([status]))
    summary_html, _ = summary(status, url, verdict)
    return markup.block(summary_html, *findings)


def summary(status: Status, url: str | None, verdict: str) -> tuple[str, str]:
    """Returns the watch's summary without its findings, as HTML and as text."""
    facts = printable(f"{title(status)}, {count(status.steps, 'step')}{updates(status)}, {outcome([status], verdict)}")
    link = f' &middot; <a href="{escape(url)}" target="_blank" rel="noopener">live page</a>' if url else ""
    notes = [*checks_line([status]), *(f"note: {note}" for note in caveats([status], whole_job=False))]
    notes = list(map(printable, notes))
    html = markup.block(f"<div><b>gradwatch</b>: {escape(facts)}{link}</div>", *map(markup.line, notes))
    return html, "\n".join([f"gradwatch: {facts}", *notes])
