"""Lists the jobs in a folder of logs, and picks one."""

import dataclasses
import shlex
import time
from typing import Any, NamedTuple

from gradwatch.report.merge import jobs
from gradwatch.report.reader import LogError
from gradwatch.report.recording import Recording
from gradwatch.report.standing import standing_of
from gradwatch.report.summary import saved_verdict, steps_watched
from gradwatch.support.wording import date, table

_RUNS_LISTED = 5


class Choice(NamedTuple):
    job: list[Recording]
    # Which job this is, where there are several.
    remarks: list[str]
    # How to choose another in a shell, which the reader of a saved page may not have.
    hints: list[str]


def choose_job(recordings: list[Recording], run: str | None) -> Choice:
    """Returns the latest job, or the latest of this name."""
    all_jobs = jobs(recordings)
    names = [_name(job) for job in all_jobs]
    if run is not None and run not in names:
        raise LogError(f"no run is named {run!r}; the latest here: {_listed(names)}")
    chosen = names[-1] if run is None else run
    *earlier, latest = [job for job in all_jobs if _name(job) == chosen]
    choice = Choice(latest, [], [])
    if earlier:
        files = _listed([str(recording.path) for job in earlier for recording in job])
        choice.remarks.append(f"this is the last of {len(earlier) + 1} runs named {chosen}")
        choice.hints.append(f"to see an earlier one, pass its files: {files}")
    if run is None and (others := [name for name in names if name != chosen]):
        choice.remarks.append("this is the latest run")
        choice.hints.append(f"choose another with --run: {_listed(others)}")
    if choice.remarks:
        choice.hints.append("--list shows every run, with its date and its verdict")
    return choice


def listing(recordings: list[Recording]) -> list[dict[str, Any]]:
    """Returns each job as data for `--list`, the latest first."""
    now = time.time()
    runs = []
    for job in reversed(jobs(recordings)):
        statuses = [recording.status for recording in job]
        runs.append(
            {
                "run": _name(job),
                "started": min(status.identity.started for status in statuses),
                "ranks": len({status.identity.rank for status in statuses}),
                "steps": steps_watched(statuses),
                "verdict": saved_verdict(statuses),
                "standing": dataclasses.asdict(standing_of(job, now)),
                "files": [str(recording.path) for recording in job],
            }
        )
    return runs


def listing_text(runs: list[dict[str, Any]]) -> str:
    """Returns the listing as a table."""
    rows = [["started", "run", "ranks", "steps", "verdict", "open it with"]]
    names_shown = set()
    for run in runs:
        name = run["run"]
        # `--run` takes the latest of a name, so an earlier one is given by its files.
        arguments = shlex.join(run["files"]) if name in names_shown else f"--run {shlex.quote(name)}"
        names_shown.add(name)
        counts = [f"{run['ranks']:,}", f"{run['steps']:,}"]
        rows.append([date(run["started"]), name, *counts, run["standing"]["word"], arguments])
    return "\n".join(table(rows, words=(0, 1, 4, 5)))


def _name(job: list[Recording]) -> str:
    return job[0].status.identity.run


def _listed(oldest_first: list[str]) -> str:
    items = list(dict.fromkeys(reversed(oldest_first)))
    more = len(items) - _RUNS_LISTED
    return ", ".join(items[:_RUNS_LISTED]) + (f" and {more} more" if more > 0 else "")
