"""docs/findings.md, from the text beside each rule."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from gradwatch.records import Kind

_INTRODUCTION = """\
# Findings

<!-- Written by `python -m tools.generate` from gradwatch/rules/. -->

```sh
gradwatch explain graph_leak    # prints one section of this page
```

**Critical** means that training is wrong or will die. A **warning** is waste, or likely wrong. **Info** is worth
knowing, and is logged only at level INFO. One cause gives one finding, which is printed once and resolves when the
cause goes. [`ignore`](settings.md#settings) silences a kind.
"""


def render(kinds: Sequence[Kind]) -> str:
    rows = [f"| [`{kind.name}`](#{kind.name}) | {kind.summary} | {kind.check or ''} |" for kind in kinds]
    table = "\n".join(
        ["| Kind | What it is | [Check](verdicts.md#checks) that it breaks |", "|---|---|---|", *rows, ""]
    )
    return "\n".join([_INTRODUCTION, table, *map(_section, kinds)])


def _section(kind: Kind) -> str:
    parts = [
        f"## {kind.name}",
        _wrap(kind.meaning),
        _wrap(f"**Why it hurts.** {kind.harm}"),
        f"```\n# Before\n{kind.before}\n\n# After\n{kind.after}\n```",
        _wrap(f"**False alarms.** {kind.false_alarms}"),
    ]
    return "\n\n".join(parts) + "\n"


def _wrap(text: str) -> str:
    return textwrap.fill(text, 120, break_on_hyphens=False)
