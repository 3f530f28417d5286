"""The one view behind the live page and the saved report: its data, and the HTML that carries it."""

from __future__ import annotations

import base64
import functools
import hashlib
import heapq
import json
import math
import time
from collections.abc import Sequence
from importlib import resources
from typing import Any

from gradwatch.profiles import PHASES, module_rows
from gradwatch.records import StepRecord
from gradwatch.report import summary
from gradwatch.report.merge import rounds_of
from gradwatch.report.recording import Recording

_MOST_POINTS = 1920
_SLOWEST = 64


def view(recordings: Sequence[Recording], job: str | None = None, others: Sequence[str] = ()) -> str:
    """JSON that is safe inside a script element. `job` tells live jobs apart, and is empty for a locked page."""
    live = job is not None
    data: dict[str, Any] = {"live": live, "job": job, "others": others, "run": None, "time": time.time()}
    data |= {"watches": [], "findings": [], "shape_changes": [], "rounds": []}
    if recordings:
        statuses = [recording.status for recording in recordings]
        data.update(summary.as_data(recordings))
        data["headline"] = summary.headline(statuses)
        notes = summary.caveats(statuses, whole_job=not live)
        data["caveats"] = [note for note in notes if note not in data["standing"]["detail"]]
        for watch, recording in zip(data["watches"], recordings, strict=True):
            watch["title"], watch["log_dir"] = summary.title(recording.status), recording.status.log_dir
            watch["columns"] = _columns(recording)
            watch["marks"] = _marks(recording)
            if profile := recording.status.best_profile:
                watch["profile"]["rows"] = list(module_rows(profile.modules))
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")


def render(recordings: Sequence[Recording], job: str | None = None, others: Sequence[str] = ()) -> str:
    before, after = _shell()
    return before + view(recordings, job, others) + after


def _columns(recording: Recording) -> dict[str, list[float | None]]:
    """One list for each series that was ever known. Memory series are named `what device`."""
    steps, by_step = recording.steps, dict[int, dict[str, float | None]]()
    stride = math.ceil(len(steps) / _MOST_POINTS) or 1
    # Counted from the end, so that the last step is always there.
    for record in (*steps[::-stride], *heapq.nlargest(_SLOWEST, steps, key=lambda each: each.seconds)):
        by_step.setdefault(record.step, {}).update(_every_step(record))
        # A sample is drawn at the step that it was taken in, and not at those that repeat it.
        sampled = record.sampled_step or record.step
        if "host" not in (row := by_step.setdefault(sampled, {"step": sampled})):
            row.update(_sampled(record))
    rows = [by_step[step] for step in sorted(by_step)]
    status = recording.status
    if steps and any(getattr(steps[-1], name) != getattr(status, name) for name in ("retained_graphs", "parameters")):
        # Validation and crashes close no step, and what they leave behind is often the point.
        rows.append({"step": status.steps + 1, "retained_graphs": status.retained_graphs})
        rows[-1]["parameters"] = status.parameters
    names = dict.fromkeys(name for row in rows for name, value in row.items() if value is not None)
    return {name: [row.get(name) for row in rows] for name in names}


def _every_step(record: StepRecord) -> dict[str, float | None]:
    row: dict[str, float | None] = {name: getattr(record, name) for name in ("step", "retained_graphs", "nodes_built")}
    row["seconds"] = round(record.seconds, 7)
    row.update(zip((f"{name}_seconds" for name in PHASES), record.phase_seconds, strict=False))
    for device in record.devices:
        row[f"allocated {device.device}"] = device.allocated_bytes
        row[f"reserved {device.device}"] = device.reserved_bytes
    # It is counted at every step, though it is written down with the samples.
    return row if record.parameters is None else {**row, "parameters": record.parameters}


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
    """(step, severity or "change", label)"""
    changes = [(step, "change", "shape change") for step in sorted({each.step for each in rounds_of(recording)})]
    return [*changes, *((each.step, each.severity, each.kind) for each in recording.status.findings)]


@functools.cache
def _shell() -> tuple[str, str]:
    def static(name: str) -> str:
        return (resources.files(__package__) / "static" / name).read_text(encoding="utf-8")

    script = f"/*\n{static('uPlot.LICENSE')}\n*/\n"
    script += "\n".join(
        map(
            static,
            ("uPlot.iife.min.js", "format.js", "charts.js", "profile.js", "changes.js", "connection.js", "page.js"),
        )
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    html = static("page.html").replace("{{digest}}", digest)
    html = html.replace("{{style}}", static("uPlot.min.css") + static("page.css"))
    before, after = html.split("{{data}}")
    return before, after.replace("{{script}}", script)
