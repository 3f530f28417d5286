"""The runbook as a dashboard, so that a message can link to it wherever Grafana can be reached."""

import re
from pathlib import Path

from grafana_foundation_sdk.builders import text
from grafana_foundation_sdk.builders.dashboard import Dashboard
from grafana_foundation_sdk.models.text import TextMode

from tools.dashboards.parts import frame

_ROOT = Path(__file__).resolve().parents[2]
_INTRODUCTION_ID = 100


def runbook() -> Dashboard:
    """Each alert's panel has the id that its runbook_path names."""
    alerts = (_ROOT / "deploy/prometheus/alerts.yml").read_text(encoding="utf-8")
    paths = dict(re.findall(r"alert: (\w+)\n.*?runbook_path: (\S+)", alerts, re.DOTALL))
    page = (_ROOT / "docs/runbook.md").read_text(encoding="utf-8")
    for alert, path in paths.items():
        page = page.replace(f"](#{alert.lower()})", f"]({path})")
    introduction, *sections = re.split(r"^## (.*)\n", page, flags=re.MULTILINE)
    board = frame("Runbook", "What to do about each alert.")
    board.with_panel(_panel("Alerts", introduction.partition("\n")[2], _INTRODUCTION_ID))
    for alert, section in zip(sections[::2], sections[1::2], strict=True):
        board.with_panel(_panel(alert, section, int(paths[alert].rpartition("=")[2])))
    return board


def _panel(title: str, markdown: str, number: int) -> text.Panel:
    content = markdown.strip()
    panel = text.Panel().id(number).title(title).mode(TextMode.MARKDOWN).content(content)
    return panel.span(24).height(3 + content.count("\n"))
