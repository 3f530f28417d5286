"""Picks one job from a folder of logs."""

from gradwatch.report.merge import jobs
from gradwatch.report.reader import LogError
from gradwatch.report.recording import Recording

_RUNS_LISTED = 5


def choose_job(recordings: list[Recording], run: str | None, notes: list[str]) -> list[Recording]:
    """The latest, or the latest of this name. `notes` gets how to choose another."""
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
