"""Findings as messages."""

from __future__ import annotations

import logging

from gradwatch.records import Finding
from gradwatch.support import messages

_LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "critical": logging.ERROR}


def say(finding: Finding, loud: bool, is_all_clear: bool = False) -> None:
    """Logs a loud finding in full, and one that has ended in a line. An all-clear is shown where warnings are."""
    if loud:
        messages.say(str(finding), _LEVELS[finding.severity])
    elif finding.resolved_step is not None:
        messages.say(ending_line(finding), logging.WARNING if is_all_clear else logging.INFO)


def ending_line(finding: Finding) -> str:
    """Returns the line that tells of a finding that has resolved or been withdrawn."""
    when = finding.at_step(finding.resolved_step)
    text = f"gradwatch {finding.how_it_ended}[{finding.kind}] {when}: {finding.subject}"
    return f"{text}: {finding.withdrawal}" if finding.withdrawal else text
