"""A small file for each process that serves a page, by which `gradwatch inspect` finds it."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from gradwatch.support.interrupts import tolerating
from gradwatch.support.processes import is_alive

# A process's start time is known only to within this, since it is counted from the machine's boot.
_CLOCK_SECONDS = 2.0


class JobFile(NamedTuple):
    pid: int
    url: str
    run: str
    written: float


def folder(environment: Mapping[str, str] = os.environ) -> Path:
    """`tempfile.gettempdir` would fix its answer for good, before the script has set TMPDIR."""
    return Path(environment.get("TMPDIR") or environment.get("TEMP") or "/tmp")


def write(url: str, run: str) -> Path | None:
    """Returns the file, or None if it cannot be written. The job can then be asked by its URL."""
    path = _path(os.getpid())
    with tolerating(OSError):
        path.unlink(missing_ok=True)
        # In a shared folder, it must not follow another user's link.
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            json.dump(JobFile(os.getpid(), url, run, time.time()), file)
        return path
    return None


def remove_stale(pids: Iterable[int]) -> None:
    """A worker that was killed, as a pool's is, has left its file."""
    for pid in pids:
        with tolerating(OSError):
            if not is_alive(pid):
                _path(pid).unlink()


def _path(pid: int) -> Path:
    return folder().absolute() / f"gradwatch-job-{pid}.json"


def read(place: Path) -> list[JobFile]:
    """Returns this user's running jobs, and removes the files of those that were killed."""
    jobs = []
    for path in place.glob("gradwatch-job-*.json"):
        with contextlib.suppress(OSError, ValueError, TypeError):
            if hasattr(os, "getuid") and path.lstat().st_uid != os.getuid():
                continue
            job = JobFile(*json.loads(path.read_bytes()))
            if is_alive(job.pid, started_by=job.written + _CLOCK_SECONDS):
                jobs.append(job)
            elif not is_alive(job.pid):
                path.unlink()
    return sorted(jobs)
