"""The summary that `gradwatch run` ends with, and the exit status that its options make of the verdict."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence

from gradwatch.records import Severity
from gradwatch.status import Ending, Status, first_failure, verdict_of

FAILED_ON_FINDING = 3
NOT_SEEN = 4


def give_verdict(
    statuses: Sequence[Status],
    exit_status: int,
    ending: Ending,
    fail_on: Severity | None,
    min_steps: int | None,
    with_checks: bool = True,
) -> int:
    """Prints the summary, and returns the command's exit status. `exit_status` is the script's own."""
    from gradwatch.report.summary import in_brief, steps_watched

    verdict = "failed" if exit_status else verdict_of(statuses)
    if statuses:
        _say(in_brief(statuses, verdict, with_checks))
    else:
        reason = "the job ended before its first backward()" if exit_status else "the job ran no backward() on a model"
        reason = ending.unseen[0] if ending.unseen else reason
        _say(f"gradwatch: nothing was watched, as {reason}; verdict: {verdict}")
    failed = first_failure(statuses)
    if failed and len({status.identity.rank for status in statuses}) > 1:
        is_echo = failed.error and failed.error.is_echo
        what = "was stopped, or lost its connection to the others" if is_echo else "failed first"
        _say(f"  rank {failed.identity.rank} {what}: {failed.error}")
    elif failed and not exit_status:
        _say(f"  the script exits with 0, but its training failed: {failed.error}")
    if exit_status:
        return exit_status
    findings = [finding for status in statuses for finding in status.findings]
    if fail_on and (verdict == "failed" or any(finding.counts_as(fail_on) for finding in findings)):
        _say(f"gradwatch: exiting with {FAILED_ON_FINDING} because of --fail-on {fail_on}")
        return FAILED_ON_FINDING
    if steps_watched(statuses) < (min_steps or 0):
        _say(f"gradwatch: exiting with {NOT_SEEN} because of --min-steps {min_steps}")
        return NOT_SEEN
    # Findings below the gate's severity come first in the verdict, and must not hide what was not seen.
    is_unseen = not steps_watched(statuses) or any(status.unseen for status in statuses)
    if fail_on and is_unseen and min_steps != 0:
        _say(
            f"gradwatch: exiting with {NOT_SEEN}, as --fail-on does not pass a run that was not fully watched; "
            "to allow that, add --min-steps 0"
        )
        return NOT_SEEN
    return 0


def _say(text: str) -> None:
    # The script may have closed or removed the stream.
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(text + "\n")
