"""A job in a few lines of text, and as the data that `gradwatch report --json` prints."""

from __future__ import annotations

import dataclasses
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gradwatch.profiles import PHASES, Profile
from gradwatch.records import SEVERITIES, Check, Finding, Shape
from gradwatch.report.checks import checks_of, in_a_line
from gradwatch.report.logformat import encode
from gradwatch.report.merge import MergedChange, MergedFinding, merge_changes, merge_findings, merge_rounds
from gradwatch.report.outliers import outliers
from gradwatch.report.recording import Recording
from gradwatch.report.standing import Standing, standing_of
from gradwatch.status import Status, verdict_of
from gradwatch.support.wording import count, date, listed, names, printable, rank_list, size, span, table

_ROUNDS_SHOWN = 8
_CHANGES_SHOWN = 6
_MOST_INFO_NAMED = 5
_PROFILES_SHOWN = 4
_MODELS_SHOWN = 6
_MODELS_IN_TITLE = 3
_STATES = {"running": "not ended", "finished": "finished", "failed": "failed"}


def as_data(recordings: Sequence[Recording]) -> dict[str, Any]:
    statuses = [recording.status for recording in recordings]
    standing = standing_of(recordings, time.time())
    return {
        "version": 1,
        "run": statuses[0].identity.run,
        "verdict": saved_verdict(statuses),
        "standing": dataclasses.asdict(standing),
        "checks": {name: dataclasses.asdict(check) for name, check in _checks(statuses, standing).items()},
        "outliers": {name: dataclasses.asdict(outlier) for name, outlier in outliers(statuses).items()},
        "findings": [
            {**dataclasses.asdict(item.finding), "model": item.model, "ranks": item.ranks}
            for item in merge_findings(statuses)
        ],
        "shape_changes": [
            {"step": item.step, **dataclasses.asdict(item.change), "model": item.model, "ranks": item.ranks}
            for item in merge_changes(recordings)
        ],
        "changes_total": changes_total(recordings),
        "rounds": list(map(dataclasses.asdict, merge_rounds(recordings))),
        "watches": [_watch_data(recording) for recording in recordings],
    }


def _checks(statuses: Sequence[Status], standing: Standing) -> dict[str, Check]:
    return checks_of(statuses, is_lost=standing.word == "killed or unreachable")


def _watch_data(recording: Recording) -> dict[str, Any]:
    status = recording.status
    return {
        **dataclasses.asdict(status.identity),
        "updated": recording.updated,
        "host": recording.host,
        "state": status.state,
        "verdict": saved_verdict([status]),
        "error": dataclasses.asdict(status.error) if status.error else None,
        "models": list(map(dataclasses.asdict, status.models)),
        "unchecked": status.unchecked,
        "unseen": status.unseen,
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
        "peak": dataclasses.asdict(status.peaks[0]) if status.peaks else None,
        "profile": profile_data(profile) if (profile := status.best_profile) else None,
    }


def profile_data(profile: Profile) -> dict[str, Any]:
    """Returns the profile without the figures that only a plan is made from."""
    return {name: value for name, value in dataclasses.asdict(profile).items() if name not in ("levers", "outcomes")}


def _peak_line(statuses: Sequence[Status], with_ranks: bool) -> list[str]:
    highest = max((status for status in statuses if status.peaks), key=lambda one: one.peaks[0].bytes, default=None)
    rank = f", on rank {highest.identity.rank}" if highest and with_ranks else ""
    return [f"  memory at most: {highest.peaks[0]}{rank}"] if highest and highest.steps else []


def as_text(recordings: Sequence[Recording]) -> str:
    statuses = [recording.status for recording in recordings]
    with_ranks = any(status.identity.world_size > 1 or status.identity.rank for status in statuses)
    standing = standing_of(recordings, time.time())
    lines = _opening_lines(recordings, standing)
    lines += [f"  {_watch_line(status, with_ranks)}" for status in statuses]
    lines += _peak_line(statuses, with_ranks)
    lines += [f"  {name}: {outlier}" for name, outlier in outliers(statuses).items()]
    lines += [f"  note: {note}" for note in caveats(statuses) if note not in standing.detail]
    lines += _finding_lines(merge_findings(statuses), with_ranks)
    if any(status.checks for status in statuses):
        rows = [(name, check.state, check.detail) for name, check in _checks(statuses, standing).items()]
        lines += ["", "checks:", *(f"  {row}" for row in table(rows, words=(0, 1, 2)))]
    lines += _change_lines(recordings, with_ranks)
    for status in profiled(statuses):
        lines += ["", *profile_text(status, with_ranks).split("\n")]
    return "\n".join(map(printable, lines))


def _opening_lines(recordings: Sequence[Recording], standing: Standing) -> list[str]:
    statuses = [recording.status for recording in recordings]
    leads_with_findings = standing.word == "findings"
    lead = headline(statuses) if leads_with_findings else standing.word
    lines = [f"run {statuses[0].identity.run}: {lead}: {standing.detail}"]
    for status in statuses:
        if status.error and str(status.error) in standing.detail:
            # The standing has the error's first line already.
            lines += status.error.in_full().split("\n")[1:]
            break
    started = min(status.identity.started for status in statuses)
    updated = max(recording.updated for recording in recordings)
    facts = [f"from {date(started)}, for {span(max(updated - started, 0))}"]
    if not leads_with_findings:
        facts.append(headline(statuses))
    facts.append(f"verdict: {saved_verdict(statuses)}")
    return [*lines, f"  {'; '.join(facts)}"]


def _finding_lines(findings: Sequence[MergedFinding], with_ranks: bool) -> list[str]:
    """Returns each open finding in full, and then a line for each that has ended."""
    lines = []
    for item in findings:
        if item.finding.resolved_step is None:
            lines += ["", *str(item.finding).split("\n")]
            if with_ranks and item.ranks != (item.finding.rank,):
                lines.append(f"  on {rank_list(item.ranks)}")
    ended = [item for item in findings if item.finding.resolved_step is not None]
    for how in ("resolved", "withdrawn"):
        if briefs := [f"  {_brief(item, with_ranks)}" for item in ended if item.finding.how_it_ended == how]:
            lines += ["", f"{how}:", *briefs]
    return lines


def changes_total(recordings: Sequence[Recording]) -> int:
    by_rank = Counter[int]()
    for recording in recordings:
        by_rank[recording.status.identity.rank] += max(recording.status.changes_total, len(recording.changes))
    return max(by_rank.values())


def _change_lines(recordings: Sequence[Recording], with_ranks: bool) -> list[str]:
    """Returns the last rounds of changes, each with its count and its first few changes."""
    rounds = merge_rounds(recordings)
    if not rounds:
        return []
    changes = merge_changes(recordings)
    lines = ["", f"{count(changes_total(recordings), 'shape change')}:"]
    if len(rounds) > _ROUNDS_SHOWN:
        lines.append(f"  {count(len(rounds) - _ROUNDS_SHOWN, 'earlier round')} left out")
    for change_round in rounds[-_ROUNDS_SHOWN:]:
        shown = [item for item in changes if item.step == change_round.step][:_CHANGES_SHOWN]
        indent = "  "
        if len(shown) < change_round.changes:
            how_many = count(change_round.changes, "change")
            lines.append(f"  step {change_round.step}: {how_many}, the first to {change_round.first}")
            indent = "    "
        lines += [indent + _change_line(item, with_ranks) for item in shown]
    return lines


def title(status: Status) -> str:
    """Names a watch by its models' variables. Its label in Prometheus is the first model's class instead."""
    model_names = [model.name for model in status.models] or [status.identity.model]
    text = ", ".join(model_names[:_MODELS_IN_TITLE])
    if len(model_names) > _MODELS_IN_TITLE:
        text += f" and {len(model_names) - _MODELS_IN_TITLE} more"
    return text


def _with_class(status: Status) -> str:
    has_variable = len(status.models) == 1 and status.models[0].name != status.models[0].kind
    return f"{title(status)} ({status.models[0].kind})" if has_variable else title(status)


def updates(status: Status) -> str:
    """Returns a remark on how many steps updated each model, or "" where the steps are simply one model's."""
    if len(status.models) < 2:
        # A notebook's watch goes on from one model to the next.
        is_successor = status.is_paused and status.models and status.models[0].updates != status.steps
        return f" ({status.models[0].updates:,} of them this model's)" if is_successor else ""
    parts = [f"{model.name} {count(model.updates, 'update')}" for model in status.models[:_MODELS_SHOWN]]
    if len(status.models) > _MODELS_SHOWN:
        parts.append("...")
    return f" ({', '.join(parts)})"


def profiled(statuses: Sequence[Status]) -> list[Status]:
    """Returns each model's rank with the highest peak, or else the most memory. The largest model comes first."""

    def memory(status: Status) -> tuple[int, int]:
        profile = status.best_profile
        assert profile
        return profile.peak_bytes or 0, sum(module.bytes for module in profile.modules)

    with_profile = [status for status in statuses if status.best_profile]
    largest: dict[str, Status] = {}
    for status in sorted(with_profile, key=memory, reverse=True):
        largest.setdefault(status.identity.model, status)
    return list(largest.values())[:_PROFILES_SHOWN]


def profile_text(status: Status, with_ranks: bool, has_budget: bool = False) -> str:
    profile = status.best_profile
    assert profile
    if has_budget:
        # The largest batch is the one that fits the device, which would contradict the plan.
        profile = replace(profile, advice=tuple(tip for tip in profile.advice if tip.kind != "largest_batch"))
    owner = _with_class(status)
    if with_ranks:
        owner += f" on rank {status.identity.rank}"
    return f"{printable(owner)}: {str(profile).removeprefix('gradwatch ')}"


def in_brief(statuses: Sequence[Status], verdict: str, with_checks: bool = True) -> str:
    """Returns the summary that `gradwatch run` ends with. Each diagnosis was printed whole when it was made."""
    ranks = sorted({status.identity.rank for status in statuses})
    with_ranks = len(ranks) > 1
    # Each machine may have a `gradwatch run` of its own, and under torchrun each rank.
    is_part = len(ranks) < max(status.identity.world_size for status in statuses)
    speaker = f"gradwatch, {rank_list(ranks)}" if is_part else "gradwatch"
    steps = f"{count(steps_watched(statuses), 'step')} watched"
    if len(statuses) == 1:
        steps += updates(statuses[0])
    stepping = [status for status in statuses if status.steps]
    if len(stepping) > 1:
        steps += " on the longest rank" if with_ranks else f" by {len(stepping)} watches"
    lines = [f"{speaker}: {steps}, {outcome(statuses, verdict)}"]
    merged = merge_findings(statuses)
    alarms = [item for item in merged if item.finding.severity != "info"]
    # Info is not printed when it is found, so it is named here, unless it would distract from something worse.
    open_info = [item for item in merged if item.finding.severity == "info" and item.finding.resolved_step is None]
    named = alarms if alarms or verdict == "failed" else open_info[:_MOST_INFO_NAMED]
    lines += [f"  {_brief(item, with_ranks)}" for item in named]
    if with_checks:
        lines += _peak_line(statuses, with_ranks)
        lines += [f"  {line}" for line in checks_line(statuses)]
    lines += [f"  note: {note}" for note in _blind_spots(statuses)]
    return "\n".join(map(printable, lines))


def checks_line(statuses: Sequence[Status]) -> list[str]:
    """Returns one line on the checks, or none where no step was watched."""
    is_measured = any(status.steps and status.checks for status in statuses)
    return [f"checks: {in_a_line(checks_of(statuses))}"] if is_measured else []


def steps_watched(statuses: Sequence[Status]) -> int:
    """Returns the job's steps. The trials of a sweep add up; ranks do not."""
    by_rank = Counter[int]()
    for status in statuses:
        by_rank[status.identity.rank] += status.steps
    return max(by_rank.values(), default=0)


def saved_verdict(statuses: Sequence[Status]) -> str:
    """Returns the verdict on logs. One that stops short, as its job still runs or was killed, is not called clean."""
    verdict = verdict_of(statuses)
    stops_short = any(status.state == "running" or status.job_goes_on for status in statuses)
    return "unfinished" if stops_short and verdict not in ("failed", "findings") else verdict


def outcome(statuses: Sequence[Status], verdict: str) -> str:
    """Returns words such as `no findings; verdict: clean`."""
    return f"{headline(statuses)}; verdict: {verdict}"


def headline(statuses: Sequence[Status]) -> str:
    findings = [item.finding for item in merge_findings(statuses)]
    return tally(findings) if findings or any(status.steps for status in statuses) else "nothing was checked"


def tally(findings: Sequence[Finding]) -> str:
    """Returns words such as `1 critical and 2 warning findings open, 1 resolved`."""
    counts = Counter(finding.severity for finding in findings if finding.resolved_step is None)
    parts = [f"{counts[severity]} {severity}" for severity in reversed(SEVERITIES) if counts[severity]]
    endings = Counter(finding.how_it_ended for finding in findings if finding.resolved_step is not None)
    ended = "".join(f", {endings[how]} {how}" for how in sorted(endings))
    if not parts:
        return f"no open findings{ended}" if ended else "no findings"
    noun = "findings" if counts.total() > 1 else "finding"
    return f"{listed(parts)} {noun} open{ended}"


def caveats(statuses: Sequence[Status], whole_job: bool = True) -> list[str]:
    """Returns what a reader must know before taking silence for health."""
    notes = _blind_spots(statuses)
    present = {status.identity.rank for status in statuses}
    world_size = max(status.identity.world_size for status in statuses)
    if not whole_job and len(present) < world_size:
        folder = next((status.log_dir for status in statuses if status.log_dir), None)
        how = f"`gradwatch report {folder}`" if folder else "set log_dir, and `gradwatch report DIR`"
        notes.append(
            f"this is {rank_list(sorted(present))} alone, one of {world_size} ranks, and says nothing of the others. "
            f"Each has its own page, on the base port plus its local rank; to see all, {how} merges their logs"
        )
    return notes


def _blind_spots(statuses: Sequence[Status]) -> list[str]:
    notes = list(dict.fromkeys(note for status in statuses for note in (*status.unseen, *status.unchecked)))
    idle = [status.identity.model for status in statuses if status.last_activity and not status.steps]
    if idle and any(status.steps for status in statuses):
        notes.append(f"no update of {names(list(dict.fromkeys(idle)))} was seen")
    if off := sorted({probe for status in statuses for probe, up in status.probes if not up}):
        notes.append(f"probes that could not see: {', '.join(off)}")
    if errors := sum(status.errors for status in statuses):
        notes.append(f"gradwatch had {count(errors, 'internal error')}, so findings may be missing")
    return notes


def _watch_line(status: Status, with_ranks: bool) -> str:
    state = "ended" if status.state == "finished" and status.unseen else _STATES[status.state]
    facts = [state, count(status.steps, "step") + updates(status)]
    if status.steps:
        facts.append(f"{1000 * status.step_seconds_total / status.steps:,.1f} ms a step")
    if status.parameters is not None:
        facts.append(count(status.parameters, "parameter"))
    if status.retained_graphs is not None:
        facts.append(count(status.retained_graphs, "retained graph"))
    if status.current:
        facts += [f"{size(device.allocated_bytes)} on {device.device}" for device in status.current.devices]
        if status.current.host:
            sampled = status.current.sampled_step
            when = f" at step {sampled:,}" if sampled and sampled != status.steps else ""
            facts.append(f"{size(status.current.host.used_bytes)} on the host{when}")
    text = f"{_with_class(status)}: {', '.join(facts)}"
    return f"rank {status.identity.rank}, {text}" if with_ranks else text


def _brief(item: MergedFinding, with_ranks: bool) -> str:
    finding = item.finding
    text = f"{finding.severity}[{finding.kind}] {finding.subject}"
    if finding.location:
        text += f" at {finding.location}"
    text += f", step {finding.step}"
    if finding.resolved_step is not None:
        text += f", {finding.how_it_ended} at step {finding.resolved_step}"
    if with_ranks:
        text += f", on {rank_list(item.ranks)}"
    if finding.withdrawal:
        text += f": {finding.withdrawal}"
    if finding.test:
        text += f", in {finding.test}"
    return text


def _change_line(item: MergedChange, with_ranks: bool) -> str:
    change = item.change
    text = f"step {item.step}: {change.name} {change.change}, {_shape(change.old_shape)} -> {_shape(change.new_shape)}"
    if change.location:
        text += f", at {change.location}"
    if with_ranks:
        text += f", on {rank_list(item.ranks)}"
    return text


def _shape(shape: Shape | None) -> str:
    return "none" if shape is None else str(shape)
