"""`gradwatch report`: a saved run as text, JSON or one HTML file."""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradwatch.config import read_variable
from gradwatch.wording import printable

if TYPE_CHECKING:
    from gradwatch.report.recording import Recording

_RUNS_LISTED = 5


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "report",
        help="show a saved run",
        description="Show the latest run in a folder of run logs, with its ranks merged. Needs no torch.",
    )
    parser.add_argument(
        "paths",
        nargs="*",
        type=Path,
        default=[Path(read_variable("GRADWATCH_LOG_DIR") or "gradwatch-logs").expanduser()],
        metavar="DIR",
        help="a folder of run logs, or log files (default: $GRADWATCH_LOG_DIR, else gradwatch-logs)",
    )
    parser.add_argument("--run", metavar="NAME", help="show this run instead of the latest")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the page, as one self-contained file")
    parser.set_defaults(handle=_report)


def _report(options: argparse.Namespace) -> int:
    from gradwatch.report import page, summary
    from gradwatch.report.reader import LogError, read_logs

    notes: list[str] = []
    try:
        job = _choose(read_logs(options.paths, notes), options.run, notes)
    except LogError as error:
        return _fail(str(error))
    if options.html:
        if options.html.suffix == ".jsonl":
            return _fail(f"--html takes the file to write, and {options.html} is named like a run log")
        try:
            options.html.write_text(page.render(job), encoding="utf-8", newline="")
        except OSError as error:
            return _fail(f"cannot write {options.html}: {error.strerror}")
        notes.append(f"wrote {options.html}")
    text = json.dumps(summary.as_data(job), indent=2) if options.json else summary.as_text(job)
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        # Piped into `head`. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    for note in notes:
        print(f"gradwatch report: {printable(note)}", file=sys.stderr)
    return 0


def _choose(recordings: list[Recording], run: str | None, notes: list[str]) -> list[Recording]:
    from gradwatch.report.merge import jobs
    from gradwatch.report.reader import LogError

    found = jobs(recordings)
    names = [job[0].status.identity.run for job in found]
    if run is not None and run not in names:
        raise LogError(f"no run is named {run!r}; the latest here: {_listed(names)}")
    chosen = names[-1] if run is None else run
    *earlier, job = [job for job, name in zip(found, names, strict=True) if name == chosen]
    if earlier:
        files = _listed([str(recording.path) for attempt in earlier for recording in attempt])
        notes.append(f"this is the last of {len(earlier) + 1} runs named {chosen}; pass another's files: {files}")
    if run is None and (others := [name for name in names if name != chosen]):
        notes.append(f"this is the latest run; choose another with --run: {_listed(others)}")
    return job


def _listed(oldest_first: list[str]) -> str:
    items = list(dict.fromkeys(reversed(oldest_first)))
    more = len(items) - _RUNS_LISTED
    return ", ".join(items[:_RUNS_LISTED]) + (f" and {more} more" if more > 0 else "")


def _fail(message: str) -> int:
    print(f"gradwatch report: {message}", file=sys.stderr)
    return 2
