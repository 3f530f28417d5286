"""The checks of a job as users see them: what its watches measured, the findings that break one, and its exit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gradwatch.kinds import KINDS
from gradwatch.records import CHECKS, ONE_RANK, Check, CheckName, Finding
from gradwatch.report.merge import NO_LOG, merge_findings
from gradwatch.status import Status, first_failure
from gradwatch.support.wording import listed, rank_list

_FINDINGS_NAMED = 3
_OF_ONE_RANK = Check("unchecked", ONE_RANK)


def checks_of(statuses: Sequence[Status], is_lost: bool = False) -> dict[str, Check]:
    """Returns each check over these watches. `is_lost` means that a watch that was running has fallen silent."""
    alarms = [item.finding for item in merge_findings(statuses) if item.finding.counts_as("warning")]
    checks: dict[str, Check] = {}
    for name in CHECKS:
        # A log may hold a kind of a later release.
        causes = [_cause(finding) for finding in alarms if finding.kind in KINDS and KINDS[finding.kind].check == name]
        if len(causes) > _FINDINGS_NAMED:
            causes[_FINDINGS_NAMED:] = [f"{len(causes) - _FINDINGS_NAMED} more"]
        if causes:
            checks[name] = Check("broken", listed(causes))
        else:
            checks[name] = _exit(statuses, is_lost) if name == "exit" else _measured(statuses, name)
    return checks


def in_a_line(checks: Mapping[str, Check]) -> str:
    """Returns words such as `graphs broken; gradients and exit held; updates and speed unchecked (too few steps)`."""
    groups: dict[str, list[str]] = {"broken": [], "held": []}
    for name, check in checks.items():
        reason = check.detail.partition(": ")[0]
        # Nobody who runs one process counts on it.
        if check == _OF_ONE_RANK:
            continue
        label = f"unchecked ({reason})" if check.state == "unchecked" else check.state
        groups.setdefault(label, []).append(name)
    return "; ".join(f"{listed(names)} {label}" for label, names in groups.items() if names)


def _cause(finding: Finding) -> str:
    when = f"since step {finding.step:,}"
    if finding.resolved_step is not None:
        when = f"in steps {finding.step:,} to {finding.resolved_step:,}"
    return f"{finding.kind} ({finding.subject}) {when}"


def _measured(statuses: Sequence[Status], name: CheckName) -> Check:
    """A check holds only if it does in every watch that has stepped. One that never did, as a teacher's, has no say."""
    stepping = sorted((status for status in statuses if status.steps), key=lambda status: -status.steps)
    if name == "replicas" and all(status.identity.world_size == 1 for status in statuses):
        stepping = [status for status in stepping if dict(status.checks).get(name, _OF_ONE_RANK) != _OF_ONE_RANK]
        if not stepping:
            return _OF_ONE_RANK
    if not stepping:
        return Check("unchecked", "too few steps: none was seen")
    for status in stepping:
        check = dict(status.checks).get(name)
        if check is None:
            return Check("unchecked", "the log does not say")
        if check.state == "broken":
            return Check("unchecked", "the log has lost the finding that broke it")
        if check.state == "unchecked":
            is_so_in_all = all(dict(other.checks).get(name) == check for other in stepping)
            return check if is_so_in_all else Check("unchecked", check.detail + _whose(status, stepping))
    if absent := [note for status in statuses for note in status.unseen if note.startswith(NO_LOG)]:
        return Check("unchecked", absent[0].partition(";")[0])
    longest = stepping[0]
    detail = dict(longest.checks)[name].detail
    if len(stepping) > 1:
        detail += f"{_whose(longest, stepping)}; it holds in all {len(stepping):,} watches"
    return Check("held", detail)


def _whose(status: Status, statuses: Sequence[Status]) -> str:
    identity = status.identity
    text = ""
    if any(other.identity.model != identity.model for other in statuses):
        text += f", for {identity.model}"
    return text + _whose_rank(status, statuses)


def _whose_rank(status: Status, statuses: Sequence[Status]) -> str:
    rank = status.identity.rank
    return f", on {rank_list([rank])}" if any(other.identity.rank != rank for other in statuses) else ""


def _exit(statuses: Sequence[Status], is_lost: bool) -> Check:
    if failed := first_failure(statuses):
        return Check("broken", f"{failed.error}{_whose_rank(failed, statuses)}")
    if any(status.state == "failed" for status in statuses):
        return Check("broken", "the job failed")
    if is_lost:
        return Check("unchecked", "the job fell silent: it was killed, or cannot be reached")
    if any(status.state == "running" for status in statuses):
        return Check("unchecked", "still running")
    if any(status.job_goes_on for status in statuses):
        return Check("unchecked", "still running: the watch has ended, and its process has not")
    if unseen := [note for status in statuses for note in status.unseen]:
        return Check("unchecked", f"not all was seen: {unseen[0]}")
    if not any(status.checks for status in statuses):
        return Check("unchecked", "the log does not say")
    return Check("held", "all that was watched ended well")
