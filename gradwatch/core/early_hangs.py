"""Names a hang of a rank that has no watch yet, and so no findings."""

from __future__ import annotations

from dataclasses import replace

from gradwatch.config import read_settings
from gradwatch.ranks import monitor
from gradwatch.ranks.monitor import Stall
from gradwatch.rules import diagnose_hang
from gradwatch.sinks import console


def answer_without_watch() -> None:
    """Has this rank tell where it stands from now on. A job can hang while it wraps its model, or loads its data."""
    said: set[str] = set()

    def say(stall: Stall) -> None:
        finding = diagnose_hang(stall)
        if finding and finding.severity == "critical" and finding.subject not in said:
            said.add(finding.subject)
            if not read_settings().ignores(finding.kind, finding.subject):
                console.say(replace(finding, rank=stall.rank), loud=True)

    monitor.run_until_exit(say)
