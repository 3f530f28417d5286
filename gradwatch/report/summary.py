"""A job in a few lines of text, and as the data that `gradwatch report --json` prints."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

from gradwatch.profiles import PHASES
from gradwatch.records import SEVERITIES, Finding, Shape, Status, verdict_of
from gradwatch.report.logformat import encode
from gradwatch.report.merge import MergedChange, MergedFinding, merge_changes, merge_findings, rank_list
from gradwatch.report.recording import Recording
from gradwatch.wording import count, names, printable, size

_CHANGES_SHOWN = 10
_PROFILES_SHOWN = 4
_STATES = {"running": "still running or killed", "finished": "finished", "failed": "failed"}


def as_data(recordings: Sequence[Recording]) -> dict[str, Any]:
    statuses = [recording.status for recording in recordings]
    return {
        "version": 1,
        "run": statuses[0].identity.run,
        "verdict": saved_verdict(statuses),
        "findings": [
            {**dataclasses.asdict(item.finding), "model": item.model, "ranks": item.ranks}
            for item in merge_findings(statuses)
        ],
        "shape_changes": [
            {"step": item.step, **dataclasses.asdict(item.change), "model": item.model, "ranks": item.ranks}
            for item in merge_changes(recordings)
        ],
        "watches": [_watch_data(recording) for recording in recordings],
    }


def _watch_data(recording: Recording) -> dict[str, Any]:
    status = recording.status
    return {
        **dataclasses.asdict(status.identity),
        "updated": recording.updated,
        "host": recording.host,
        "state": status.state,
        "verdict": saved_verdict([status]),
        "unchecked": status.unchecked,
        "steps": status.steps,
        "step_seconds_total": status.step_seconds_total,
        "retained_graphs": status.retained_graphs,
        "parameters": status.parameters,
        "shape_changes_total": status.shape_changes_total,
        "probes": dict(status.probes),
        "overhead_seconds": status.overhead_seconds,
        "errors": status.errors,
        "forecasts": encode(status.forecasts),
        "last_step": encode(status.current),
        "phase_seconds_total": dict(zip(PHASES, status.phase_seconds, strict=False)),
        "profile": dataclasses.asdict(profile) if (profile := status.best_profile) else None,
    }


def as_text(recordings: Sequence[Recording]) -> str:
    statuses = [recording.status for recording in recordings]
    findings = merge_findings(statuses)
    several = any(status.identity.world_size > 1 or status.identity.rank for status in statuses)
    lines = [f"run {statuses[0].identity.run}: {outcome(statuses, saved_verdict(statuses))}"]
    lines += [f"  {_watch_line(status, several)}" for status in statuses]
    lines += [f"  note: {note}" for note in caveats(statuses)]
    for item in findings:
        if item.finding.resolved_step is None:
            lines += ["", *str(item.finding).split("\n"), *([f"  on {rank_list(item.ranks)}"] if several else [])]
    if resolved := [item for item in findings if item.finding.resolved_step is not None]:
        lines += ["", "resolved:", *(f"  {_brief(item, several)}" for item in resolved)]
    if changes := merge_changes(recordings):
        by_rank = Counter[int]()
        for status in statuses:
            by_rank[status.identity.rank] += status.changes_total
        earlier = max(len(changes), *by_rank.values()) - _CHANGES_SHOWN
        lines += ["", "shape changes:" if earlier <= 0 else f"shape changes (after {earlier:,} earlier ones):"]
        lines += [f"  {_change_line(item, several)}" for item in changes[-_CHANGES_SHOWN:]]
    for status in profiled(statuses):
        lines += ["", *profile_text(status, several).split("\n")]
    return "\n".join(map(printable, lines))


def profiled(statuses: Sequence[Status]) -> list[Status]:
    """For each model, the rank with the highest peak, or else the most memory. The largest model comes first."""

    def memory(status: Status) -> tuple[int, int]:
        profile = status.best_profile
        return (profile.peak_bytes or 0, sum(each.bytes for each in profile.modules)) if profile else (0, 0)

    largest: dict[str, Status] = {}
    for status in sorted((each for each in statuses if each.best_profile), key=memory, reverse=True):
        largest.setdefault(status.identity.model, status)
    return list(largest.values())[:_PROFILES_SHOWN]


def profile_text(status: Status, several: bool) -> str:
    whose = status.identity.model + (f" on rank {status.identity.rank}" if several else "")
    return f"{printable(whose)}: {str(status.best_profile).removeprefix('gradwatch ')}"


def in_brief(statuses: Sequence[Status], verdict: str) -> str:
    """What `gradwatch run` ends with. Each diagnosis was printed whole when it was made."""
    identity = statuses[0].identity
    findings = merge_findings(statuses)
    # Spawned workers report to their parent; under torchrun, each rank speaks for itself.
    several = any(status.identity.rank != identity.rank for status in statuses)
    who = f"gradwatch, rank {identity.rank}" if identity.world_size > 1 and not several else "gradwatch"
    steps, watches = f"{count(steps_watched(statuses), 'step')} watched", sum(bool(each.steps) for each in statuses)
    if watches > 1:
        steps += " on the longest rank" if several else f" by {watches} watches"
    lines = [f"{who}: {steps}, {outcome(statuses, verdict)}"]
    lines += [f"  {_brief(item, several)}" for item in findings if item.finding.severity != "info"]
    lines += [f"  note: {note}" for note in _blind_spots(statuses)]
    return "\n".join(map(printable, lines))


def steps_watched(statuses: Sequence[Status]) -> int:
    """The trials of a sweep add up; ranks do not."""
    by_rank = Counter[int]()
    for status in statuses:
        by_rank[status.identity.rank] += status.steps
    return max(by_rank.values(), default=0)


def saved_verdict(statuses: Sequence[Status]) -> str:
    """A log that stops short is of a job that still runs or was killed, and is not called clean."""
    verdict = verdict_of(statuses)
    return "unfinished" if verdict == "clean" and any(status.state == "running" for status in statuses) else verdict


def outcome(statuses: Sequence[Status], verdict: str) -> str:
    """`no findings; verdict: clean`."""
    return f"{headline(statuses)}; verdict: {verdict}"


def headline(statuses: Sequence[Status]) -> str:
    findings = [item.finding for item in merge_findings(statuses)]
    return tally(findings) if findings or any(status.steps for status in statuses) else "nothing was checked"


def tally(findings: Sequence[Finding]) -> str:
    """`1 critical and 2 warning findings open, 1 resolved`."""
    counts = Counter(finding.severity for finding in findings if finding.resolved_step is None)
    parts = [f"{counts[severity]} {severity}" for severity in reversed(SEVERITIES) if counts[severity]]
    resolved = len(findings) - counts.total()
    if not parts:
        return f"no open findings, {resolved} resolved" if resolved else "no findings"
    listed = " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
    return f"{listed} finding{'s' * (counts.total() > 1)} open" + (f", {resolved} resolved" if resolved else "")


def caveats(statuses: Sequence[Status], whole_job: bool = True) -> list[str]:
    """What a reader must know before taking silence for health."""
    notes = _blind_spots(statuses)
    present = {status.identity.rank for status in statuses}
    world_size = max(status.identity.world_size for status in statuses)
    if whole_job and len(present) < world_size:
        notes.append(
            f"logs from {len(present)} of {world_size} ranks; without log_dir, a rank with no warning writes none"
        )
    return notes


def _blind_spots(statuses: Sequence[Status]) -> list[str]:
    notes = list(dict.fromkeys(note for status in statuses for note in status.unchecked))
    idle = [status.identity.model for status in statuses if status.last_activity and not status.steps]
    if idle and any(status.steps for status in statuses):
        notes.append(f"no update of {names(list(dict.fromkeys(idle)))} was seen")
    if off := sorted({probe for status in statuses for probe, up in status.probes if not up}):
        notes.append(f"probes that could not see: {', '.join(off)}")
    if errors := sum(status.errors for status in statuses):
        notes.append(f"gradwatch had {count(errors, 'internal error')}, so findings may be missing")
    return notes


def _watch_line(status: Status, several: bool) -> str:
    facts = [_STATES[status.state], count(status.steps, "step")]
    if status.steps:
        facts.append(f"{1000 * status.step_seconds_total / status.steps:,.1f} ms a step")
    if status.parameters is not None:
        facts.append(count(status.parameters, "parameter"))
    if status.retained_graphs is not None:
        facts.append(count(status.retained_graphs, "retained graph"))
    if status.current:
        facts += [f"{size(device.allocated_bytes)} on {device.device}" for device in status.current.devices]
        if status.current.host:
            facts.append(f"{size(status.current.host.used_bytes)} on the host")
    return f"{f'rank {status.identity.rank}, ' if several else ''}{status.identity.model}: {', '.join(facts)}"


def _brief(item: MergedFinding, several: bool) -> str:
    finding = item.finding
    text = f"{finding.severity}[{finding.kind}] {finding.subject}"
    text += f" at {finding.location}" if finding.location else ""
    text += f", step {finding.step}"
    text += f", resolved at step {finding.resolved_step}" if finding.resolved_step is not None else ""
    return text + (f", on {rank_list(item.ranks)}" if several else "")


def _change_line(item: MergedChange, several: bool) -> str:
    change = item.change
    text = f"step {item.step}: {change.name} {change.change}, {_shape(change.old_shape)} -> {_shape(change.new_shape)}"
    text += f", at {change.location}" if change.location else ""
    return text + (f", on {rank_list(item.ranks)}" if several else "")


def _shape(shape: Shape | None) -> str:
    return "none" if shape is None else str(shape)
