"""Sorts logs into jobs, and merges what the ranks of one job found."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gradwatch.records import SEVERITIES, Finding, ShapeChange
from gradwatch.report.recording import Recording
from gradwatch.status import Round, Status, verdict_of
from gradwatch.support.wording import rank_list

# Ranks of one job overlap in time, give or take their hosts' clocks.
_CLOCK_SKEW_SECONDS = 120
# A damaged header can have any world size.
_MOST_RANKS = 2**20
NO_LOG = "there is no log from"


@dataclass(frozen=True)
class MergedFinding:
    """One cause, over all ranks. `finding` is the worst and then earliest rank's; it is open if any rank's is."""

    finding: Finding
    model: str
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class MergedChange:
    step: int
    change: ShapeChange
    model: str
    ranks: tuple[int, ...]


def jobs(recordings: Iterable[Recording]) -> list[list[Recording]]:
    """Returns the jobs, oldest first, each in the order of its ranks. A second run under one name is another job."""
    all_jobs: list[list[Recording]] = []
    for recording in sorted(recordings, key=lambda recording: recording.status.identity.started):
        run = recording.status.identity.run
        namesakes = (job for job in reversed(all_jobs) if job[0].status.identity.run == run)
        candidate = next((job for job in namesakes if not _is_another_launch(recording, job)), None)
        if candidate is not None and _belongs(recording, candidate):
            candidate.append(recording)
        else:
            all_jobs.append([recording])
    for job in all_jobs:
        job.sort(key=lambda recording: recording.status.identity.rank)
        _note_absent_ranks(job)
    return all_jobs


def _note_absent_ranks(job: list[Recording]) -> None:
    statuses = [recording.status for recording in job]
    world_size = min(max(status.identity.world_size for status in statuses), _MOST_RANKS)
    if absent := sorted(set(range(world_size)).difference(_ranks(statuses))):
        note = f"{NO_LOG} {rank_list(absent)}"
        # Older logs do not say whether log_dir was given, but one with no warning or failure shows it.
        if all(not status.always_logs and verdict_of([status]) in ("findings", "failed") for status in statuses):
            note += "; without log_dir, a rank with no warning writes none"
        job[0] = job[0].with_unseen(note)


def _is_another_launch(recording: Recording, job: Sequence[Recording]) -> bool:
    """Whether the launch differs from that of the job's watches of the same world size.

    Others are not compared: a rank that was watched before it started its peers took itself for a job of one.
    """
    ours = recording.status.identity
    peers = (other.status.identity for other in job if other.status.identity.world_size == ours.world_size)
    return any(ours.launch and peer.launch and peer.launch != ours.launch for peer in peers)


def _belongs(recording: Recording, job: Sequence[Recording]) -> bool:
    identity = recording.status.identity
    same_rank = [other for other in job if other.status.identity.rank == identity.rank]
    if same_rank:
        return any((other.host, other.pid) == (recording.host, recording.pid) for other in same_rank)
    return identity.started <= max(other.updated for other in job) + _CLOCK_SKEW_SECONDS


def merge_findings(statuses: Iterable[Status]) -> list[MergedFinding]:
    """Returns each cause once: open before resolved, then the most severe, then the earliest."""
    groups: dict[object, list[tuple[Finding, Status]]] = {}
    for status in statuses:
        episodes: Counter[object] = Counter()
        # Newest first, so that where a cause came and went several times, the open episodes line up.
        for finding in reversed(status.findings):
            cause = (status.identity.model, finding.kind, finding.subject, finding.location, finding.test)
            episodes[cause] += 1
            groups.setdefault((cause, episodes[cause]), []).append((finding, status))
    merged = []
    for group in groups.values():
        worst, its_status = min(group, key=lambda pair: _urgency(pair[0]))
        alike = [status for finding, status in group if _fate(finding) == _fate(worst)]
        merged.append(MergedFinding(worst, its_status.identity.model, _ranks(alike)))
    return sorted(merged, key=lambda item: (*_urgency(item.finding), item.finding.number))


def merge_changes(recordings: Iterable[Recording]) -> list[MergedChange]:
    groups: dict[tuple[int, ShapeChange, str], list[Status]] = {}
    for recording in recordings:
        for step, change in recording.changes:
            groups.setdefault((step, change, recording.status.identity.model), []).append(recording.status)
    merged = [MergedChange(*key, _ranks(statuses)) for key, statuses in groups.items()]
    return sorted(merged, key=lambda item: item.step)


def rounds_of(recording: Recording) -> Sequence[Round]:
    """Returns the steps that saw changes. A log of the first release has no rounds, so its changes are counted."""
    if recording.status.rounds:
        return recording.status.rounds
    rounds = []
    for step, pairs in itertools.groupby(recording.changes, key=lambda pair: pair[0]):
        changes = [change for _, change in pairs]
        rounds.append(Round(step, len(changes), changes[0].name))
    return rounds


def merge_rounds(recordings: Iterable[Recording]) -> list[Round]:
    """Returns a job's rounds. The watches of a rank add up, and the rank with most changes stands for all."""
    counts_by_rank: dict[int, Counter[int]] = {}
    first_names: dict[int, str] = {}
    for recording in recordings:
        for change_round in rounds_of(recording):
            counts = counts_by_rank.setdefault(change_round.step, Counter())
            counts[recording.status.identity.rank] += change_round.changes
            first_names.setdefault(change_round.step, change_round.first)
    return [Round(step, max(counts_by_rank[step].values()), first_names[step]) for step in sorted(counts_by_rank)]


def _fate(finding: Finding) -> str:
    return "open" if finding.resolved_step is None else finding.how_it_ended


def _urgency(finding: Finding) -> tuple[bool, int, int]:
    return finding.resolved_step is not None, -SEVERITIES.index(finding.severity), finding.step


def _ranks(statuses: Iterable[Status]) -> tuple[int, ...]:
    return tuple(sorted({status.identity.rank for status in statuses}))
