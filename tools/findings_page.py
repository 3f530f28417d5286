"""Writes docs/findings.md from the text beside each rule: python -m tools.findings_page."""

from __future__ import annotations

import textwrap
from pathlib import Path

from gradwatch.detectors import RULES
from gradwatch.records import Rule

PAGE = Path(__file__).resolve().parent.parent / "docs" / "findings.md"

_INTRODUCTION = """\
# Findings

<!-- Written by `python -m tools.findings_page` from gradwatch/detectors/. -->

A finding has a kind, a severity, a subject, a line of your code and a fix. **Critical** means that training is wrong
or will die. A **warning** is waste, or likely wrong. **Info** is worth knowing, and is logged only at level INFO.
One cause gives one finding, which is printed once and resolves when the cause goes. `gradwatch explain KIND` prints
a section of this page, and [`ignore`](settings.md) silences a kind.
"""


def render() -> str:
    rows = [f"| [`{kind}`](#{kind}) | {rule.summary} |" for kind, rule in RULES.items()]
    table = "\n".join(["| Kind | What it is |", "|---|---|", *rows, ""])
    return "\n".join([_INTRODUCTION, table, *map(_section, RULES.values())])


def _section(rule: Rule) -> str:
    parts = [
        f"## {rule.kind}",
        _wrap(rule.meaning),
        _wrap(f"**Why it hurts.** {rule.harm}"),
        f"```\n# Before\n{rule.before}\n\n# After\n{rule.after}\n```",
        _wrap(f"**False alarms.** {rule.false_alarms}"),
    ]
    return "\n\n".join(parts) + "\n"


def _wrap(text: str) -> str:
    return textwrap.fill(text, 120, break_on_hyphens=False)


if __name__ == "__main__":
    PAGE.write_text(render())
