"""Findings on the `gradwatch` logger, which Python prints to stderr unless logging is set up otherwise."""

from __future__ import annotations

import logging

from gradwatch.guard import log
from gradwatch.records import Finding

_LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "critical": logging.ERROR}


def say(finding: Finding, loud: bool) -> None:
    if loud:
        log.log(_LEVELS[finding.severity], "%s", finding)
    elif finding.resolved_step is not None:
        log.info("gradwatch resolved[%s] step %d: %s", finding.kind, finding.resolved_step, finding.subject)
