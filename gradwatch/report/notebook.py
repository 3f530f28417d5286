"""A watch as a notebook shows it. Styles are inline and colours inherited, to suit any theme."""

from __future__ import annotations

from html import escape

from gradwatch.records import Finding, Status
from gradwatch.report.merge import merge_findings
from gradwatch.report.summary import caveats, outcome
from gradwatch.wording import count

_COLOURS = {"critical": "#e5484d", "warning": "#d9930d", "info": "#3b82f6"}


def render(status: Status, url: str | None, verdict: str) -> str:
    facts = f"{status.identity.model}, {count(status.steps, 'step')}, {outcome([status], verdict)}"
    link = f' &middot; <a href="{escape(url)}" target="_blank" rel="noopener">live page</a>' if url else ""
    parts = [f"<div><b>gradwatch</b>: {escape(facts)}{link}</div>"]
    parts += [f"<div>note: {escape(note)}</div>" for note in caveats([status], whole_job=False)]
    parts += [_finding(item.finding) for item in merge_findings([status])]
    # The classes keep MathJax away from dollar signs in source lines.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _finding(finding: Finding) -> str:
    style = f"margin:8px 0;padding:4px 10px;white-space:pre-wrap;border-left:4px solid {_COLOURS[finding.severity]}"
    diagnosis = f'<pre style="{style}">{escape(str(finding))}</pre>'
    if finding.resolved_step is None:
        return diagnosis
    label = f"resolved at step {finding.resolved_step}: {finding.kind}, {finding.subject}"
    return f"<details><summary>{escape(label)}</summary>{diagnosis}</details>"
