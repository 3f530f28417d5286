"""`python -m tools.generate` rewrites all that is made from the rules and the dashboards' source."""

from __future__ import annotations

import re
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

from gradwatch.records import Kind
from gradwatch.rules import RULES
from tools import findings_page

ROOT = Path(__file__).resolve().parent.parent
_NOTICE = "# Generated from {} by `python -m tools.generate`. Do not edit.\n"
_ALERTS = "deploy/prometheus/alerts.yml"
_FAMILY_ALERTS = {"leak": "GradwatchLeak", "desync": "GradwatchDesync", "health": "GradwatchNotLearning"}


def stale_files() -> dict[str, str]:
    """Each file that is out of date, with what it should hold."""
    kinds = [rule.kind for rule in RULES]
    alerts = _with_kinds((ROOT / _ALERTS).read_text(encoding="utf-8"), kinds)
    files = {
        "gradwatch/kinds.py": _kinds_module(kinds),
        "docs/findings.md": findings_page.render(kinds),
        _ALERTS: alerts,
        "deploy/kubernetes/prometheusrule.yaml": _NOTICE.format(_ALERTS)
        + "apiVersion: monitoring.coreos.com/v1\nkind: PrometheusRule\nmetadata:\n  name: gradwatch\nspec:\n"
        + textwrap.indent(alerts, "  "),
    }
    if sys.version_info >= (3, 11):  # as Grafana's SDK needs
        from tools.dashboards.files import render

        files |= render(_NOTICE.format("dashboards/"))
    held = {name: (ROOT / name).read_text(encoding="utf-8") for name in files if (ROOT / name).exists()}
    return {name: text for name, text in files.items() if held.get(name) != text}


def _with_kinds(alerts: str, kinds: Sequence[Kind]) -> str:
    for family, alert in _FAMILY_ALERTS.items():
        names = "|".join(kind.name for kind in kinds if kind.family == family)
        alerts = re.sub(rf'(alert: {alert}\n.*?kind=~")[^"]*', rf"\g<1>{names}", alerts, count=1, flags=re.DOTALL)
    return alerts


def _kinds_module(kinds: Sequence[Kind]) -> str:
    lines = [
        '"""The text of every rule, for the code that must not import torch."""',
        "",
        _NOTICE.format("gradwatch/rules/") + "# ruff: noqa: E501",
        "from gradwatch.records import Kind",
        "",
        "# fmt: off",
        "KINDS = {kind.name: kind for kind in (",
    ]
    return "\n".join([*lines, *(f"    {kind!r}," for kind in kinds), ")}", ""])


if __name__ == "__main__":
    for name, text in stale_files().items():
        (ROOT / name).write_text(text, encoding="utf-8")
        print(f"{name}: written")
    if sys.version_info < (3, 11):
        sys.exit("the dashboards were left as they are: they need Python 3.11")
