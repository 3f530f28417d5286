"""The summary that `gradwatch run` ends with, and the exit status that its options make of the verdict."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence

from gradwatch.records import Severity, Status, at_least, verdict_of

FAILED_ON_FINDING = 3
NOT_SEEN = 4


def give_verdict(statuses: Sequence[Status], status: int, fail_on: Severity | None, min_steps: int | None) -> int:
    """`status` is the script's own. Returns that of the command."""
    from gradwatch.report.summary import in_brief, steps_watched

    verdict = "failed" if status else verdict_of(statuses)
    nothing = f"gradwatch: nothing was watched, as no backward reached a trainable tensor; verdict: {verdict}"
    _say(in_brief(statuses, verdict) if statuses else nothing)
    if status:
        return status
    if error := next((each.error for each in statuses if each.error), None):
        _say(f"  the script exits with 0, but its training failed: {error}")
    severities = {finding.severity for each in statuses for finding in each.findings}
    if fail_on and (verdict == "failed" or any(at_least(severity, fail_on) for severity in severities)):
        _say(f"gradwatch: exiting with {FAILED_ON_FINDING} because of --fail-on {fail_on}")
        return FAILED_ON_FINDING
    if steps_watched(statuses) < (min_steps or 0):
        _say(f"gradwatch: exiting with {NOT_SEEN} because of --min-steps {min_steps}")
        return NOT_SEEN
    # Findings below the gate's severity come first in the verdict, and must not hide what was not seen.
    is_unseen = not steps_watched(statuses) or any(each.unseen for each in statuses)
    if fail_on and is_unseen and min_steps != 0:
        _say(f"gradwatch: exiting with {NOT_SEEN}, as --fail-on cannot pass what was not seen; --min-steps 0 lets it")
        return NOT_SEEN
    return 0


def _say(text: str) -> None:
    # The script may have closed or removed the stream.
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(text + "\n")
