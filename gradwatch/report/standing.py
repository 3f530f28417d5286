"""How a job stands, in the words that the page and the report lead with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gradwatch.records import Finding
from gradwatch.report.merge import merge_findings
from gradwatch.report.recording import Recording
from gradwatch.status import Status, verdict_of
from gradwatch.support.pacing import stalled_seconds
from gradwatch.support.wording import count, rank_list, span

# A running job writes its log every 2 seconds. The rest is room for another machine's clock, and a shared disk's cache.
LOST_SECONDS = 90.0
_SECONDS_TO_WRITE = 10.0

Word = Literal[
    "failed",
    "killed or unreachable",
    "stalled",
    "findings",
    "not watched",
    "partial",
    "running",
    "watch ended",
    "profiled",
    "finished clean",
]


@dataclass(frozen=True)
class Standing:
    word: Word
    detail: str

    def __str__(self) -> str:
        return f"{self.word}: {self.detail}"


def standing_of(recordings: Sequence[Recording], now: float) -> Standing:
    """Returns the worst standing that holds, in the order of `Word`."""
    running = [recording for recording in recordings if recording.status.state == "running"]
    if failed := [recording for recording in recordings if _has_failed(recording.status)]:
        return Standing("failed", _cause_of_failure(min(failed, key=_failure_order), recordings, now))
    hang = _open_hang(recordings)
    if lost := [recording for recording in running if _is_lost(recording, now)]:
        detail = _end_of_log(lost)
        is_after_hang = hang is not None and hang.severity == "critical"
        return Standing("killed or unreachable", f"{_of_hang(hang)}; {detail}" if hang and is_after_hang else detail)
    if hang and hang.severity == "critical" and running:
        return Standing("stalled", _of_hang(hang))
    if stalled := _stalled(running):
        idle = span(max(map(_idle_seconds, stalled)))
        detail = f"no forward, backward or step of a watched model for {idle}{_where(stalled)}"
        if not any(recording.status.steps for recording in stalled):
            detail += "; a first step may take that long to compile"
        elif hang and hang.location:
            detail += f"; {hang.subject} stands at {hang.location}"
        return Standing("stalled", detail)
    return _standing_by_verdict([recording.status for recording in recordings])


def _cause_of_failure(first: Recording, recordings: Sequence[Recording], now: float) -> str:
    """Describes the first error. If that only says that another rank has gone or does not come, that rank leads."""
    status = first.status
    failure = (
        f"after {count(status.steps, 'step')}{_where([first])}, {status.error or 'this log does not hold the error'}"
    )
    if not (status.error and status.error.is_echo):
        return failure
    echo = f"rank {status.identity.rank} then failed with {status.error.kind}"
    hang = _open_hang(recordings)
    if hang and hang.severity == "critical":
        return f"{_of_hang(hang)}; {echo}"
    others = [recording for recording in recordings if recording.status.identity.rank != status.identity.rank]
    running = [recording for recording in others if recording.status.state == "running"]
    # On another machine, a rank that wrote nothing after this error is as good as lost.
    lost = [other for other in running if _is_lost(other, now) or _was_silent_since(other, first.updated, now)]
    if lost:
        return f"{rank_list(sorted(_ranks(lost)))} died first: {_end_of_log(lost, with_ranks=False)}; {echo}"
    ended = [other for other in others if other.status.state == "finished" and other.status.steps]
    if ended and status.error.kind == "RuntimeError":
        steps = count(min(other.status.steps for other in ended), "step")
        return f"{rank_list(sorted(_ranks(ended)))} ended first, after {steps}; {echo}"
    return failure


def _was_silent_since(recording: Recording, moment: float, now: float) -> bool:
    return recording.is_alive() is None and recording.updated <= moment < now - _SECONDS_TO_WRITE


def _end_of_log(lost: Sequence[Recording], with_ranks: bool = True) -> str:
    steps = count(max(recording.status.steps for recording in lost), "step")
    return f"the log stops after {steps}{_where(lost) if with_ranks else ''}, with no end"


def _open_hang(recordings: Sequence[Recording]) -> Finding | None:
    findings = (item.finding for item in merge_findings(recording.status for recording in recordings))
    return next((finding for finding in findings if finding.kind == "hang" and finding.resolved_step is None), None)


def _of_hang(hang: Finding) -> str:
    place = f" ({hang.subject} at {hang.location})" if hang.location else ""
    return f"the job hung in step {hang.step:,}: {hang.message}{place}"


def _where(recordings: Sequence[Recording]) -> str:
    has_ranks = any(recording.status.identity.world_size > 1 for recording in recordings)
    return f" on {rank_list(sorted(_ranks(recordings)))}" if has_ranks else ""


def _standing_by_verdict(statuses: Sequence[Status]) -> Standing:
    running = [status for status in statuses if status.state == "running"]
    steps = count(max((status.steps for status in statuses), default=0), "step")
    progress = f"{steps} so far" if running else f"ended after {steps}"
    if any(status.is_paused for status in running):
        progress += ", waiting for the next cell"
    match verdict_of(statuses):
        case "findings":
            return Standing("findings", f"still running, {progress}" if running else progress)
        case "unwatched":
            detail = "no optimizer step has been seen"
            return Standing("not watched", f"{detail} yet" if running else detail)
        case "partial":
            unseen = next(note for status in statuses for note in status.unseen)
            return Standing("partial", f"{progress}, with no warning, but {unseen}")
    if running:
        return Standing("running", f"{progress}, with no warning")
    if any(status.job_goes_on for status in statuses):
        return Standing("watch ended", f"{steps}, with no warning. The job went on, and has not said how it ended")
    if any(status.is_profiled for status in statuses):
        return Standing("profiled", f"{steps} of the script, with no warning")
    return Standing("finished clean", f"{steps}, with no warning")


def _ranks(recordings: Sequence[Recording]) -> set[int]:
    return {recording.status.identity.rank for recording in recordings}


def _has_failed(status: Status) -> bool:
    return status.state == "failed" or status.error is not None


def _failure_order(recording: Recording) -> tuple[bool, float]:
    """Puts the cause first. Once a rank has died, the others fail in their next collective."""
    error = recording.status.error
    return error is None or error.is_echo, (error and error.time) or recording.updated


def _is_lost(recording: Recording, now: float) -> bool:
    is_alive = recording.is_alive()
    if is_alive is False:
        return True
    # The log that `gradwatch run` begins with is not written again until the script has a model.
    if is_alive and not recording.status.last_activity:
        return False
    return now - recording.updated > LOST_SECONDS


def _stalled(running: Sequence[Recording]) -> list[Recording]:
    """Returns the watch that was last active on each stalled rank. One watch may rest while another trains."""
    stalled = []
    for rank in _ranks(running):
        watches = [recording for recording in running if recording.status.identity.rank == rank]
        has_begun = any(recording.status.last_activity for recording in watches)
        if has_begun and all(map(_is_idle, watches)):
            stalled.append(min(watches, key=_idle_seconds))
    return stalled


def _idle_seconds(recording: Recording) -> float:
    """Returns the time since the watch's last event, by the job's own clock."""
    return recording.updated - (recording.status.last_activity or recording.status.identity.started)


def _is_idle(recording: Recording) -> bool:
    status = recording.status
    step_seconds = status.step_seconds_total / max(status.steps, 1)
    return not status.is_paused and _idle_seconds(recording) > stalled_seconds(step_seconds)
