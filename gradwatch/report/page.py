"""The one view behind the live page and the saved report: its data, and the HTML that carries it."""

from __future__ import annotations

import base64
import functools
import hashlib
import heapq
import json
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from importlib import resources
from typing import Any

from gradwatch.module_tree import fold
from gradwatch.profiles import PHASES, STAGE_WORDS, Profile, explanations, module_rows, peak_line, stage_lines
from gradwatch.records import StepRecord
from gradwatch.report import summary
from gradwatch.report.merge import merge_findings, rounds_of
from gradwatch.report.recording import Recording
from gradwatch.support.extremes import Extremes

# A chart has this many evenly spaced steps, and besides them so many of the slowest.
_MOST_POINTS = 1920
_SLOWEST = 64
_SERIES_WITH_EXTREMES = ("seconds", "retained_graphs", "nodes_built", "allocated", "host")
_SCRIPTS = (
    "uPlot.iife.min.js",
    "format.js",
    "charts.js",
    "profile.js",
    "changes.js",
    "connection.js",
    "inside.js",
    "page.js",
)


def view(recordings: Sequence[Recording], job: str | None = None, others: Sequence[str] = ()) -> str:
    """Returns the page's data, as JSON that is safe inside a script element.

    `job` tells live jobs apart. It is None for a saved report, and empty for a page that awaits its token.
    """
    live = job is not None
    data: dict[str, Any] = {"live": live, "job": job, "others": others, "run": None, "time": time.time()}
    data |= {"watches": [], "findings": [], "shape_changes": [], "rounds": []}
    if recordings:
        statuses = [recording.status for recording in recordings]
        data.update(summary.as_data(recordings))
        data["headline"] = summary.headline(statuses)
        notes = summary.caveats(statuses, whole_job=not live)
        data["caveats"] = [note for note in notes if note not in data["standing"]["detail"]]
        for finding, merged in zip(data["findings"], merge_findings(statuses), strict=True):
            finding["graph"] = merged.finding.graph and merged.finding.graph.picture()
        for watch, recording in zip(data["watches"], recordings, strict=True):
            watch["title"] = summary.title(recording.status)
            watch["log_dir"] = recording.status.log_dir
            watch["columns"] = _columns(recording)
            watch["by_model"] = _by_model(recording)
            watch["marks"] = _marks(recording)
            if profile := recording.status.best_profile:
                watch["profile"] |= _drawn_profile(profile)
            if recording.status.peaks:
                watch["peak"]["words"] = f"in {STAGE_WORDS[watch['peak']['stage']]}, {recording.status.peaks[0].moment}"
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")


def _drawn_profile(profile: Profile) -> dict[str, Any]:
    return {
        "modules": [vars(branch.own) for _, branch in fold(profile.modules).descend()],
        "rows": list(module_rows(profile.modules)),
        "peak_line": peak_line(profile) if profile.peak_bytes is not None else None,
        "stage_lines": stage_lines(profile),
        "explanations": explanations(profile),
    }


def render(recordings: Sequence[Recording], job: str | None = None, others: Sequence[str] = ()) -> str:
    before, after = _shell()
    return before + view(recordings, job, others) + after


def _by_model(recording: Recording) -> list[dict[str, Any]]:
    """Returns the figures of each model apart, where several take turns."""
    parts = []
    for model in recording.status.models:
        if steps := tuple(record for record in recording.steps if record.model == model.name):
            columns = _columns(replace(recording, steps=steps), is_whole=False)
            # A sample may be of another model's step.
            own = {record.step for record in steps}
            nodes = zip(columns["step"], columns.get("graph_nodes", ()), strict=False)
            columns["graph_nodes"] = [value if step in own else None for step, value in nodes]
            # These are the whole watch's.
            columns.pop("parameters", None)
            seconds = statistics.median(record.seconds for record in steps)
            parts.append({**vars(model), "columns": columns, "seconds": seconds})
    return parts if len(parts) > 1 else []


def _extreme_steps(steps: Sequence[StepRecord]) -> list[StepRecord]:
    """Returns the steps in which some series is at its lowest or highest, for each stretch of the run."""
    by_series = defaultdict[str, Extremes[StepRecord]](Extremes)
    for record in steps:
        for series, level in (_every_step(record) | _sampled(record)).items():
            if level is not None and series.partition(" ")[0] in _SERIES_WITH_EXTREMES:
                by_series[series].add(record.step, record.model, (level,), record)
    return [record for extremes in by_series.values() for record in extremes.items()]


def _columns(recording: Recording, is_whole: bool = True) -> dict[str, list[float | None]]:
    """Returns one list for each series that was ever known. Memory series are named like `allocated cuda:0`."""
    steps = recording.steps
    stride = math.ceil(len(steps) / _MOST_POINTS) or 1
    # Counted from the end, so that the last step is always there.
    evenly_spaced = steps[::-stride]
    slowest = heapq.nlargest(_SLOWEST, steps, key=lambda record: record.seconds)
    by_step: dict[int, dict[str, float | None]] = {}
    for record in (*evenly_spaced, *slowest, *(_extreme_steps(steps) if stride > 1 else ())):
        by_step.setdefault(record.step, {}).update(_every_step(record))
        # A sample is drawn at the step that it was taken in, and not at those that repeat it.
        sampled_step = record.sampled_step or record.step
        sampled_row = by_step.setdefault(sampled_step, {"step": sampled_step})
        if "host" not in sampled_row:
            sampled_row.update(_sampled(record))
    rows = [by_step[step] for step in sorted(by_step)]
    # Validation and crashes close no step, and what they leave behind is often the point.
    status = recording.status
    now = {"retained_graphs": status.retained_graphs, "parameters": status.parameters}
    if is_whole and steps and any(getattr(steps[-1], name) != value for name, value in now.items()):
        rows.append({"step": status.steps + 1, **now})
    names = dict.fromkeys(name for row in rows for name, value in row.items() if value is not None)
    return {name: [row.get(name) for row in rows] for name in names}


def _every_step(record: StepRecord) -> dict[str, float | None]:
    row: dict[str, float | None] = {name: getattr(record, name) for name in ("step", "retained_graphs", "nodes_built")}
    row["seconds"] = round(record.seconds, 7)
    row.update(zip((f"{name}_seconds" for name in PHASES), record.phase_seconds, strict=False))
    for device in record.devices:
        row[f"allocated {device.device}"] = device.allocated_bytes
        row[f"reserved {device.device}"] = device.reserved_bytes
    # Parameters are counted at every step, though they are written down with the samples.
    if record.parameters is not None:
        row["parameters"] = record.parameters
    return row


def _sampled(record: StepRecord) -> dict[str, float | None]:
    row: dict[str, float | None] = {"graph_nodes": record.graph_nodes}
    for use in record.memory or ():
        # On the host, the rest is Python and its libraries, which would dwarf the tensors. It has its own chart.
        if (use.category, use.device) != ("other", "cpu"):
            row[f"{use.category} {use.device}"] = use.bytes
    if record.host:
        row["host"] = record.host.used_bytes
        row["workers"] = record.host.worker_bytes or None
    return row


def _marks(recording: Recording) -> list[tuple[int, str, str]]:
    """Returns the marks on the charts, each as its step, its severity or "change", and its label."""
    changed_steps = sorted({change_round.step for change_round in rounds_of(recording)})
    marks = [(step, "change", "shape change") for step in changed_steps]
    return marks + [(finding.step, finding.severity, finding.kind) for finding in recording.status.findings]


@functools.cache
def _shell() -> tuple[str, str]:
    """Returns the HTML before and after the page's data."""

    def static(name: str) -> str:
        return (resources.files(__package__) / "static" / name).read_text(encoding="utf-8")

    script = f"/*\n{static('uPlot.LICENSE')}\n*/\n" + "\n".join(map(static, _SCRIPTS))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    html = static("page.html").replace("{{digest}}", digest)
    html = html.replace("{{style}}", static("uPlot.min.css") + static("page.css"))
    before, after = html.split("{{data}}")
    return before, after.replace("{{script}}", script)
